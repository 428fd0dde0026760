"""The protocol of a training loop: start, yield batches, end, and restart after a fault.

A push covers the batches since the script's previous push. Batches that no push follows are
completed by an empty push, but only once no worker has a batch left.
"""

from collections.abc import Iterator

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.transport.errors import SessionInterruptedError
from psstrategy.worker.loops.batch_source import BatchSource, LeasedBatch
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.shutdown import WorkerDrained
from psstrategy.worker.session.snapshots import SnapshotRecorder
from psstrategy.worker.step_timer import StepTimer
from psstrategy.worker.tracked_state import StateTracker


class BatchLoop:
    """Runs one loop at a time, over any `BatchSource`."""

    def __init__(
        self,
        manager: SessionManager,
        state: WorkerState,
        tracker: StateTracker,
        snapshots: SnapshotRecorder,
        timer: StepTimer,
        uses_rounds: bool,
    ) -> None:
        self._manager, self._state, self._timer = manager, state, timer
        self._tracker, self._snapshots, self._uses_rounds = tracker, snapshots, uses_rounds
        self._stop_reason: BaseException | None = None
        self._last_batch: LeasedBatch | None = None

    def iter_batches(self, source: BatchSource) -> Iterator[LeasedBatch]:
        """Yield non-empty batches. The caller must call `end_loop` afterwards."""
        manager, state = self._manager, self._state
        manager.begin_training()
        loop_id = state.begin_loop(self._tracker.serialize_state())
        while True:
            try:
                yield from self._iter_stale_window()
                if manager.run_with_rejoin(lambda _: self._start_loop(source, loop_id)):
                    yield from self._iter_session_batches(source, manager.get_session())
                if not state.is_stale:
                    break
            except SessionInterruptedError as cause:
                manager.rejoin(cause)
        self._leave_loop(source)
        manager.refresh_values()
        if self._stop_reason:  # It was requested during the last batch, or later.
            raise self._stop_reason

    def end_loop(self, source: BatchSource) -> None:
        """Idempotent. The coordinator learns of a `break` from the worker's next call."""
        self._stop_reason = None
        self._leave_loop(source)

    def request_stop(self, reason: BaseException) -> bool:
        """Raise `reason` after the current batch. Returns False if one is already pending."""
        if self._stop_reason:
            return False
        self._stop_reason = reason
        return True

    def _leave_loop(self, source: BatchSource) -> None:
        self._last_batch = None
        if self._state.loop:
            self._snapshots.capture_loop_end_state()
            self._state.end_loop()
        source.close(self._manager.get_session())

    def _iter_stale_window(self) -> Iterator[LeasedBatch]:
        """Repeat the last batch until the script pushes its stale gradient, which is dropped.

        The loop then restarts at the start of a window, as the job's checkpoint does.
        """
        state = self._state
        while (batch := self._last_batch) and state.is_stale and state.push_pattern.is_mid_window:
            state.begin_batch((), batch.sample_count)
            yield batch
            state.end_batch()

    def _start_loop(self, source: BatchSource, loop_id: LoopId) -> bool:
        """Wait for the other workers. Returns whether there are batches to lease."""
        state = self._state
        if state.is_stale:
            self._tracker.load_state(state.rewind_loop())
        snapshot = None if state.needs_job_state else self._snapshots.capture_snapshot()
        result = self._manager.wait_at_sync_point(
            SyncPoint.LOOP_START, snapshot, source.restart(loop_id)
        )
        self._tracker.clear_loop_end_state()
        return result.has_batches

    def _iter_session_batches(
        self, source: BatchSource, session: WorkerSession
    ) -> Iterator[LeasedBatch]:
        """Ends with the loop, or when a call by the script has replaced `session`."""
        manager, state, needs_refresh = self._manager, self._state, True
        while not state.is_stale:
            if (batch := source.pop_batch(session)) is None:
                if not self._wait_at_loop_end(session):
                    return
                # A loop that follows an idle source may never get another batch.
                self._raise_if_stopping(session)
                needs_refresh = True
                continue
            is_empty = not batch.sample_count
            if needs_refresh and not is_empty:
                manager.refresh_values()
                needs_refresh = False
            self._snapshots.capture_before_batch()
            self._raise_if_stopping(session)
            if state.is_stale:
                return
            if not is_empty:
                state.begin_batch(batch.sample_ranges, batch.sample_count)
                self._last_batch = batch
                yield batch
                state.end_batch()
                manager.resolve_in_doubt_push()
            elif self._uses_rounds and not state.push_pattern.is_accumulating:
                needs_refresh |= self._send_empty_rounds()

    def _raise_if_stopping(self, session: WorkerSession) -> None:
        if self._stop_reason or session.coordinator.should_drain:
            self._report_batch_end()
            raise self._stop_reason or WorkerDrained(0)

    def _wait_at_loop_end(self, session: WorkerSession) -> bool:
        """Return whether the worker must request batches again."""
        manager, state = self._manager, self._state
        session.communicator.flush()
        wait = SyncPointWait(
            SyncPoint.LOOP_END, state.next_loop_id, has_unpushed_batches=bool(state.unpushed_ranges)
        )
        snapshot = self._snapshots.capture_for_push(is_mid_step=False)
        result = manager.wait_at_sync_point(SyncPoint.LOOP_END, snapshot, wait)
        if result.must_complete_batches:
            manager.send_empty_push()
        elif result.has_batches:
            session.communicator.invalidate_values()
        return result.has_batches

    def _send_empty_rounds(self) -> bool:
        """For a sync round without a batch. Returns whether the tables have changed meanwhile."""
        state = self._state
        previous_step = state.worker_step
        # The other workers wait for as many rounds as a batch has pushes.
        for _ in range(max(state.push_pattern.batch_push_count, 1)):
            self._manager.send_empty_push()
        self._timer.discard_step()
        return state.worker_step != previous_step

    def _report_batch_end(self) -> None:
        """Before a stop, so that the last batch does not count as interrupted."""
        state = self._state
        if state.push_pattern.has_several_pushes_per_batch and not state.unpushed_ranges:
            self._manager.send_empty_push()
