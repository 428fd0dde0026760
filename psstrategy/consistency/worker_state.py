"""A worker's recovery rules: whether a push is sent, and what a rejoin changes.

Rules:

1. A worker numbers its pushes, and the coordinator counts those that were applied. A join replaces
   the worker's count with the coordinator's, which resolves a push that a fault interrupted.
2. Inside a loop, a push is never resent. After a rejoin the worker's batches are stale, because the
   coordinator has reclaimed every sample range that no applied push completed. Pushes are dropped
   until the worker has restarted the loop and loaded the job's tracked state.
3. Outside a loop, nobody can reassign a push. An interrupted push is resent unless it was applied,
   and a rejoin requires the job to have every earlier push.
4. So a worker that leaves a loop between a rollback and the restart loses pushes permanently.
5. A new process runs its script from the top. Until it reaches the job's position, its tracked
   state is not reported, and its pushes outside loops are skipped if the job has applied them.

Theory of operation:

`WorkerState` combines two state machines. `LoopState` implements rules 2 to 4 and `CatchUpState`
implements rule 5; their transitions are the two tables below. Neither does any I/O. The caller
asks `decide_push` what to do, does it, and reports each outcome with a `record_*` method:

    decide_push -> SEND -> build_push_metadata -> (send) -> record_push
                                                    | fault
                              get_required_push_count -> (join) -> record_rejoin -> is_applied

    begin_loop -> (wait at LOOP_START) -> record_release -> begin_batch -> (push) -> end_batch
                        ^------------- record_rejoin <------------------------|      end_loop
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from psstrategy.consistency.collectives.call import CollectiveResult
from psstrategy.consistency.data_positions import DataPosition
from psstrategy.consistency.epochs import EpochPosition
from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.push_metadata import PushMetadata, TrackedSnapshot
from psstrategy.consistency.push_pattern import PushPattern
from psstrategy.consistency.range_set import SampleRange
from psstrategy.consistency.sync_point import SyncPoint
from psstrategy.errors import ServerLostError


class LoopState(Enum):
    OUTSIDE = auto()
    TRAINING = auto()
    STALE = auto()
    """The worker has rejoined inside a loop, and has yet to restart it."""
    ROLLED_BACK = auto()
    """As `STALE`, and the job has lost some of the worker's pushes."""
    PUSHES_LOST = auto()
    """Final: the lost pushes cannot be repeated."""


class CatchUpState(Enum):
    CATCHING_UP = auto()
    """The worker is to load the job's tracked state when it reaches the job's position."""
    REPLAYING = auto()
    """As `CATCHING_UP`, and the script is running code that the job has completed."""
    CURRENT = auto()
    SKIPPING = auto()
    """The worker was current, but the job completed the worker's latest loop without it."""


class PushAction(Enum):
    SEND = auto()
    DROP = auto()
    """The batch is stale, and its samples are reassigned."""
    SKIP = auto()
    """The job has applied this push from an earlier process."""
    ENTER = auto()
    """Wait at `SyncPoint.ENTER`, and then decide again."""
    REJOIN = auto()
    """The gradient includes batches from before a restart. Rejoin, which drops the push."""


class _Event(Enum):
    BEGIN_LOOP = auto()
    START_LOOP = auto()
    END_LOOP = auto()
    REJOIN = auto()
    ROLLBACK = auto()
    JOB_IS_AHEAD = auto()
    REACH_JOB_INACTIVE = auto()
    REACH_JOB_ACTIVE = auto()


