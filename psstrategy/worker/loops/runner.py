"""A loop as the script sees it: an iterator, with its current and next batch."""

from collections.abc import Iterator
from threading import get_ident
from typing import Any

from psstrategy.consistency.data_positions import ALLOW_REPEATS_ADVICE
from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.loops.batch_loop import BatchLoop
from psstrategy.worker.loops.batch_source import BatchSource, LeasedBatch
from psstrategy.worker.loops.data_loader import READ_AHEAD_ADVICE, find_loader_call

EMPTY_LOOP_NOTE = (
    "This worker's last loop yielded no batches. That happens in a resumed script, a replacement "
    "worker or an added worker, if the job has trained them already. Loop over job.iter_epochs, "
    "which skips finished epochs, and let the code after a loop handle zero batches."
)

_READ_AHEAD_MESSAGE = (
    "job.batches is being read ahead of the pushes, as by list(), a thread or a buffer, so it is "
    f"unknown which samples a push has trained: {READ_AHEAD_ADVICE}; or {ALLOW_REPEATS_ADVICE}"
)


class LoopRunner:
    """Runs each step of a `BatchLoop` as one call of the job. A new loop ends the running one."""

    def __init__(self, guard: CallGuard, loop: BatchLoop, state: WorkerState) -> None:
        self.current_batch: Any | None = None
        self.progress = 0.0
        self.was_last_loop_empty = False
        self._guard, self._loop, self._state = guard, loop, state
        self._source: BatchSource | None = None
        self._thread_id = 0
        """The thread that took the latest batch."""
        self._collected_loop_id: LoopId | None = None
        self._ended_before_id: LoopId | None = None
        """The next loop id when the latest loop ran out of batches."""

    def peek_next_batch(self) -> Any | None:
        return self._source.peek_data() if self._source else None

    def request_stop(self, reason: BaseException) -> bool:
        return self._source is not None and self._loop.request_stop(reason)

    def record_collection(self) -> None:
        """The script is about to take all batches of its next loop at once."""
        barrier_count, loop_index = self._state.next_loop_id
        self._collected_loop_id = barrier_count, loop_index + 1

    def check_read_ahead(self) -> None:
        """Before a push. Raises if its gradient is probably not of the batches that it covers."""
        state = self._state
        pattern, loop_id = state.push_pattern, state.next_loop_id
        is_other_thread = pattern.held_batch_count > 1 and get_ident() != self._thread_id
        if state.loop:
            is_read_ahead = is_other_thread
        else:
            is_collected = loop_id == self._collected_loop_id and pattern.held_batch_count > 0
            is_read_ahead = loop_id == self._ended_before_id and (
                is_other_thread or is_collected or pattern.resembles_read_ahead
            )
        if is_read_ahead:
            raise ValueError(_READ_AHEAD_MESSAGE)

    def iter_batches(self, source: BatchSource) -> Iterator[Any]:
        self._guard.check_usable()
        if (call := find_loader_call()) and call.reads_ahead:
            raise ValueError(f"the DataLoader's sampler wraps job.batches: {READ_AHEAD_ADVICE}")
        self.end_running_loop()
        self._source, batches = source, self._loop.iter_batches(source)
        self.was_last_loop_empty, is_empty = False, True
        try:
            while batch := self._guard.run_call(self._advance_loop, source, batches):
                is_empty = False
                yield batch.data
            self.was_last_loop_empty, self._ended_before_id = is_empty, self._state.next_loop_id
        finally:
            if self._source is source:
                self.end_running_loop()

    def end_running_loop(self) -> None:
        if self._source:
            self._loop.end_loop(self._source)
        self._source = self.current_batch = None

    def _advance_loop(
        self, source: BatchSource, batches: Iterator[LeasedBatch]
    ) -> LeasedBatch | None:
        if self._source is not source:
            raise ValueError(
                "this job.batches loop was ended by a later one: loops cannot be nested"
            )
        self.current_batch, self._thread_id = None, get_ident()
        if batch := next(batches, None):
            self.current_batch, self.progress = batch.data, batch.progress
            if epoch := self._state.running_epoch:
                self.progress = epoch.scale_progress(batch.progress)
        return batch
