"""Which worker trains which samples in one call of `job.batches`.

The epochs' sample orders are concatenated, and a batch is a range of indices into the result. The
ledger counts samples and not batches, so a loop resumes with any worker count and batch size.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from psstrategy.consistency.batch_size import BatchPlan, BatchSizeController
from psstrategy.consistency.range_set import RangeSet, SampleRange, edges_to_ranges

LoopId = tuple[int, int]
"""The number of barriers before a loop, and the number of loops since the last of them."""


class LoopSpec(NamedTuple):
    samples: int
    epochs: int
    shuffle: bool
    seed: int

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(record["samples"], record["epochs"], record["shuffle"], record["seed"])

    def to_record(self) -> dict[str, Any]:
        return {
            "samples": self.samples,
            "epochs": self.epochs,
            "shuffle": self.shuffle,
            "seed": self.seed,
        }

    @property
    def total_sample_count(self) -> int:
        return self.samples * self.epochs


@dataclass(slots=True)
class _Assignment:
    """One worker's part of a loop. Batches are assigned first, and leased when it requests them."""

    batch_size: int
    assigned_ranges: RangeSet = field(default_factory=RangeSet)
    unleased_batches: list[SampleRange] = field(default_factory=list)
    batch_plans: list[BatchPlan] = field(default_factory=list)


class SampleLedger:
    """Assigns the samples that no applied push has completed."""

    def __init__(
        self, loop_id: LoopId, spec: LoopSpec, completed_ranges: RangeSet | None = None
    ) -> None:
        self.loop_id, self.spec = loop_id, spec
        self.completed_ranges = completed_ranges or RangeSet()
        self.has_ended = False
        """Its last worker finished the loop or exited it deliberately."""
        self.batch_size_controller: BatchSizeController | None = None
        """Overrides the workers' batch sizes."""
        self._assignment_per_rank: dict[int, _Assignment] = {}
        self._unassigned_ranges = self._compute_remaining_ranges()

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        barrier_count, loop_index = record["position"]
        completed_ranges = RangeSet(edges_to_ranges(record["covered"]))
        spec = LoopSpec.from_record(record["shape"])
        return cls((barrier_count, loop_index), spec, completed_ranges)

    def to_record(self) -> dict[str, Any]:
        return {
            "position": list(self.loop_id),
            "shape": self.spec.to_record(),
            "covered": list(self.completed_ranges.edges),
        }

    @property
    def is_complete(self) -> bool:
        return not self._compute_remaining_ranges()

    @property
    def worker_count(self) -> int:
        return len(self._assignment_per_rank)

    @property
    def fraction_done(self) -> float:
        return self.completed_ranges.element_count / self.spec.total_sample_count

    @property
    def has_unassigned_samples(self) -> bool:
        return bool(self._unassigned_ranges)

    def has_worker(self, rank: int) -> bool:
        return rank in self._assignment_per_rank

    def has_batches(self, rank: int) -> bool:
        return bool(self._unassigned_ranges) or self.has_unleased_batches(rank)

    def has_unleased_batches(self, rank: int) -> bool:
        return bool(self._assignment_per_rank[rank].unleased_batches)

    def add_worker(self, rank: int, batch_size: int) -> None:
        self._assignment_per_rank[rank] = _Assignment(batch_size)

    def remove_worker(self, rank: int, is_finished: bool) -> None:
        """Reclaim the worker's uncompleted samples. No push of it may be applied afterwards."""
        assigned_ranges = self._assignment_per_rank.pop(rank).assigned_ranges
        for start, stop in assigned_ranges.difference(self.completed_ranges):
            self._unassigned_ranges.add(start, stop)
        self.has_ended = is_finished and not self._assignment_per_rank

    def end_loop(self) -> None:
        """Remove all workers, and reclaim nothing."""
        self._assignment_per_rank.clear()
        self.has_ended = True

    def lease_batches(self, rank: int, batch_count: int, uses_rounds: bool) -> list[SampleRange]:
        """Return the worker's next batches, or none if every sample is assigned.

        With rounds, batches are assigned to all workers at once and in rank order. So N workers
        with batch size b get the samples of one worker with N x b, for any `batch_count`.
        """
        assignment = self._assignment_per_rank[rank]
        if not assignment.unleased_batches:
            if uses_rounds:
                self.assign_batches(sorted(self._assignment_per_rank), batch_count)
            else:
                # Leases shrink towards the end, so that all workers finish at about the same time.
                max_batch_count = self._unassigned_ranges.element_count // (
                    2 * assignment.batch_size * self.worker_count
                )
                self.assign_batches([rank], max(1, min(batch_count, max_batch_count)))
        batches, assignment.unleased_batches = assignment.unleased_batches, []
        assignment.assigned_ranges = assignment.assigned_ranges.difference(self.completed_ranges)
        return batches

    def pop_batch_plans(self, rank: int) -> list[BatchPlan]:
        """With an adaptive batch size, return one plan for each batch of the last lease."""
        assignment = self._assignment_per_rank[rank]
        batch_plans, assignment.batch_plans = assignment.batch_plans, []
        return batch_plans

    def assign_batches(self, ranks: list[int], batch_count: int, pads_rounds: bool = True) -> None:
        """Assign up to `batch_count` rounds of one batch per rank.

        A round never crosses the end of an epoch. With `pads_rounds`, a short round is divided
        evenly, so that workers that count batches stay in phase, and ranks without a sample get
        empty batches.
        """
        assignments = [self._assignment_per_rank[rank] for rank in ranks]
        epoch_size = self.spec.samples
        if controller := self.batch_size_controller:
            batch_count = controller.plan_batches(len(ranks), batch_count, epoch_size)
            for assignment in assignments:
                assignment.batch_size = controller.config.batch_size
        round_size = sum(assignment.batch_size for assignment in assignments)
        for _ in range(batch_count):
            if not self._unassigned_ranges:
                return
            epoch_stop = (self._unassigned_ranges.edges[0] // epoch_size + 1) * epoch_size
            sample_count = 0
            available_count = self._unassigned_ranges.count_below(epoch_stop, round_size)
            for index, assignment in enumerate(assignments):
                batch_size = assignment.batch_size
                if pads_rounds and available_count < round_size:
                    share = math.ceil((available_count - sample_count) / (len(ranks) - index))
                    batch_size = min(batch_size, share)
                start, stop = self._unassigned_ranges.pop_range(batch_size, epoch_stop)
                if pads_rounds or start < stop:
                    assignment.assigned_ranges.add(start, stop)
                    assignment.unleased_batches.append((start, stop))
                    sample_count += stop - start
            if controller:
                for assignment in assignments:
                    assignment.batch_plans.append(controller.create_batch_plan(sample_count))

    def _compute_remaining_ranges(self) -> RangeSet:
        return RangeSet([(0, self.spec.total_sample_count)]).difference(self.completed_ranges)
