"""The `job.read_batches` loops of a job, as `Membership` starts and ends them.

A loop id only matches the workers' calls with each other. Whether a loop has work follows from the
`SourcePosition`, so a new launch runs an earlier loop again if its listing has grown.
"""

from collections.abc import Sequence
from typing import Any, Self

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.splits.ledger import SplitLedger
from psstrategy.consistency.splits.position import SourcePosition
from psstrategy.consistency.splits.spec import ListingEntry, SourceSpec
from psstrategy.errors import MismatchError

NO_LOOP_ID: LoopId = (-1, -1)
"""Precedes every loop."""


class SourceLoop:
    """One loop's workers. It has the methods of `SampleLedger` that `Membership` calls."""

    def __init__(self, loop_id: LoopId, ledger: SplitLedger) -> None:
        self.loop_id, self.ledger = loop_id, ledger
        self.has_ended = False
        """Its last worker finished the loop or exited it deliberately."""
        self.is_following = ledger.spec.follow
        """False once a worker has exited, since an idle worker never reaches its own `break`."""
        self.is_poll_scheduled = False
        self._polling_ranks: set[int] = set()

    @property
    def is_complete(self) -> bool:
        return not self.is_following and self.ledger.is_complete

    @property
    def worker_count(self) -> int:
        return len(self.ledger.ranks)

    @property
    def fraction_done(self) -> float:
        return self.ledger.progress

    @property
    def has_unassigned_samples(self) -> bool:
        """Whether a worker that joins now could get rows."""
        return self.is_following or not self.ledger.is_idle

    def has_worker(self, rank: int) -> bool:
        return rank in self.ledger.ranks

    def has_batches(self, rank: int) -> bool:
        return self.ledger.has_work(rank) or (self.is_following and rank in self._polling_ranks)

    def add_worker(self, rank: int, batch_size: int) -> None:
        self.ledger.admit(rank)

    def remove_worker(self, rank: int, is_finished: bool) -> None:
        self.ledger.reclaim(rank)
        self.is_following &= not is_finished
        self.has_ended = is_finished and not self.worker_count

    def end_loop(self) -> None:
        for rank in self.ledger.ranks:
            self.remove_worker(rank, is_finished=True)

    def update_listing(self, entries: Sequence[ListingEntry]) -> list[int]:
        """Return the ids of the changed entries. If none, a following loop adds the new ones."""
        changed_entry_ids = self.ledger.find_changed_entries(entries)
        if self.is_following and not changed_entry_ids:
            self.ledger.add_entries(entries)
        return changed_entry_ids

    def mark_idle(self, rank: int) -> None:
        self._polling_ranks.discard(rank)
        self.ledger.mark_idle(rank)

    def request_poll(self) -> None:
        """Release each idle worker once, so that it lists the source and checks for a stop."""
        self._polling_ranks, self.is_poll_scheduled = set(self.ledger.ranks), False


class SourceLoops:
    """A worker declares its spec, which has its listing, and then waits at `LOOP_START`."""

    def __init__(self, uses_rounds: bool) -> None:
        self.position = SourcePosition()
        self.current: SourceLoop | None = None
        """The job's latest loop, if it reads a source and began in this generation."""
        self.latest_loop_id = self.max_loop_id = NO_LOOP_ID
        """They differ while a launch repeats earlier loops for new entries. The first is
        `NO_LOOP_ID` once a `job.batches` loop has started later."""
        self._uses_rounds = uses_rounds
        self._declaration_per_rank: dict[int, tuple[LoopId, SourceSpec]] = {}

    @classmethod
    def from_record(cls, job_record: dict[str, Any], uses_rounds: bool) -> Self:
        loops = cls(uses_rounds)
        if record := job_record.get("sources"):
            loops.position = SourcePosition.from_record(record)
            loops.latest_loop_id = tuple(record["latest_loop"])
            loops.max_loop_id = tuple(record["max_loop"])
        return loops

    def to_record(self) -> dict[str, Any]:
        """Return keys of the `job` record."""
        if self.max_loop_id == NO_LOOP_ID:
            return {}
        loop_ids = {"latest_loop": list(self.latest_loop_id), "max_loop": list(self.max_loop_id)}
        return {"sources": self.position.to_record() | loop_ids}

    @property
    def is_following(self) -> bool:
        return self.current is not None and self.current.is_following

    def get_loop(self, loop_id: LoopId) -> SourceLoop | None:
        return self.current if self.current and self.current.loop_id == loop_id else None

    def declare_loop(self, rank: int, loop_id: LoopId, spec: SourceSpec) -> list[int]:
        """Return the ids of the changed entries. Raises if another worker's arguments differ."""
        self._declaration_per_rank.pop(rank, None)
        other_specs = [s for key, s in self._declaration_per_rank.values() if key == loop_id]
        if loop := self.get_loop(loop_id):
            other_specs = [loop.ledger.spec]
        if other_specs:
            _require_equal_arguments(spec, other_specs[0])
        self._declaration_per_rank[rank] = loop_id, spec
        if loop:
            return loop.update_listing(spec.entries)
        return [entry.entry_id for entry in spec.entries if self.position.has_changed(entry)]

    def check_declared(self, rank: int, loop_id: LoopId) -> None:
        declared_loop_id, _ = self._declaration_per_rank.get(rank, (NO_LOOP_ID, None))
        if declared_loop_id != loop_id:
            raise ValueError(f"worker {rank} waits for a source loop that it has not declared")

    def create_loop(self, loop_id: LoopId, ranks: Sequence[int]) -> SourceLoop:
        """Its listing is the union of the workers' listings, which differ if the source grows."""
        first_spec, *other_specs = (self._declaration_per_rank[rank][1] for rank in sorted(ranks))
        entries = {entry.entry_id: entry for entry in first_spec.entries}
        for spec in other_specs:
            if spec.entries != first_spec.entries:
                entries |= {e.entry_id: e for e in spec.entries if e.entry_id not in entries}
        spec = first_spec._replace(entries=list(entries.values()))
        return SourceLoop(loop_id, SplitLedger(spec, self.position, self._uses_rounds))

    def begin_loop(self, loop: SourceLoop) -> None:
        self.current, self.latest_loop_id = loop, loop.loop_id
        self.max_loop_id = max(self.max_loop_id, loop.loop_id)

    def record_other_loop(self) -> None:
        """Call when a `job.batches` loop starts."""
        self.abandon_loop()
        self.latest_loop_id = NO_LOOP_ID

    def abandon_loop(self) -> None:
        """Call before a later loop is created."""
        if self.current:
            self.current.ledger.abandon()
        self.current = None


def _require_equal_arguments(spec: SourceSpec, other_spec: SourceSpec) -> None:
    for name, value, other_value in (
        ("epochs", spec.pass_count, other_spec.pass_count),
        ("shuffle", spec.shuffle, other_spec.shuffle),
        ("seed", spec.seed, other_spec.seed),
        ("follow", spec.follow, other_spec.follow),
    ):
        if value != other_value:
            raise MismatchError(
                f"job.read_batches: {name}={value} does not match {name}={other_value} of another "
                "worker"
            )
    if spec.first_pass != other_spec.first_pass:
        raise MismatchError(
            "job.read_batches: another worker's earlier loops made a different number of passes "
            "over this source; all workers need the same sources in the same order"
        )
