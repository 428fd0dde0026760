"""What a worker waits for at a sync point, and what it receives when the wait ends."""

from enum import IntEnum
from typing import NamedTuple

from psstrategy.consistency.collectives.call import CollectiveCall, CollectiveResult
from psstrategy.consistency.epochs import EpochPosition
from psstrategy.consistency.leases import LoopId, LoopSpec
from psstrategy.goodput.batch_choice import BatchSizeLimits


class SyncPoint(IntEnum):
    """Where a worker can wait. The values are those of the .proto's `SyncPoint`."""

    ENTER = 0
    BARRIER = 1
    LOOP_BARRIER = 2
    LOOP_START = 3
    LOOP_END = 4
    EPOCH_START = 5
    COLLECTIVE = 9
    EVALUATION = 10


class SyncPointWait(NamedTuple):
    """A worker's wait at a sync point. The fields after `loop_id` are for `LOOP_START`."""

    sync_point: SyncPoint
    loop_id: LoopId = (0, 0)
    loop_spec: LoopSpec = LoopSpec(0, 0, False, 0)
    batch_size: int = 0
    batch_size_limits: BatchSizeLimits | None = None
    collective_call: CollectiveCall | None = None
    """For `COLLECTIVE` only."""
    is_source_loop: bool = False
    """The loop is a `job.read_batches`, which the worker has declared to `SourceLoops`."""
    epoch: EpochPosition | None = None
    """For `EPOCH_START` the requested epoch, and otherwise the worker's latest."""
    has_unpushed_batches: bool = False
    """For `LOOP_END` only."""

    @property
    def ends_segment(self) -> bool:
        """Whether the wait advances the worker's next loop id."""
        return self.sync_point in (SyncPoint.BARRIER, SyncPoint.LOOP_START, SyncPoint.EPOCH_START)


class WaitResult(NamedTuple):
    has_batches: bool = False
    has_caught_up: bool = False
    """The job reached the sync point first, so the worker must load the job's tracked state."""
    needs_checkpoint: bool = False
    """No rollback may return to before this sync point."""
    collective_result: CollectiveResult | None = None
    epoch: EpochPosition | None = None
    must_complete_batches: bool = False
