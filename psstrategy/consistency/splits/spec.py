"""The types that the workers and the coordinator of a `job.read_batches` loop share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from psstrategy.consistency.range_set import RangeSet, SampleRange

ENTRY_END = 1 << 56
MAX_ENTRY_COUNT = 1_000_000
"""A listing of this size still fits in one message."""
FINGERPRINT_BITS = 24
UNSHUFFLED = 0
"""The `order_seed` of rows in their stored order."""

_OFFSET_BITS = 64

WEIGHT_PER_BYTE = 1 << 16
ALL_OFFSETS = RangeSet([(0, ENTRY_END)])
"""Shared by the items of all untouched entries. The ranges of an item are never modified."""


def hash_integers(*values: int) -> int:
    """Return a 64-bit hash. Checkpointed positions depend on it, so it must never change."""
    return xxhash.xxh3_64_intdigest(" ".join(map(str, values)).encode())


class ListingEntry(NamedTuple):
    entry_id: int
    fingerprint: int
    """Differs after the content has changed."""
    size_bytes: int
    """1 if the size is unknown."""
    is_divisible: bool
    """The rows are spread over all offsets, so several workers can each read a range."""

    def get_weight(self, offset_count: int = ENTRY_END) -> int:
        """Estimate the work in `offset_count` offsets, in units of 1 / `WEIGHT_PER_BYTE` bytes."""
        if not self.is_divisible and offset_count:
            offset_count = ENTRY_END
        return self.size_bytes * WEIGHT_PER_BYTE * offset_count // ENTRY_END


class PassId(NamedTuple):
    """Names one traversal of an entry. A script makes its passes in increasing order."""

    phase: int = 0
    """Increases at the start and at the end of each `job.iter_epochs` loop."""
    epoch: int = 0
    """The current number of `job.iter_epochs`."""
    repetition: int = 0
    """The count of earlier passes over the same entries in this phase and epoch."""

    def advance(self, pass_count: int) -> "PassId":
        return PassId(self.phase, self.epoch, self.repetition + pass_count)


class SourceSpec(NamedTuple):
    """The arguments of one `job.read_batches` call."""

    entries: Sequence[ListingEntry]
    first_pass: PassId
    pass_count: int
    shuffle: bool
    seed: int
    follow: bool

    def get_order_seed(self, pass_index: int) -> int:
        if not self.shuffle:
            return UNSHUFFLED
        return hash_integers(self.seed, self.first_pass.epoch, pass_index) | 1


class WorkItem(NamedTuple):
    """The offsets of one entry that one worker trains in one pass."""

    entry: ListingEntry
    entry_index: int
    """The index in the loop's listing."""
    pass_index: int
    order_seed: int
    """Determines the row at each offset."""
    ranges: RangeSet

    @property
    def key(self) -> int:
        """Names the entry and the pass in a push."""
        return self.pass_index << 32 | self.entry_index

    @property
    def weight(self) -> int:
        return self.entry.get_weight(
            ENTRY_END if self.ranges is ALL_OFFSETS else self.ranges.element_count
        )


def parse_item_key(key: int) -> tuple[int, int]:
    """Return the pass index and the entry index."""
    return divmod(key, 1 << 32)


def iter_item_ranges(values: Iterable[int]) -> Iterable[tuple[int, int, int]]:
    """Group the integers of a message as (item key, start, stop)."""
    iterator = iter(values)
    return zip(iterator, iterator, iterator, strict=True)


def join_item_ranges(item_ranges: Iterable[int]) -> list[SampleRange]:
    """Move each item key into the high bits of its range, as pushes and range sets hold it."""
    return [
        (key << _OFFSET_BITS | start, key << _OFFSET_BITS | stop)
        for key, start, stop in iter_item_ranges(item_ranges)
    ]


def split_sample_ranges(sample_ranges: Iterable[SampleRange]) -> list[int]:
    """The inverse of `join_item_ranges`. The ranges of `job.batches` have key 0."""
    mask, item_ranges = (1 << _OFFSET_BITS) - 1, []
    for start, stop in sample_ranges:
        item_ranges += [start >> _OFFSET_BITS, start & mask, stop & mask]
    return item_ranges


def intersect_ranges(first: RangeSet, second: RangeSet) -> RangeSet:
    if first is ALL_OFFSETS or second is ALL_OFFSETS:
        return second if first is ALL_OFFSETS else first
    return first.difference(first.difference(second))
