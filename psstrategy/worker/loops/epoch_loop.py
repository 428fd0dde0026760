"""`job.iter_epochs`: epoch numbers, starting at the job's unfinished epoch."""

from collections.abc import Iterator

from psstrategy.consistency.epochs import EpochPosition
from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.loops.runner import LoopRunner
from psstrategy.worker.session.manager import SessionManager


class EpochLoop:
    """Runs one call at a time. A new call ends the running one."""

    def __init__(
        self, guard: CallGuard, manager: SessionManager, state: WorkerState, runner: LoopRunner
    ) -> None:
        self._guard, self._manager, self._state, self._runner = guard, manager, state, runner
        self._call_count = 0

    def get_phase_and_epoch(self) -> tuple[int, int]:
        """The phase increases at the start and at the end of each call, also in a replay."""
        if position := self._state.running_epoch:
            return 2 * self._call_count - 1, position.epoch
        return 2 * self._call_count, 0

    def iter_epochs(self, epoch_count: int) -> Iterator[int]:
        state = self._state
        position = self._guard.run_call(self._begin_call, epoch_count)
        try:
            while position.is_running:
                yield position.epoch
                if state.epoch != position:
                    raise ValueError(
                        "this job.iter_epochs call was ended by a later one: they cannot be nested"
                    )
                position = self._guard.run_call(
                    self._start_epoch, position.call_id, position.epoch + 1, epoch_count
                )
        finally:
            if state.epoch == position:
                state.exit_epoch()

    def _begin_call(self, epoch_count: int) -> EpochPosition:
        state = self._state
        self._runner.end_running_loop()
        self._call_count += 1
        state.exit_epoch()
        if state.epoch and state.epoch.has_exited:  # Later waits report only the new call.
            self._manager.wait_at_epoch(state.epoch)
        return self._start_epoch(state.next_loop_id, 0, epoch_count)

    def _start_epoch(self, call_id: LoopId, epoch: int, epoch_count: int) -> EpochPosition:
        self._runner.end_running_loop()
        barrier_count, loop_index = self._state.next_loop_id
        position = self._manager.wait_at_epoch(
            EpochPosition(call_id, epoch, epoch_count, (barrier_count, loop_index + 1))
        )
        self._runner.progress = position.scale_progress(0.0)
        self._runner.was_last_loop_empty &= not position.is_running
        return position
