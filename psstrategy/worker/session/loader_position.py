"""The position of the script's own data loader, which travels with each push outside a loop.

A new process loads its rank's last applied position when its script reaches the same segment. If
that cannot give each sample once, it raises, unless the script allows repeats.
"""

import json
import zlib
from typing import NamedTuple

from psstrategy.consistency.data_positions import ALLOW_REPEATS_ADVICE, DataPosition
from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.partial_batches import BatchPushCounts
from psstrategy.errors import JobError
from psstrategy.worker.tracked_state import StateTracker

_LOOP_ADVICE = f"take batches from job.batches or job.read_batches, or {ALLOW_REPEATS_ADVICE}"


class _LoaderProgress(NamedTuple):
    """Within one segment. A batch is a run of pushes with the same `states`."""

    states: str = ""
    push_counts: BatchPushCounts = BatchPushCounts()
    batch_count: int = 0
    first_checksum: int = 0
    has_restarted: bool = False
    """The loader has begun another pass, whose number is unknown."""
    is_resumed: bool = False
    has_ended_batch_by_fault: bool = False

    @classmethod
    def deserialize(cls, loader_state: str) -> "_LoaderProgress":
        header, _, states = loader_state.partition("\n")
        push_counts, *fields = json.loads(header)
        return cls(states, BatchPushCounts(*push_counts), *fields)

    def serialize(self) -> str:
        """Checkpoints store the fields in this order."""
        return f"{json.dumps(self[1:])}\n{self.states}" if self.states else ""


