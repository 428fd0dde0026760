"""Runs a worker's operations in its current session, and replaces the session after a fault.

`WorkerState` makes every decision of the recovery. This module does the I/O.
"""

import time
import traceback
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np

from psstrategy.consistency.epochs import EpochPosition
from psstrategy.consistency.push_metadata import PushMetadata, TrackedSnapshot
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.consistency.worker_state import (
    JoinResult,
    LoopRestartPoint,
    PushAction,
    SyncPointResult,
    WorkerState,
)
from psstrategy.errors import ServerLostError
from psstrategy.transport.errors import SessionInterruptedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import decode_loop_id
from psstrategy.transport.messages.positions import decode_data_position
from psstrategy.worker.client.push import PreparedPush
from psstrategy.worker.client.push_options import PushOptions
from psstrategy.worker.client.reduction import RoundAbortedError
from psstrategy.worker.communicators.base import Communicator, PushResult
from psstrategy.worker.rows.redo_log import RowWriteLog
from psstrategy.worker.session.factory import SessionFactory
from psstrategy.worker.session.loader_position import LoaderPosition
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.snapshots import SnapshotRecorder
from psstrategy.worker.session.table_registry import TableRegistry
from psstrategy.worker.step_timer import StepTimer
from psstrategy.worker.table_handles import Table
from psstrategy.worker.tracked_state import StateTracker

T = TypeVar("T")


class PushOutcome(Enum):
    ACCEPTED = auto()
    """The push was applied, or the communicator has queued or accumulated it."""
    DROPPED = auto()
    """A fault made the batch stale, and its samples are reassigned."""
    SKIPPED = auto()
    """The job had applied this push from an earlier process."""
    ABORTED = auto()
    """The reduction from which the push was computed is outdated, so the step must be repeated."""


