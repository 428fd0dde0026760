"""When the tracked state is captured, so that it matches the pushes that the job has applied."""

import contextlib

from psstrategy.consistency.push_metadata import TrackedSnapshot
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.worker.tracked_state import StateTracker


class SnapshotRecorder:
    """Every `capture_*` method returns None if no object is tracked."""

    def __init__(self, tracker: StateTracker, state: WorkerState) -> None:
        self.latest_snapshot: TrackedSnapshot | None = None
        """The next heartbeat reports it."""
        self._tracker, self._state = tracker, state
        self._snapshot_before_batches: TrackedSnapshot | None = None

    def capture_snapshot(self, omits_positions: bool = False) -> TrackedSnapshot | None:
        serialized_state = self._tracker.serialize_state(omits_positions)
        self.latest_snapshot = snapshot = (
            TrackedSnapshot(self._state.push_count, serialized_state) if serialized_state else None
        )
        return snapshot

    def capture_if_reportable(self) -> TrackedSnapshot | None:
        return self.capture_snapshot() if self._state.can_report_tracked_state else None

    def capture_before_batch(self) -> None:
        """After a batch without a push, the snapshot from before that batch is kept."""
        if not self._state.unpushed_ranges:
            self._snapshot_before_batches = self.capture_snapshot()

    def capture_for_push(self, is_mid_step: bool) -> TrackedSnapshot | None:
        """Return the state before the next push and before the batches that it completes."""
        if self._state.unpushed_ranges:
            return self._snapshot_before_batches
        if self._state.loop:
            return self.capture_snapshot()
        # A loader is already past this push's batch, so its position travels separately.
        return None if is_mid_step else self.capture_snapshot(omits_positions=True)

    def capture_if_outdated(self) -> None:
        """Runs on the heartbeat thread, while the script is between a push and its next call."""
        snapshot = self.latest_snapshot
        if snapshot and snapshot.push_count < self._state.push_count:
            with contextlib.suppress(Exception):  # The script may be changing that state.
                self.capture_snapshot()

    def capture_loop_end_state(self) -> None:
        """Call before the state machine's `end_loop`. A batch without a push is not counted."""
        state = self._state
        snapshot = self._snapshot_before_batches if state.unpushed_ranges else None
        serialized_state = (
            snapshot.serialized_state if snapshot else self._tracker.serialize_state()
        )
        assert state.loop is not None
        self._tracker.set_loop_end_state(state.loop.loop_id, serialized_state)

    def discard_latest_snapshot(self) -> None:
        """Before a rejoin, since a rollback may remove the pushes that it follows."""
        self.latest_snapshot = None