# An event that a state does not list leaves it unchanged.
_LOOP_TRANSITIONS = {
    (LoopState.OUTSIDE, _Event.BEGIN_LOOP): LoopState.TRAINING,
    (LoopState.OUTSIDE, _Event.ROLLBACK): LoopState.PUSHES_LOST,
    (LoopState.TRAINING, _Event.REJOIN): LoopState.STALE,
    (LoopState.TRAINING, _Event.ROLLBACK): LoopState.ROLLED_BACK,
    (LoopState.TRAINING, _Event.END_LOOP): LoopState.OUTSIDE,
    (LoopState.STALE, _Event.ROLLBACK): LoopState.ROLLED_BACK,
    (LoopState.STALE, _Event.START_LOOP): LoopState.TRAINING,
    (LoopState.STALE, _Event.END_LOOP): LoopState.OUTSIDE,
    (LoopState.ROLLED_BACK, _Event.START_LOOP): LoopState.TRAINING,
    (LoopState.ROLLED_BACK, _Event.END_LOOP): LoopState.PUSHES_LOST,
}
_CATCH_UP_TRANSITIONS = {
    (CatchUpState.CATCHING_UP, _Event.JOB_IS_AHEAD): CatchUpState.REPLAYING,
    (CatchUpState.CATCHING_UP, _Event.REACH_JOB_ACTIVE): CatchUpState.CURRENT,
    (CatchUpState.REPLAYING, _Event.REACH_JOB_INACTIVE): CatchUpState.CATCHING_UP,
    (CatchUpState.REPLAYING, _Event.REACH_JOB_ACTIVE): CatchUpState.CURRENT,
    (CatchUpState.CURRENT, _Event.JOB_IS_AHEAD): CatchUpState.SKIPPING,
    (CatchUpState.CURRENT, _Event.REJOIN): CatchUpState.CATCHING_UP,
    (CatchUpState.SKIPPING, _Event.REACH_JOB_INACTIVE): CatchUpState.CURRENT,
    (CatchUpState.SKIPPING, _Event.REACH_JOB_ACTIVE): CatchUpState.CURRENT,
    (CatchUpState.SKIPPING, _Event.REJOIN): CatchUpState.REPLAYING,
}
_STALE_STATES = (LoopState.STALE, LoopState.ROLLED_BACK)
_STATES_THAT_NEED_JOB_STATE = (CatchUpState.CATCHING_UP, CatchUpState.REPLAYING)
_STATES_BEHIND_JOB = (CatchUpState.REPLAYING, CatchUpState.SKIPPING)


class LoopRestartPoint(NamedTuple):
    """A worker's state at the start of a loop, since the job's checkpoint may be older."""

    tracked_state: str
    worker_step: int


class JoinResult(NamedTuple):
    push_count: int
    worker_step: int
    is_active: bool
    next_loop_id: LoopId
    may_repeat_pushes: bool


class SyncPointResult(NamedTuple):
    """The fields are those of the .proto's `WaitAtSyncPointResponse`."""

    has_batches: bool
    has_caught_up: bool
    is_active: bool
    global_step: int
    worker_step: int
    tracked_state: str
    restart_point: LoopRestartPoint | None
    collective_result: CollectiveResult | None = None
    is_behind_job: bool = False
    epoch: EpochPosition | None = None
    must_complete_batches: bool = False


@dataclass(slots=True)
class ActiveLoop:
    loop_id: LoopId
    start_push_count: int
    restart_point: LoopRestartPoint


