"""The trained rows of every entry that a job has read. It outlives loops, launches and listings."""

import base64
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from psstrategy.consistency.range_set import RangeSet, edges_to_ranges
from psstrategy.consistency.splits.spec import ALL_OFFSETS, FINGERPRINT_BITS, ListingEntry, PassId

_NO_PASS_COMPLETED = PassId()
_FINGERPRINT_BYTES = FINGERPRINT_BITS // 8


class PartialPass(NamedTuple):
    order_seed: int
    """Kept, so that the offsets still name the same rows if the script's seed changes."""
    completed_ranges: RangeSet


class SourcePosition:
    """A trained entry costs 11 bytes in the record: its id and its fingerprint."""

    def __init__(self) -> None:
        self.assignments: dict[str, Any] = {}
        """The records of `assignment` for the passes in progress, by their key."""
        self._fingerprints: dict[int, int] = {}
        """Of the entries with any progress."""
        self._next_passes: dict[int, PassId] = {}
        """All earlier passes over the entry are complete."""
        self._partial_passes: dict[int, dict[PassId, PartialPass]] = {}

    def __bool__(self) -> bool:
        return bool(self._fingerprints)

    def has_changed(self, entry: ListingEntry) -> bool:
        """Whether rows of another version of `entry` have been trained."""
        return self._fingerprints.get(entry.entry_id, entry.fingerprint) != entry.fingerprint

    def count_completed_passes(
        self, entry: ListingEntry, first_pass: PassId, pass_count: int
    ) -> int:
        """Count the completed ones among the `pass_count` passes from `first_pass`."""
        next_pass = self._next_passes.get(entry.entry_id, _NO_PASS_COMPLETED)
        if next_pass <= first_pass:
            return 0
        if next_pass[:2] != first_pass[:2]:
            return pass_count
        return min(next_pass.repetition - first_pass.repetition, pass_count)

    def get_partial_passes(self, entry: ListingEntry) -> dict[PassId, PartialPass]:
        return self._partial_passes.get(entry.entry_id, {})

    def get_remaining_ranges(self, entry: ListingEntry, pass_id: PassId) -> RangeSet:
        if pass_id < self._next_passes.get(entry.entry_id, _NO_PASS_COMPLETED):
            return RangeSet()
        partial = self.get_partial_passes(entry).get(pass_id)
        return ALL_OFFSETS.difference(partial.completed_ranges) if partial else ALL_OFFSETS

    def record_range(
        self, entry: ListingEntry, pass_id: PassId, order_seed: int, start: int, stop: int
    ) -> RangeSet:
        """Mark offsets as trained, and return all trained offsets of that pass."""
        self._fingerprints[entry.entry_id] = entry.fingerprint
        partials = self._partial_passes.setdefault(entry.entry_id, {})
        if pass_id not in partials:
            partials[pass_id] = PartialPass(order_seed, RangeSet())
        partials[pass_id].completed_ranges.add(start, stop)
        return partials[pass_id].completed_ranges

    def compact(self, entry: ListingEntry, first_pass: PassId) -> None:
        """Forget the ranges of the consecutive complete passes from `first_pass`."""
        next_pass = max(first_pass, self._next_passes.get(entry.entry_id, first_pass))
        while not self.get_remaining_ranges(entry, next_pass):
            next_pass = next_pass.advance(1)
            self.skip_to_pass(entry, next_pass)

    def skip_to_pass(self, entry: ListingEntry, next_pass: PassId) -> None:
        """Treat all passes before `next_pass` as complete."""
        entry_id = entry.entry_id
        self._fingerprints[entry_id] = entry.fingerprint
        self._next_passes[entry_id] = max(next_pass, self._next_passes.get(entry_id, next_pass))
        partials = self._partial_passes.pop(entry_id, {})
        if later := {key: value for key, value in partials.items() if key >= next_pass}:
            self._partial_passes[entry_id] = later

    def to_record(self) -> dict[str, Any]:
        ids_per_pass: defaultdict[PassId, list[int]] = defaultdict(list)
        for entry_id in self._fingerprints:
            ids_per_pass[self._next_passes.get(entry_id, _NO_PASS_COMPLETED)].append(entry_id)
        return {
            "groups": [
                {
                    "next_pass": list(next_pass),
                    "entries": _encode_entries(ids, [self._fingerprints[key] for key in ids]),
                }
                for next_pass, ids in ids_per_pass.items()
            ],
            "partial_passes": [
                [entry_id, list(pass_id), partial.order_seed, list(partial.completed_ranges.edges)]
                for entry_id, partials in self._partial_passes.items()
                for pass_id, partial in partials.items()
            ],
            "assignments": dict(self.assignments),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "SourcePosition":
        position = cls()
        for group in record["groups"]:
            ids, fingerprints = _decode_entries(group["entries"])
            position._fingerprints.update(zip(ids, fingerprints, strict=True))
            position._next_passes.update(dict.fromkeys(ids, PassId(*group["next_pass"])))
        for entry_id, pass_id, order_seed, edges in record["partial_passes"]:
            partial = PartialPass(order_seed, RangeSet(edges_to_ranges(edges)))
            position._partial_passes.setdefault(entry_id, {})[PassId(*pass_id)] = partial
        position.assignments = dict(record["assignments"])
        return position


def _encode_entries(ids: list[int], fingerprints: list[int]) -> str:
    words = np.array([ids, fingerprints], "<u8").T.copy()
    return base64.b64encode(words.view(np.uint8)[:, : 8 + _FINGERPRINT_BYTES].tobytes()).decode()


def _decode_entries(text: str) -> tuple[list[int], list[int]]:
    packed = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, 8 + _FINGERPRINT_BYTES)
    words = np.pad(packed, ((0, 0), (0, 8 - _FINGERPRINT_BYTES))).view("<u8")
    return words[:, 0].tolist(), words[:, 1].tolist()