class SessionManager:
    """For one thread at a time."""

    def __init__(
        self,
        factory: SessionFactory,
        state: WorkerState,
        tables: TableRegistry,
        tracker: StateTracker,
        snapshots: SnapshotRecorder,
        timer: StepTimer,
        rpc_timeout_seconds: float,
        row_write_log: RowWriteLog,
    ) -> None:
        self._row_write_log = row_write_log
        self._factory, self._state, self._tables = factory, state, tables
        self._tracker, self._snapshots, self._timer = tracker, snapshots, timer
        self._rpc_timeout_seconds = rpc_timeout_seconds
        self._refresh_callbacks: list[Callable[[], None]] = []
        self._rejoin_callbacks: list[Callable[[WorkerSession], None]] = []
        self._session = factory.open_first_session()
        join_response = self._session.join_response
        state.record_join(_decode_join_result(join_response))
        tables.record_first_join(join_response)
        saved_position = decode_data_position(join_response.data_position)
        # Otherwise the positions in that state are another rank's, or ahead of the pushes.
        is_plain_resume = not (saved_position or join_response.is_late_joiner)
        loads_positions = is_plain_resume and join_response.worker_step > 0
        tracker.load_state(join_response.tracked_state, loads_positions=loads_positions)
        unfinished_position = decode_data_position(join_response.unfinished_position)
        self.loader = LoaderPosition(
            tracker, saved_position, unfinished_position, join_response.worker_count
        )
        self.loader.restore_position(state.next_loop_id)

    @property
    def worker_count(self) -> int:
        return self._session.coordinator.worker_count

    @property
    def global_step(self) -> int:
        return self._session.communicator.global_step

    @property
    def is_recoverable(self) -> bool:
        return self._session.join_response.is_recoverable

    @property
    def should_drain(self) -> bool:
        return self._session.coordinator.should_drain

    def get_session(self) -> WorkerSession:
        """For an operation whose caller handles `SessionInterruptedError`. Do not retain it."""
        return self._session

    def run_with_rejoin(self, operation: Callable[[WorkerSession], T]) -> T:
        """Run an idempotent `operation`, and repeat it in a new session after each fault."""
        deadline = None
        self.resolve_in_doubt_push()
        self._state.check_no_pushes_lost()
        while True:
            try:
                return operation(self._session)
            except SessionInterruptedError as cause:
                deadline = deadline or time.monotonic() + self._rpc_timeout_seconds
                if time.monotonic() > deadline:
                    raise ServerLostError(str(cause)) from None
                self.rejoin(cause)

    def resolve_in_doubt_push(self) -> None:
        """If the script has caught an exception in a commit, complete or cancel that push."""
        if self._session.needs_rejoin:
            self.rejoin(SessionInterruptedError("a push was interrupted"))

    def rejoin(self, cause: Exception) -> None:
        """Replace the session. Raises `ServerLostError` if the job cannot continue."""
        state = self._state
        required_push_count, barrier_count = state.get_required_push_count(), state.next_loop_id[0]
        self._snapshots.discard_latest_snapshot()
        # An exception is often in a cycle with its frames, which hold the session's shared memory.
        traceback.clear_frames(cause.__traceback__)
        while True:
            try:
                self._session = session = self._factory.replace_session(
                    self._session, required_push_count, barrier_count
                )
            except ServerLostError as error:
                raise error from cause
            try:
                self._tables.redeclare_tables(session)
                self._row_write_log.resend_writes(session)
                for callback in self._rejoin_callbacks:
                    callback(session)
                state.record_rejoin(_decode_join_result(session.join_response))
            except SessionInterruptedError:
                continue
            except BaseException:
                session.close()  # Otherwise the next push would use it with the old state.
                raise
            self._timer.discard_step()
            return

    def declare_table(self, table: Table, initial_values: np.ndarray | None) -> None:
        declare_table = self._tables.declare_table
        self.run_with_rejoin(lambda session: declare_table(session, table, initial_values))

    def begin_training(self) -> None:
        """Before a loop: check that the model is complete, and apply all earlier pushes."""
        self._tables.begin_training()
        self._flush_pushes()

    def prepare_push(self) -> PushAction:
        """Wait until the next push can be decided. The result is `SEND`, `SKIP` or `DROP`."""
        self.resolve_in_doubt_push()
        self._tables.begin_training()
        if not self._state.loop and self.loader.skips_push():
            return PushAction.SKIP
        while (action := self._state.decide_push()) is PushAction.ENTER:
            self.run_with_rejoin(lambda _: self.wait_at_sync_point(SyncPoint.ENTER, None))
        if action is PushAction.REJOIN:
            self.rejoin(SessionInterruptedError("the script holds a stale gradient"))
            return PushAction.DROP
        return action

    def push(
        self,
        gradients: Mapping[Any, Any],
        loss: float,
        weight: float | None,
        options: PushOptions | None = None,
    ) -> PushOutcome:
        """Push one training step exactly once. Raises if `gradients` are invalid or rejected."""
        outcome = self._push_step(gradients, loss, weight, options)
        if self._state.loop and outcome is not PushOutcome.ABORTED:
            self._state.push_pattern.record_push()
        elif outcome is PushOutcome.ACCEPTED:
            self.loader.record_push()
        elif outcome is PushOutcome.SKIPPED:
            self.loader.record_skipped_push()
        return outcome

    def _push_step(
        self,
        gradients: Mapping[Any, Any],
        loss: float,
        weight: float | None,
        options: PushOptions | None,
    ) -> PushOutcome:
        state, position = self._state, None
        weight, sample_count = state.compute_push_weight(weight)
        while (action := self.prepare_push()) is not PushAction.DROP:
            if action is PushAction.SKIP:
                return PushOutcome.SKIPPED
            if not state.loop:
                position = self.loader.prepare_push(state.next_loop_id, self.worker_count)
            communicator = self._session.communicator
            snapshot = self._snapshots.capture_for_push(communicator.is_mid_step)
            metadata = state.build_push_metadata((loss,), (sample_count,), snapshot, position)
            try:
                result = _send_push(
                    communicator, gradients, state.worker_step, weight, metadata, options
                )
            except RoundAbortedError:
                return PushOutcome.ABORTED
            except SessionInterruptedError as cause:
                self.rejoin(cause)
                if state.is_applied(metadata):
                    return PushOutcome.ACCEPTED
            else:
                state.record_push(metadata, *result)
                self._timer.end_step(sample_count, communicator.traffic_totals)
                communicator.raise_rejection()
                return PushOutcome.ACCEPTED
        return PushOutcome.DROPPED

    def send_empty_push(self) -> None:
        """In a loop, complete the batches that had no push. May raise `SessionInterruptedError`."""
        state, communicator = self._state, self._session.communicator
        if not state.is_stale:
            snapshot = self._snapshots.capture_for_push(communicator.is_mid_step)
            metadata = state.build_push_metadata((), (), snapshot)
            result = _send_push(communicator, {}, state.worker_step, 0.0, metadata)
            state.record_push(metadata, *result)

    def flush_and_report_state(self) -> None:
        """In a loop, the tracked state is reported only between batches."""
        self._flush_pushes()
        if not self._state.loop:
            self._snapshots.capture_if_reportable()

    def wait_at_sync_point(
        self,
        sync_point: SyncPoint,
        snapshot: TrackedSnapshot | None,
        wait: SyncPointWait | None = None,
    ) -> SyncPointResult:
        """Wait for the other workers, after a flush. May raise `SessionInterruptedError`.

        `LOOP_START` needs a `wait` that describes the loop.
        """
        state, session = self._state, self._session
        if self._row_write_log:  # Other workers' later writes must not be resent before these.
            self.save_row_writes()
        loop = state.loop if sync_point is SyncPoint.LOOP_START else None
        wait = wait or SyncPointWait(sync_point, state.next_loop_id)
        result = session.coordinator.wait_at_sync_point(
            wait._replace(epoch=wait.epoch or state.epoch),
            snapshot,
            state.has_pushed_outside_loop,
            loop.restart_point if loop else self._capture_epoch_start(wait),
            self.loader.end_segment(self.worker_count) if wait.ends_segment else "",
            self.loader.allows_repeats,
        )
        session.shard_client.record_steps(result.global_step, result.worker_step)
        self._timer.discard_step()
        if tracked_state := state.record_release(sync_point, result):
            loop_id = loop.loop_id if loop else None
            self._tracker.load_state(tracked_state, loop_id, loads_positions=loop is not None)
        self.loader.restore_position(state.next_loop_id)
        return result

    def wait_at_epoch(self, position: EpochPosition) -> EpochPosition:
        """Return the position at which the worker continues, which may be later."""
        snapshots = self._snapshots

        def flush_and_wait(session: WorkerSession) -> SyncPointResult:
            session.communicator.flush()
            wait = SyncPointWait(SyncPoint.EPOCH_START, self._state.next_loop_id, epoch=position)
            # After an epoch, even a late joiner has run the code that the job ran.
            capture = (
                snapshots.capture_snapshot if position.epoch else snapshots.capture_if_reportable
            )
            snapshot = capture()
            return self.wait_at_sync_point(SyncPoint.EPOCH_START, snapshot, wait)

        result = self.run_with_rejoin(flush_and_wait)
        self.refresh_values()
        assert result.epoch is not None
        return result.epoch

    def wait_at_barrier(self) -> None:
        def flush_and_wait(session: WorkerSession) -> None:
            if not self._state.is_stale:
                session.communicator.flush()
                sync_point = SyncPoint.LOOP_BARRIER if self._state.loop else SyncPoint.BARRIER
                self.wait_at_sync_point(sync_point, self._snapshots.capture_if_reportable())

        self.run_with_rejoin(flush_and_wait)
        self.refresh_values()

    def save_checkpoint(self, tag: str) -> str:
        """Return the checkpoint's path. A worker that is replaying the script changes no tag."""

        def flush_and_save(session: WorkerSession) -> str:
            session.communicator.flush()
            snapshot, state = self._snapshots.capture_if_reportable(), self._state
            return session.coordinator.save_checkpoint(
                snapshot, tag, state.next_loop_id, state.is_replaying
            )

        if not self.is_recoverable:
            raise ValueError(
                "job.save() needs a checkpoint directory: pass --checkpoint-dir to psstrategy run "
                "or serve, or checkpoint_dir to connect()"
            )
        path = self.run_with_rejoin(flush_and_save)
        self._timer.discard_step()
        return path

    def save_row_writes(self) -> None:
        """Wait for a checkpoint, without a flush. May raise `SessionInterruptedError`."""
        session, snapshots = self._session, self._snapshots
        snapshot = session.communicator.accumulated_snapshot or snapshots.capture_if_reportable()
        session.coordinator.save_checkpoint(snapshot or snapshots.latest_snapshot)
        self._row_write_log.clear()
        self._timer.discard_step()

    def add_rejoin_callback(self, callback: Callable[[WorkerSession], None]) -> None:
        """`callback` gets each new session, and may raise `SessionInterruptedError`."""
        self._rejoin_callbacks.append(callback)

    def add_refresh_callback(self, callback: Callable[[], None]) -> None:
        self._refresh_callbacks.append(callback)

    def refresh_values(self) -> None:
        """Other workers may have changed the tables: invalidate every copy of their values."""
        self._session.communicator.invalidate_values()
        for callback in self._refresh_callbacks:
            callback()

    def close(self) -> None:
        self._row_write_log.clear()
        self._session.close()

    def _capture_epoch_start(self, wait: SyncPointWait) -> LoopRestartPoint | None:
        """A worker that joins during the epoch starts from this state."""
        if wait.sync_point is not SyncPoint.EPOCH_START:
            return None
        return LoopRestartPoint(self._tracker.serialize_state(), self._state.worker_step)

    def _flush_pushes(self) -> None:
        self.run_with_rejoin(lambda session: session.communicator.flush())


def _send_push(
    communicator: Communicator,
    gradients: Mapping[Any, Any],
    worker_step: int,
    weight: float,
    metadata: PushMetadata,
    options: PushOptions | None = None,
) -> PushResult:
    """The packed arrays are local to this frame, so that `rejoin` can free them."""
    shard_gradients = communicator.pack_gradients(gradients, worker_step)
    return communicator.push(PreparedPush(shard_gradients, weight, metadata, options))


def _decode_join_result(response: pb.JoinResponse) -> JoinResult:
    return JoinResult(
        response.push_count,
        response.worker_step,
        not response.is_late_joiner,
        decode_loop_id(response.next_loop_id),
        response.may_repeat_pushes,
    )