class LoaderPosition:
    """`saved` and `unfinished` are the positions in the .proto's `JoinResponse`."""

    def __init__(
        self,
        tracker: StateTracker,
        saved: DataPosition | None,
        unfinished: DataPosition | None,
        worker_count: int,
    ) -> None:
        self.allows_repeats = False
        self._tracker, self._saved, self._unfinished = tracker, saved, unfinished
        self._worker_count = worker_count
        self._loop_id: LoopId | None = None
        """The segment of the latest push, to which the next attributes refer."""
        self._progress = self._next_progress = _LoaderProgress()
        self._push_count = self._repeated_push_count = 0
        self._max_batch_count: int | None = None
        self._reached_loop_id: LoopId = (0, 0)
        self._is_lost = self._is_batch_interrupted = False
        if saved and saved.loader_state:
            tracker.detach_positions()

    def restore_position(self, loop_id: LoopId) -> None:
        """Call at the start, and whenever the script may have reached the segment `loop_id`."""
        self._reached_loop_id = loop_id
        if (saved := self._saved) is None or loop_id < saved.loop_id:
            return
        self._saved, self._is_lost = None, bool(saved.worker_count and not saved.loader_state)
        if not saved.loader_state:
            return
        progress = _LoaderProgress.deserialize(saved.loader_state)
        self._tracker.load_positions(progress.states)
        if progress.batch_count and loop_id == saved.loop_id:
            self._loop_id, self._progress = loop_id, progress._replace(is_resumed=True)
            self._repeated_push_count = progress.push_counts.current_count
            self._is_batch_interrupted = True
            # An object that has never changed may have nothing to do with the loader.
            self._is_lost = progress.batch_count == 1 and self._repeated_push_count > 1

    def skips_push(self) -> bool:
        """Whether the job has applied the next push from an earlier process of this rank."""
        if self._saved:
            return True
        self._check_position_is_known()
        if not self._repeated_push_count:
            return False
        # A loader that advances after a batch has yielded the last one again.
        return self._tracker.serialize_positions() == self._progress.states

    def record_skipped_push(self) -> None:
        if self._repeated_push_count:
            self._repeated_push_count -= 1
            self._is_batch_interrupted = False

    def prepare_push(self, loop_id: LoopId, worker_count: int) -> DataPosition | None:
        """Return the position after the next push, unless it is unchanged."""
        if loop_id != self._loop_id:
            self._loop_id, self._progress, self._push_count = loop_id, _LoaderProgress(), 0
        if not self._push_count:
            self._max_batch_count = self._tracker.get_position_length()
            if self._unfinished and self._unfinished.loop_id == loop_id:
                self._check_worker_count(self._unfinished.worker_count, worker_count)
        elif worker_count != self._worker_count:
            self._check_worker_count(self._worker_count, worker_count)
        if states := self._tracker.serialize_positions():
            self._next_progress = self._advance_progress(states)
            self._check_progress(self._next_progress)
        elif self._push_count:
            return None
        else:
            self._next_progress = self._progress
        reported_count = 0 if self.allows_repeats else worker_count
        return DataPosition(loop_id, reported_count, self._next_progress.serialize())

    def record_push(self) -> None:
        """The push of the last `prepare_push` was applied, queued or accumulated."""
        self._progress, self._is_batch_interrupted = self._next_progress, False
        self._push_count, self._repeated_push_count = self._push_count + 1, 0
        self._tracker.detach_positions()

    def end_segment(self, worker_count: int) -> str:
        """Before a sync point. Returns the `loader_state` at the start of the next segment."""
        self._check_position_is_known()
        if self._unfinished and self._unfinished.worker_count > worker_count:
            self._check_worker_count(self._unfinished.worker_count, worker_count)
        if self._is_batch_interrupted:
            self._check_progress(self._end_batch())
        self._repeated_push_count, self._is_batch_interrupted = 0, False
        tracker = self._tracker
        states = tracker.serialize_positions() if tracker.has_detached_positions else ""
        return _LoaderProgress(states).serialize()

    def end_script(self) -> None:
        """A script that has not reached a sync point or a push may only have read the model."""
        if self._reached_loop_id > (0, 0):
            self._check_position_is_known()
        if self._is_batch_interrupted and self._tracker.serialize_positions():
            self._check_progress(self._end_batch())

    def can_drain(self, loop_id: LoopId) -> bool:
        """Before a push. A single push between two loops is made first, since it has no loader."""
        if self._push_count and loop_id == self._loop_id:
            self._raise_unless_allowed(
                "a scale-down would drop the rest of this worker's own data loader: ", _LOOP_ADVICE
            )
        return self.allows_repeats

    def _end_batch(self) -> _LoaderProgress:
        progress = self._progress
        return progress._replace(
            push_counts=progress.push_counts.end_batch(),
            has_ended_batch_by_fault=progress.has_ended_batch_by_fault
            or self._is_batch_interrupted,
        )

    def _advance_progress(self, states: str) -> _LoaderProgress:
        progress = self._progress
        if states != progress.states:
            progress, checksum = self._end_batch(), zlib.crc32(states.encode())
            batch_count, max_count = progress.batch_count + 1, self._max_batch_count
            has_restarted = (batch_count > 1 and checksum == progress.first_checksum) or (
                max_count is not None and batch_count > max_count
            )
            progress = progress._replace(
                states=states,
                batch_count=batch_count,
                first_checksum=progress.first_checksum if batch_count > 1 else checksum,
                has_restarted=progress.has_restarted or has_restarted,
            )
        return progress._replace(push_counts=progress.push_counts.add_push())

    def _check_position_is_known(self) -> None:
        if self._is_lost:
            self._raise_unless_allowed(
                "this rank was interrupted while it pushed outside a job.batches loop, and the "
                "position of its data loader is unknown, so samples would be trained twice: pass a "
                "loader with state_dict, such as torchdata's StatefulDataLoader, to job.track (or "
                "another object with is_position=True), ",
                _LOOP_ADVICE,
            )

    def _check_progress(self, progress: _LoaderProgress) -> None:
        _, min_count, max_count = progress.push_counts
        if progress.is_resumed and progress.has_restarted:
            self._raise_unless_allowed(
                "this rank was interrupted, and its tracked loader has started again from its "
                "beginning, so samples would be trained twice: make each pass in one epoch of "
                "job.iter_epochs and do not reset the loader before it, or ",
                ALLOW_REPEATS_ADVICE,
            )
        if progress.has_ended_batch_by_fault and min_count != max_count:
            self._raise_unless_allowed(
                f"this rank was interrupted, and it makes {min_count} to {max_count} pushes for "
                "each position of its tracked loader, so some were lost: track a position that "
                "changes with every push, or ",
                ALLOW_REPEATS_ADVICE,
            )

    def _check_worker_count(self, previous_count: int, worker_count: int) -> None:
        if previous_count != worker_count:
            self._raise_unless_allowed(
                f"job.num_workers has changed from {previous_count} to {worker_count}, but the "
                "script's own data loader cannot be sharded again: keep the worker count, ",
                _LOOP_ADVICE,
            )

    def _raise_unless_allowed(self, problem: str, advice: str) -> None:
        if not self.allows_repeats:
            raise JobError(problem + advice)
