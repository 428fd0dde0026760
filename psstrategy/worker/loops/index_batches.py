"""The batches of `job.batches`: arrays of indices into `range(n)`."""

import time
from collections import deque
from collections.abc import Callable
from itertools import islice, zip_longest

import numpy as np

from psstrategy.consistency.batch_size import BatchPlan
from psstrategy.consistency.leases import LoopId, LoopSpec
from psstrategy.consistency.range_set import edges_to_ranges
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.goodput.batch_choice import BatchSizeLimits
from psstrategy.transport.messages.consistency import decode_batch_plan
from psstrategy.worker.loops.batch_source import LeasedBatch
from psstrategy.worker.loops.lr_scaler import LearningRateScaler
from psstrategy.worker.loops.sample_order import SampleOrder
from psstrategy.worker.session.heartbeat_builder import HeartbeatBuilder
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.step_timer import StepTimer
from psstrategy.worker.table_handles import Table

# A lease must be long enough to amortize its round trip, and short enough to balance the load.
_TARGET_LEASE_SECONDS = 0.2
_MAX_LEASE_SAMPLE_COUNT = 1 << 20


class IndexBatchSource:
    """A `BatchSource`. With `limits`, the coordinator's plans set the batch size."""

    def __init__(
        self,
        loop_spec: LoopSpec,
        first_epoch: int,
        batch_size: int,
        limits: BatchSizeLimits | None,
        timer: StepTimer,
        heartbeat_builder: HeartbeatBuilder,
        get_table: Callable[[int], Table],
    ) -> None:
        self._loop_spec, self._batch_size, self._limits = loop_spec, batch_size, limits
        self._timer, self._heartbeat_builder, self._get_table = timer, heartbeat_builder, get_table
        self._sample_order = SampleOrder(loop_spec, first_epoch)
        self._scaler = LearningRateScaler(get_table)
        self._leased_batches: deque[tuple[LeasedBatch, BatchPlan | None]] = deque()
        self._batches_per_lease, self._last_lease_time = 2, 0.0
        # At least one more batch is kept leased, so that the script can prefetch its rows.
        self._upcoming_count = 1

    def restart(self, loop_id: LoopId) -> SyncPointWait:
        self._leased_batches.clear()
        self._scaler = LearningRateScaler(self._get_table)
        self._heartbeat_builder.record_batch_size(self._batch_size)
        return SyncPointWait(
            SyncPoint.LOOP_START, loop_id, self._loop_spec, self._batch_size, self._limits
        )

    def pop_batch(self, session: WorkerSession) -> LeasedBatch | None:
        while len(self._leased_batches) <= self._upcoming_count and self._lease_batches(session):
            pass
        if not self._leased_batches:
            self._last_lease_time = 0.0
            return None
        batch, plan = self._leased_batches.popleft()
        if plan:
            (self._batch_size, accumulation_steps), relative_sample_count = plan
            self._heartbeat_builder.record_batch_size(self._batch_size)
            self._scaler.set_batch_scale(relative_sample_count)
            self._configure_steps(session, accumulation_steps, self._scaler)
        return batch

    def peek_data(self) -> np.ndarray | None:
        batch = self._leased_batches[0][0] if self._leased_batches else None
        return batch.data if batch and batch.sample_count else None

    def list_upcoming(self, count: int) -> list[np.ndarray]:
        """Return up to `count` of the next non-empty batches, and keep that many leased."""
        self._upcoming_count = count
        batches = (batch.data for batch, _ in self._leased_batches if batch.sample_count)
        return list(islice(batches, count))

    def close(self, session: WorkerSession) -> None:
        if self._limits:  # Its minimum is the strategy's own value.
            self._configure_steps(session, self._limits.min_accumulation_steps, None)

    def _configure_steps(
        self, session: WorkerSession, accumulation_steps: int, scaler: LearningRateScaler | None
    ) -> None:
        session.communicator.configure_steps(accumulation_steps, scaler)
        self._heartbeat_builder.record_accumulation_steps(accumulation_steps)

    def _lease_batches(self, session: WorkerSession) -> bool:
        """Returns whether the coordinator assigned any."""
        self._adjust_lease_size()
        self._timer.begin_call()
        response = session.coordinator.lease_batches(self._batches_per_lease)
        if response.batch_plans:
            self._scaler.record_lease(response)
        sample_ranges = edges_to_ranges(response.sample_ranges)
        index_arrays = self._sample_order.compute_batches(sample_ranges)
        total_sample_count = self._loop_spec.total_sample_count
        batches = [
            LeasedBatch(indices, stop - start, ((start, stop),), stop / total_sample_count)
            for (start, stop), indices in zip(sample_ranges, index_arrays, strict=True)
        ]
        self._leased_batches += zip_longest(batches, map(decode_batch_plan, response.batch_plans))
        self._timer.end_call()
        return bool(batches)

    def _adjust_lease_size(self) -> None:
        now = time.monotonic()
        lease_seconds, self._last_lease_time = now - self._last_lease_time, now
        if lease_seconds < _TARGET_LEASE_SECONDS / 2:
            max_batch_count = max(1, _MAX_LEASE_SAMPLE_COUNT // self._batch_size)
            self._batches_per_lease = min(2 * self._batches_per_lease, max_batch_count)
        elif lease_seconds > 2 * _TARGET_LEASE_SECONDS:
            self._batches_per_lease = max(1, self._batches_per_lease // 2)