class WorkerState:
    """Only its methods change its attributes. With `uses_rounds`, the servers count the steps."""

    def __init__(self, uses_rounds: bool) -> None:
        self.loop_state, self.catch_up_state = LoopState.OUTSIDE, CatchUpState.CATCHING_UP
        self.push_count = self.worker_step = 0
        self.next_loop_id: LoopId = (0, 0)
        self.has_pushed_outside_loop = False
        self.loop: ActiveLoop | None = None
        self.unpushed_ranges: list[SampleRange] = []
        """The batches that were begun since the last push, which the next push completes."""
        self.batch_size = 0
        """Of the current batch, or 0 between batches."""
        self.push_pattern = PushPattern()
        """Of the latest loop."""
        self.epoch: EpochPosition | None = None
        """In the latest call of `job.iter_epochs`."""
        self._unpushed_sample_count = 0
        self._uses_rounds = uses_rounds
        self._is_active = self._may_repeat_pushes = False
        self._entered_loop_id: LoopId | None = None

    @property
    def is_stale(self) -> bool:
        return self.loop_state in _STALE_STATES

    @property
    def running_epoch(self) -> EpochPosition | None:
        return self.epoch if self.epoch and self.epoch.is_running else None

    @property
    def needs_job_state(self) -> bool:
        return self.catch_up_state in _STATES_THAT_NEED_JOB_STATE

    @property
    def is_replaying(self) -> bool:
        """Whether the script is in a dropped batch, or in code that the job has completed."""
        return self.is_stale or self.catch_up_state in _STATES_BEHIND_JOB

    @property
    def can_report_tracked_state(self) -> bool:
        """False if the tracked state may be ahead of the pushes, or behind the job."""
        is_behind = not self._is_active or self.catch_up_state in _STATES_BEHIND_JOB
        return not (self.is_stale or self.unpushed_ranges or is_behind)

    def record_join(self, result: JoinResult) -> None:
        """For the first join of a process."""
        self.push_count, self.worker_step, self._is_active = result[:3]
        self.next_loop_id, self._may_repeat_pushes = result[3:]

    def get_required_push_count(self) -> int:
        """The pushes that cannot be repeated, and that the job must have for a rejoin."""
        return self.loop.start_push_count if self.loop else self.push_count

    def record_rejoin(self, result: JoinResult) -> None:
        if self.loop:
            self._handle_event(_Event.REJOIN)
        if result.push_count < self.push_count:
            self._handle_event(_Event.ROLLBACK)
        self.push_count, self.worker_step, self._is_active = result[:3]

    def check_no_pushes_lost(self) -> None:
        if self.loop_state is LoopState.PUSHES_LOST:
            raise ServerLostError(
                "the job rolled back during the batch in which this worker left its loop, so the "
                "lost batches were not repeated: restart the job to resume"
            )

    def decide_push(self) -> PushAction:
        """Raises `ServerLostError` if earlier pushes are lost."""
        if self.loop:
            if self.loop_state is not LoopState.TRAINING:
                return PushAction.DROP
            return PushAction.REJOIN if self.push_pattern.holds_stale_gradient else PushAction.SEND
        self.check_no_pushes_lost()
        may_be_repeat = not self._is_active or (self._may_repeat_pushes and self.needs_job_state)
        is_behind = self.catch_up_state in _STATES_BEHIND_JOB
        if may_be_repeat and not (is_behind and self._entered_loop_id == self.next_loop_id):
            return PushAction.ENTER
        self.has_pushed_outside_loop = True
        return PushAction.SKIP if may_be_repeat else PushAction.SEND

    def compute_push_weight(self, weight: float | None) -> tuple[float, float]:
        """Return the next push's weight and sample count. A batch's samples are counted once."""
        sample_count = self._unpushed_sample_count
        weight = (sample_count or self.batch_size or 1.0) if weight is None else weight
        if not self.batch_size:
            return weight, weight
        return weight, sample_count

    def build_push_metadata(
        self,
        losses: tuple[float, ...],
        sample_counts: tuple[float, ...],
        snapshot: TrackedSnapshot | None,
        position: DataPosition | None = None,
    ) -> PushMetadata:
        """For the next push. An empty push has no losses or sample counts, and is not a step."""
        push_count, worker_step = self.push_count + 1, self.worker_step + len(losses)
        ranges = tuple(self.unpushed_ranges)
        counts = self.push_pattern.get_push_counts(not losses) if self.loop else None
        return PushMetadata(
            losses, sample_counts, ranges, push_count, worker_step, snapshot, position, counts
        )

    def record_push(self, metadata: PushMetadata, completes_step: bool, round_count: int) -> None:
        """The push was applied, queued or accumulated. `round_count` is the servers' latest."""
        self.push_count, self.unpushed_ranges = metadata.push_count, []
        self._unpushed_sample_count = 0
        if self._uses_rounds:
            self.worker_step = round_count
        elif completes_step:
            self.worker_step = metadata.worker_step

    def is_applied(self, metadata: PushMetadata) -> bool:
        """For a push that a fault interrupted, right after `record_rejoin`."""
        return self.push_count >= metadata.push_count

    def record_release(self, sync_point: SyncPoint, result: SyncPointResult) -> str:
        """Returns the tracked state that the worker is to load, or "" to keep its own."""
        needed_job_state, self._is_active = self.needs_job_state, result.is_active
        if result.epoch and result.has_caught_up:
            barrier_count, loop_index = self.next_loop_id
            needed_job_state |= result.epoch.loop_id > (barrier_count, loop_index + 1)
        if self._uses_rounds or (needed_job_state and result.has_caught_up):
            self.worker_step = result.worker_step
        if sync_point is SyncPoint.BARRIER:
            self.next_loop_id = (self.next_loop_id[0] + 1, 0)
        if result.epoch:
            self.epoch, self.next_loop_id = result.epoch, result.epoch.loop_id
            # It is still to load the job's state if it joins a loop that has begun.
            self._handle_event(_Event.REACH_JOB_INACTIVE)
            return result.tracked_state if needed_job_state else ""
        if sync_point is SyncPoint.ENTER:
            self._entered_loop_id = self.next_loop_id
        elif sync_point is SyncPoint.LOOP_START and self.loop:
            self.loop.restart_point = result.restart_point or self.loop.restart_point
            self._handle_event(_Event.START_LOOP)
        else:
            return ""
        if not (result.has_caught_up or result.has_batches):
            self._handle_event(_Event.JOB_IS_AHEAD)
        elif result.is_active:
            self._handle_event(_Event.REACH_JOB_ACTIVE)
        else:
            self._handle_event(_Event.REACH_JOB_INACTIVE)
        return result.tracked_state if needed_job_state else ""

    def begin_loop(self, tracked_state: str) -> LoopId:
        """All earlier pushes must be applied."""
        barrier_count, loop_index = loop_id = self.next_loop_id
        restart_point = LoopRestartPoint(tracked_state, self.worker_step)
        self.loop = ActiveLoop(loop_id, self.push_count, restart_point)
        self.next_loop_id, self.push_pattern = (barrier_count, loop_index + 1), PushPattern()
        self._handle_event(_Event.BEGIN_LOOP)
        return loop_id

    def rewind_loop(self) -> str:
        """Before a stale loop restarts. Returns the tracked state that the worker is to load."""
        assert self.loop is not None
        tracked_state, self.worker_step = self.loop.restart_point
        self.unpushed_ranges, self._unpushed_sample_count = [], 0
        self.push_pattern.record_restart()
        return tracked_state

    def begin_batch(self, sample_ranges: Sequence[SampleRange], batch_size: int) -> None:
        """When the script starts to train a batch, which may be long after it was leased."""
        self.batch_size, ranges = batch_size, self.unpushed_ranges
        self._unpushed_sample_count += batch_size
        self.push_pattern.begin_batch()
        for sample_range in sample_ranges:
            # Adjacent ranges are merged, or a loop without pushes would make the list grow.
            if ranges and ranges[-1][1] == sample_range[0]:
                ranges[-1] = (ranges[-1][0], sample_range[1])
            else:
                ranges.append(sample_range)

    def end_batch(self) -> None:
        self.batch_size = 0

    def end_loop(self) -> None:
        """Also after a `break`."""
        self.loop, self.unpushed_ranges, self.batch_size = None, [], 0
        self._unpushed_sample_count = 0
        self._handle_event(_Event.END_LOOP)

    def exit_epoch(self) -> None:
        """For a `break`. The coordinator learns of it from the worker's next wait."""
        if epoch := self.running_epoch:
            self.epoch = epoch._replace(loop_id=self.next_loop_id, has_exited=True)

    def _handle_event(self, event: _Event) -> None:
        self.loop_state = _LOOP_TRANSITIONS.get((self.loop_state, event), self.loop_state)
        self.catch_up_state = _CATCH_UP_TRANSITIONS.get(
            (self.catch_up_state, event), self.catch_up_state
        )
