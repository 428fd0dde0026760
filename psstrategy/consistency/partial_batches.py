"""Detects a fault between two pushes of one batch.

A batch counts as trained with its first push, since nobody knows whether more will follow. If the
script makes several, an interrupted batch is known to be whole only if all have the same count.
"""

from typing import Any, NamedTuple

from psstrategy.consistency.leases import LoopId


class BatchPushCounts(NamedTuple):
    """The fields are those of the .proto's `BatchPushCounts`."""

    current_count: int = 0
    min_count: int = 0
    max_count: int = 0

    def add_push(self) -> "BatchPushCounts":
        count = self.current_count + 1
        return BatchPushCounts(count, self.min_count, max(self.max_count, count))

    def end_batch(self) -> "BatchPushCounts":
        return BatchPushCounts(0, _min_positive(self.min_count, self.current_count), self.max_count)


class PartialBatchDetector:
    """Covers the latest loop. `job_record` is that of the restored checkpoint, or empty."""

    def __init__(self, job_record: dict[str, Any]) -> None:
        record = job_record.get("batch_pushes", {})
        self._loop_id: LoopId = tuple(record.get("position", (0, 0)))
        self._min_count: int = record.get("min", 0)
        self._max_count: int = record.get("max", 0)
        self._restored_count: int = record.get("interrupted", 0)
        """The least push count of a batch that the checkpoint interrupted, or 0."""
        self._count_per_incarnation: dict[int, int] = {}
        """For the current batch of each session that is in the loop, or that ended there."""
        self._ended_incarnations: set[int] = set()

    def to_record(self) -> dict[str, Any]:
        count = _min_positive(self._restored_count, *self._count_per_incarnation.values())
        if not count:
            return {}
        counts = {"min": self._min_count, "max": self._max_count, "interrupted": count}
        return {"batch_pushes": {"position": list(self._loop_id), **counts}}

    @property
    def has_partial_batch(self) -> bool:
        if self._max_count < 2:
            return False
        ended_counts = (self._count_per_incarnation[key] for key in self._ended_incarnations)
        count = _min_positive(self._restored_count, *ended_counts)
        return bool(count) and min(count, self._min_count) != self._max_count

    def clear_interruptions(self) -> None:
        for incarnation in self._ended_incarnations:
            del self._count_per_incarnation[incarnation]
        self._restored_count, self._ended_incarnations = 0, set()

    def enter_loop(self, incarnation: int, loop_id: LoopId) -> None:
        if loop_id != self._loop_id and not self.has_partial_batch:
            self.clear_interruptions()
            self._loop_id, self._min_count, self._max_count = loop_id, 0, 0
        self._count_per_incarnation[incarnation] = 0

    def exit_loop(self, incarnation: int) -> None:
        """The worker is between batches, or its script has skipped the rest of one deliberately."""
        self._count_per_incarnation.pop(incarnation, None)
        self._ended_incarnations.discard(incarnation)

    def end_session(self, incarnation: int) -> None:
        """Its last push may be recorded later."""
        if incarnation in self._count_per_incarnation:
            self._ended_incarnations.add(incarnation)

    def record_pushes(self, incarnation: int, counts: BatchPushCounts) -> None:
        if incarnation in self._count_per_incarnation:
            self._count_per_incarnation[incarnation] = counts.current_count
            self._min_count = _min_positive(self._min_count, counts.min_count)
            self._max_count = max(self._max_count, counts.max_count)


def _min_positive(*counts: int) -> int:
    return min(filter(None, counts), default=0)
