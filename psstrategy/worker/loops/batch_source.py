"""The interface between a loop and the origin of its batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.range_set import SampleRange
from psstrategy.consistency.sync_point import SyncPointWait
from psstrategy.worker.session.session import WorkerSession


class LeasedBatch(NamedTuple):
    data: Any
    """What the script receives."""
    sample_count: int
    """0 for a sync round in which this worker has no batch."""
    sample_ranges: Sequence[SampleRange]
    progress: float
    """The fraction of the loop that ends with this batch."""


class BatchSource(Protocol):
    """Leases sample ranges from the coordinator, and turns them into batches."""

    def restart(self, loop_id: LoopId) -> SyncPointWait:
        """Before the loop's start and each restart: discard all leases, and describe the loop."""

    def pop_batch(self, session: WorkerSession) -> LeasedBatch | None:
        """None if the coordinator has no more batches for this worker at present."""

    def peek_data(self) -> Any | None:
        """The data of the next batch, if it is leased and not empty."""

    def close(self, session: WorkerSession) -> None:
        """Idempotent. It makes no request."""
