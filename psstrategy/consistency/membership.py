"""Which workers are in the job, and which wait for which.

`add_member`, `remove_member` and `record_wait` only record events. They take effect in
`release_waiters`, which runs inside a cut, when all shards have applied the same pushes. A waiting
worker is inactive, so it blocks no commit.

A replacement worker runs its script from the start. It is a late joiner until it reaches the job's
sync point: barriers and loops that the job has completed release it at once, and it stays inactive.
It skips finished epochs altogether.
"""

from dataclasses import dataclass
from typing import Any, Self

from psstrategy.consistency.batch_size import BatchSizeController
from psstrategy.consistency.collectives.matcher import CollectiveMatcher, MemberView
from psstrategy.consistency.commit_scheduler import MemberInfo
from psstrategy.consistency.data_positions import PositionLedger
from psstrategy.consistency.epochs import EpochLedger, EpochPosition
from psstrategy.consistency.leases import LoopId, LoopSpec, SampleLedger
from psstrategy.consistency.loop_history import NEW_JOB_ADVICE, LoopHistory, require_equal_specs
from psstrategy.consistency.mode_policy import ModePolicy
from psstrategy.consistency.splits.evaluation import EvaluationId, EvaluationPlanner
from psstrategy.consistency.splits.loops import NO_LOOP_ID, SourceLoop, SourceLoops
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait, WaitResult
from psstrategy.errors import MismatchError
from psstrategy.goodput.batch_choice import BatchSizeLimits


@dataclass(slots=True)
class MemberState:
    incarnation: int = 0
    """0 for a worker that is expected but has not joined."""
    join_order: int = 0
    is_late_joiner: bool = False
    wait: SyncPointWait | None = None
    is_rejoin: bool = False
    """Its process was in the job before, so it is not replaying the script."""

    @property
    def is_active(self) -> bool:
        return not (self.is_late_joiner or self.wait)


class Membership:
    def __init__(self, expected_ranks: list[int], policy: ModePolicy) -> None:
        self.member_per_rank = {rank: MemberState() for rank in expected_ranks}
        self.ledger: SampleLedger | None = None
        """Of the latest `job.batches` loop, until a later loop begins."""
        self.sources = SourceLoops(policy.uses_rounds)
        self.has_pushed_outside_loop = False
        """The script has pushed outside a loop, before a barrier or a loop."""
        self.collectives = CollectiveMatcher()
        self.evaluations = EvaluationPlanner()
        self.epochs, self.history = EpochLedger({}), LoopHistory({}, ())
        self.positions = PositionLedger({}, expected_ranks)
        self._policy = policy
        self._barrier_count = 0
        self._started_loop_id = NO_LOOP_ID
        """The latest loop that workers started in this generation."""
        self._previous_loop_id = NO_LOOP_ID
        """Of the loop before the latest, if this generation has ended it."""
        self._batch_size_controller: BatchSizeController | None = None
        """Of the latest loop that had an adaptive batch size."""
        self._last_incarnation = 0
        self._is_finished_per_departed_rank: dict[int, bool] = {}

    @classmethod
    def from_record(
        cls, record: dict[str, Any], expected_ranks: list[int], policy: ModePolicy
    ) -> Self:
        """Restore the data position from a checkpoint's `job` record, which may be empty."""
        membership = cls(expected_ranks, policy)
        if loop_record := record.get("loop"):
            membership.ledger = SampleLedger.from_record(loop_record)
        membership.sources = SourceLoops.from_record(record, policy.uses_rounds)
        membership.epochs = EpochLedger(record)
        membership.history = LoopHistory(record, membership.epochs.list_call_ids())
        membership.positions = PositionLedger(record, expected_ranks)
        membership.has_pushed_outside_loop = record.get("pushes_freely", False)
        if controller_record := record.get("pacer"):
            membership._batch_size_controller = BatchSizeController.from_record(controller_record)
        return membership

    def to_record(self) -> dict[str, Any]:
        """Return the data position, as a checkpoint's `job` record stores it."""
        controller = self._batch_size_controller
        return {
            "loop": self.ledger.to_record() if self.ledger else None,
            **self.history.to_record(),
            "pushes_freely": self.has_pushed_outside_loop,
            "pacer": controller.to_record() if controller else None,
            **self.sources.to_record(),
            **self.epochs.to_record(self._get_latest_loop_id()),
            **self.positions.to_record(),
        }

    @property
    def position_change_count(self) -> int:
        """The changes of the data position that come with no push, and need a checkpoint."""
        return self.epochs.change_count + self.history.change_count + self.positions.change_count

    def get_fraction_done(self) -> float | None:
        """Return that of the latest loop or, inside `job.iter_epochs`, of all epochs."""
        ledger, epoch = self._get_running_loop(), self.epochs.get_latest_position()
        if epoch is None:
            return ledger.fraction_done if ledger else None
        if ledger is None or ledger.loop_id < epoch.loop_id:
            return epoch.scale_progress(0.0)
        fraction = ledger.fraction_done
        return epoch.scale_progress(fraction) if epoch.is_running else fraction

    def add_member(self, rank: int, barrier_count: int = 0) -> MemberState:
        """`barrier_count` is the number of barriers that the worker passed before a rollback."""
        previous_member = self.member_per_rank.get(rank)
        is_expected = previous_member is not None and not previous_member.incarnation
        if previous_member and not is_expected:
            self.remove_member(rank, is_finished=False)
        self._last_incarnation += 1
        self._barrier_count = max(self._barrier_count, barrier_count)
        join_order = 0 if is_expected else self._last_incarnation
        member = MemberState(self._last_incarnation, join_order, is_late_joiner=not is_expected)
        self.member_per_rank[rank] = member
        return member

    def remove_member(self, rank: int, is_finished: bool) -> None:
        """`is_finished` is false if the worker was lost or drained, or its script raised."""
        del self.member_per_rank[rank]
        self.evaluations.remove_member(rank, is_finished)
        self._is_finished_per_departed_rank.setdefault(rank, is_finished)

    def record_wait(self, rank: int, wait: SyncPointWait) -> None:
        """The worker's pushes must all be applied. Raises if its loop differs from the job's."""
        if wait.sync_point == SyncPoint.LOOP_START:
            self._validate_loop_kind(wait)
        if wait.is_source_loop:
            self.sources.check_declared(rank, wait.loop_id)
        elif wait.sync_point == SyncPoint.LOOP_START:
            self.history.visit_loop(wait.loop_id, "job.batches")
            self._reconcile_loop_spec(wait)
            self._validate_batch_size_limits(wait)
        if wait.epoch:
            self.epochs.restart_finished_call(wait.epoch)
            self._record_epoch(rank, wait.sync_point, wait.epoch)
            if wait.is_source_loop:
                self.epochs.record_source_loop(wait.epoch)
        call = wait.collective_call
        is_collective_outside_loop = call and call.collective_id.is_outside_loop
        is_evaluation_outside_loop = (
            wait.sync_point == SyncPoint.EVALUATION
            and self.evaluations.get_call(rank).evaluation_id.is_outside_loop
        )
        if wait.ends_segment or is_collective_outside_loop or is_evaluation_outside_loop:
            # It may have left the previous loop with `break`.
            self._is_finished_per_departed_rank.setdefault(rank, True)
        self.member_per_rank[rank].wait = wait

    def list_members(self) -> list[MemberInfo]:
        return [
            MemberInfo(rank, member.incarnation, member.is_active, member.join_order)
            for rank, member in self.member_per_rank.items()
        ]

    def list_awaited_ranks(self, rank: int) -> list[int]:
        """Return the ranks that `rank` waits for at its sync point."""
        wait = self.member_per_rank[rank].wait
        if wait is None:
            return []
        awaits_late_joiners = wait.sync_point == SyncPoint.BARRIER
        ranks = {
            other_rank
            for other_rank, member in self.member_per_rank.items()
            if member.is_active or (awaits_late_joiners and not member.wait)
        }
        return sorted(ranks.union(self._list_busy_loaders() if wait.ends_segment else ()))

    def release_waiters(self) -> dict[int, WaitResult]:
        """End every wait whose condition holds, and return the results by rank."""
        self._reclaim_batches()
        result_per_rank: dict[int, WaitResult] = {}
        for apply_rule in (
            self._release_lagging_workers,
            self._release_started_epochs,
            self._release_loop_end,
            self._release_evaluations,
            self._release_collectives,
            self._release_loop_barrier,
            self._release_loop_start,
            self._release_barrier,
            self._release_next_epoch,
        ):
            for rank, result in apply_rule().items():
                self.member_per_rank[rank].wait = None
                result_per_rank[rank] = result
        return result_per_rank

    def _get_waits(self, sync_point: SyncPoint) -> dict[int, SyncPointWait]:
        return {
            rank: member.wait
            for rank, member in self.member_per_rank.items()
            if member.wait and member.wait.sync_point == sync_point
        }

    def _list_loop_start_waits(self, loop_id: LoopId) -> list[SyncPointWait]:
        waits = self._get_waits(SyncPoint.LOOP_START).values()
        return [wait for wait in waits if wait.loop_id == loop_id]

    def _get_ledger(self, loop_id: LoopId) -> SampleLedger | None:
        return self.ledger if self.ledger and self.ledger.loop_id == loop_id else None

    def _get_running_loop(self) -> SampleLedger | SourceLoop | None:
        return self.sources.current or self.ledger

    def _list_busy_loaders(self) -> list[int]:
        """Return the ranks, lost ones included, that have samples of their own loader left."""
        members = self.member_per_rank
        lagging_ranks = self.positions.list_lagging_ranks()
        return [rank for rank in lagging_ranks if not (rank in members and members[rank].wait)]

    def _has_active_member(self) -> bool:
        return any(member.is_active for member in self.member_per_rank.values())

    def has_begun_loop(self, loop_id: LoopId) -> bool:
        """Whether the job is in that loop, or anywhere after it."""
        return loop_id <= self._get_latest_loop_id() or self._has_passed_barrier(loop_id)

    def _get_latest_loop_id(self) -> LoopId:
        """It is below the maximum while a launch repeats earlier loops for new files."""
        loop_id = self.sources.latest_loop_id
        return self._get_max_loop_id() if loop_id == NO_LOOP_ID else loop_id

    def _has_passed_barrier(self, loop_id: LoopId) -> bool:
        barrier_count, _ = loop_id
        return barrier_count < self._barrier_count

    def _has_passed_loop(self, loop_id: LoopId) -> bool:
        return (
            loop_id < self._get_max_loop_id()
            or self._has_passed_barrier(loop_id)
            or self.epochs.has_passed(loop_id)
        )

    def _get_max_loop_id(self) -> LoopId:
        return max(self.ledger.loop_id if self.ledger else NO_LOOP_ID, self.sources.max_loop_id)

    def _has_passed_source_loop(self, loop_id: LoopId) -> bool:
        """A checkpoint alone does not pass it, because its listing may have grown since."""
        is_earlier_loop = loop_id != self.sources.latest_loop_id and self._has_passed_loop(loop_id)
        return (
            loop_id < self._started_loop_id
            or self._has_passed_barrier(loop_id)
            or (self._is_any_member_beyond(loop_id) and is_earlier_loop)
        )

    def _is_any_member_beyond(self, loop_id: LoopId) -> bool:
        """A wait inside a loop also has the next loop's id, so it does not count."""
        waits = filter(None, (member.wait for member in self.member_per_rank.values()))
        return any(wait.ends_segment and wait.loop_id > loop_id for wait in waits)

    def _reclaim_batches(self) -> None:
        loop = self._get_running_loop()
        for rank, is_finished in self._is_finished_per_departed_rank.items():
            if loop and loop.has_worker(rank):
                loop.remove_worker(rank, is_finished)
        self._is_finished_per_departed_rank.clear()

    def _release_lagging_workers(self) -> dict[int, WaitResult]:
        """Release the workers at sync points that the job has already reached."""
        result_per_rank = {}
        for rank, wait in self._get_waits(SyncPoint.ENTER).items():
            repeats_pushes = self.has_pushed_outside_loop and self.has_begun_loop(wait.loop_id)
            self.member_per_rank[rank].is_late_joiner &= repeats_pushes
            result_per_rank[rank] = WaitResult(has_caught_up=not repeats_pushes)
        for rank, wait in self._get_waits(SyncPoint.BARRIER).items():
            if self._has_passed_barrier(wait.loop_id):
                result_per_rank[rank] = WaitResult()
        for rank, wait in self._get_waits(SyncPoint.LOOP_START).items():
            get_loop = self.sources.get_loop if wait.is_source_loop else self._get_ledger
            has_passed = (
                self._has_passed_source_loop if wait.is_source_loop else self._has_passed_loop
            )
            if ledger := get_loop(wait.loop_id):
                if ledger.worker_count:
                    self._add_to_loop(ledger, rank, wait.batch_size)
                    result_per_rank[rank] = WaitResult(has_batches=True, has_caught_up=True)
                elif ledger.has_ended or ledger.is_complete:
                    result_per_rank[rank] = WaitResult(has_caught_up=True, needs_checkpoint=True)
            elif has_passed(wait.loop_id):
                result_per_rank[rank] = WaitResult()
        return result_per_rank

    def _release_loop_end(self) -> dict[int, WaitResult]:
        waits = self._get_waits(SyncPoint.LOOP_END)
        idle_ranks, ledger = waits.keys(), self._get_running_loop()
        if not idle_ranks or ledger is None:
            return {}
        if continuing_ranks := [rank for rank in idle_ranks if ledger.has_batches(rank)]:
            return dict.fromkeys(continuing_ranks, WaitResult(has_batches=True))
        if len(idle_ranks) < ledger.worker_count or self.sources.is_following:
            return {}
        if holding_ranks := [rank for rank in idle_ranks if waits[rank].has_unpushed_batches]:
            result = WaitResult(has_batches=True, must_complete_batches=True)
            return dict.fromkeys(holding_ranks, result)
        ledger.end_loop()
        return dict.fromkeys(idle_ranks, WaitResult(needs_checkpoint=True))

    def _release_evaluations(self) -> dict[int, WaitResult]:
        members, planner = self.member_per_rank, self.evaluations
        waiting_ranks = list(self._get_waits(SyncPoint.EVALUATION))
        # These get no rows. A replacement is not a late joiner after a rollback.
        released_ranks = [
            rank
            for rank in waiting_ranks
            if not (call := planner.get_call(rank)).plan.rounds
            and self._is_replayed_evaluation(members[rank], call.evaluation_id)
        ]
        waiting_ranks = [rank for rank in waiting_ranks if rank not in released_ranks]
        if waiting_ranks and all(
            rank not in released_ranks and member.wait
            for rank, member in members.items()
            if member.is_rejoin or not member.is_late_joiner
        ):
            for rank in planner.resolve_calls(waiting_ranks):
                released_ranks.append(rank)
                is_outside_loop = planner.get_call(rank).evaluation_id.is_outside_loop
                if is_outside_loop and planner.is_participant(rank):
                    members[rank].is_late_joiner = False
        return dict.fromkeys(released_ranks, WaitResult())

    def _is_replayed_evaluation(self, member: MemberState, evaluation_id: EvaluationId) -> bool:
        if not evaluation_id.is_outside_loop:  # A late joiner was fenced, so its batch is stale.
            return member.is_late_joiner
        is_behind = member.is_late_joiner or self._is_any_member_beyond(evaluation_id.loop_id)
        return is_behind and self.has_begun_loop(evaluation_id.loop_id)

    def _release_collectives(self) -> dict[int, WaitResult]:
        if not (wait_per_rank := self._get_waits(SyncPoint.COLLECTIVE)):
            return {}
        members = self.member_per_rank
        current_ranks = {rank for rank, member in members.items() if not member.is_late_joiner}
        view = MemberView(
            {rank: call for rank, wait in wait_per_rank.items() if (call := wait.collective_call)},
            current_ranks,
            {rank for rank, wait in wait_per_rank.items() if self.has_begun_loop(wait.loop_id)},
            current_ranks | {rank for rank, member in members.items() if member.is_rejoin},
            {rank for rank, member in members.items() if member.wait},
            is_loop_running=bool((loop := self._get_running_loop()) and loop.worker_count),
        )
        result_per_rank = self.collectives.resolve_calls(view)
        for rank, result in result_per_rank.items():
            members[rank].is_late_joiner &= not view.has_reached_job(rank, result)
        return {
            rank: WaitResult(collective_result=result) for rank, result in result_per_rank.items()
        }

    def _release_loop_barrier(self) -> dict[int, WaitResult]:
        if self._has_active_member():
            return {}
        return dict.fromkeys(self._get_waits(SyncPoint.LOOP_BARRIER), WaitResult())

    def _release_loop_start(self) -> dict[int, WaitResult]:
        wait_per_rank = self._get_waits(SyncPoint.LOOP_START)
        if not wait_per_rank or self._has_active_member() or self._list_busy_loaders():
            return {}
        first_wait = min(wait_per_rank.values(), key=lambda wait: wait.loop_id)
        ranks = [rank for rank, wait in wait_per_rank.items() if wait.loop_id == first_wait.loop_id]
        if first_wait.is_source_loop:
            return dict.fromkeys(ranks, self._start_source_loop(first_wait.loop_id, ranks))
        self.sources.record_other_loop()
        self._started_loop_id = first_wait.loop_id
        resumed_ledger = self._get_ledger(first_wait.loop_id)
        ledger = resumed_ledger or self._begin_loop(first_wait.loop_id, first_wait.loop_spec)
        ledger.batch_size_controller = self._select_controller(first_wait.batch_size_limits)
        for rank in ranks:
            self._add_to_loop(ledger, rank, wait_per_rank[rank].batch_size)
        # One batch each, or else the fastest worker could lease all of a short loop.
        ledger.assign_batches(sorted(ranks), 1, pads_rounds=self._policy.uses_rounds)
        is_resumed = resumed_ledger is not None
        result = WaitResult(True, has_caught_up=is_resumed, needs_checkpoint=not is_resumed)
        return dict.fromkeys(ranks, result)

    def _start_source_loop(self, loop_id: LoopId, ranks: list[int]) -> WaitResult:
        sources, has_passed = self.sources, self._has_passed_loop(loop_id)
        is_first_loop = self._started_loop_id == NO_LOOP_ID
        is_resumed = loop_id == sources.latest_loop_id or (is_first_loop and has_passed)
        if (loop := sources.get_loop(loop_id)) is None:
            sources.abandon_loop()
            loop = sources.create_loop(loop_id, ranks)
            if has_passed and loop.ledger.is_complete:
                return WaitResult()
            if self.ledger and self.ledger.loop_id <= loop_id:
                self._finish_ledger()
            sources.begin_loop(loop)
            self._previous_loop_id = self._started_loop_id
        self._started_loop_id = loop_id
        if is_resumed and loop.is_complete:
            return WaitResult(has_caught_up=True, needs_checkpoint=True)
        for rank in ranks:
            self._add_to_loop(loop, rank, batch_size=0)
        return WaitResult(True, has_caught_up=is_resumed, needs_checkpoint=not is_resumed)

    def _release_barrier(self) -> dict[int, WaitResult]:
        wait_per_rank = self._get_waits(SyncPoint.BARRIER)
        members = self.member_per_rank
        # These join the job at its next epoch.
        held_ranks = [
            rank for rank in self._get_waits(SyncPoint.EPOCH_START) if members[rank].is_late_joiner
        ]
        has_all_members = len(wait_per_rank) + len(held_ranks) == len(members)
        if not (wait_per_rank and has_all_members) or self._list_busy_loaders():
            return {}
        self._barrier_count = max(wait.loop_id[0] for wait in wait_per_rank.values()) + 1
        for rank in wait_per_rank:
            members[rank].is_late_joiner = False
        return dict.fromkeys(wait_per_rank, WaitResult())

    def _record_epoch(self, rank: int, sync_point: SyncPoint, epoch: EpochPosition) -> None:
        if sync_point == SyncPoint.EPOCH_START and not epoch.has_exited:
            self.history.visit_loop(epoch.call_id, "job.iter_epochs")
            self.epochs.reconcile_count(epoch, self._get_max_loop_id())
        elif epoch.has_exited or not self.member_per_rank[rank].is_late_joiner:
            self.epochs.record_position(epoch)  # A rollback may have removed it.

    def _list_epoch_requests(self) -> list[tuple[int, EpochPosition]]:
        waits = self._get_waits(SyncPoint.EPOCH_START)
        return [(rank, wait.epoch) for rank, wait in waits.items() if wait.epoch]

    def _release_started_epochs(self) -> dict[int, WaitResult]:
        """Release the workers that request an epoch that the job has started or finished."""
        result_per_rank = {}
        for rank, requested in self._list_epoch_requests():
            if requested.has_exited:  # The wait only reports that.
                result_per_rank[rank] = WaitResult(epoch=requested)
            elif (epoch := self.epochs.find_position(requested)) and self._can_join(rank, epoch):
                self.history.skip_loops(epoch.loop_id)
                self._barrier_count = max(self._barrier_count, epoch.loop_id[0])
                result_per_rank[rank] = WaitResult(has_caught_up=True, epoch=epoch)
        return result_per_rank

    def _can_join(self, rank: int, epoch: EpochPosition) -> bool:
        """False if the worker would replay a loop of `epoch`, and other workers can finish it."""
        members = self.member_per_rank
        if not (members[rank].is_late_joiner and epoch.is_running):
            return True
        if all(member.is_late_joiner for member in members.values()):
            return True
        if rank in self.positions.list_lagging_ranks():
            return True
        if (loop := self._get_running_loop()) is None or loop.loop_id < epoch.loop_id:
            return True
        is_first_loop = self._previous_loop_id < epoch.loop_id
        return is_first_loop and not loop.has_ended and loop.has_unassigned_samples

    def _release_next_epoch(self) -> dict[int, WaitResult]:
        requests, members = self._list_epoch_requests(), self.member_per_rank
        new_epochs = [epoch for _, epoch in requests if not self.epochs.find_position(epoch)]
        if not new_epochs or self._has_active_member() or self._list_busy_loaders():
            return {}
        first = min(new_epochs)
        epoch = max(epoch for epoch in new_epochs if epoch[:2] == first[:2])
        self.epochs.record_position(epoch)
        has_donor = not all(member.is_late_joiner for member in members.values())
        result_per_rank = {}
        for rank, requested in requests:
            if requested.call_id == epoch.call_id and requested.epoch <= epoch.epoch:
                has_caught_up = has_donor and members[rank].is_late_joiner
                members[rank].is_late_joiner = False
                result_per_rank[rank] = WaitResult(
                    has_caught_up=has_caught_up, needs_checkpoint=True, epoch=epoch
                )
        return result_per_rank

    def _begin_loop(self, loop_id: LoopId, spec: LoopSpec) -> SampleLedger:
        self._finish_ledger()
        self.ledger = SampleLedger(loop_id, spec)
        return self.ledger

    def _finish_ledger(self) -> None:
        if self.ledger:
            self.history.record_finished_loop(self.ledger.loop_id, self.ledger.spec)
            self._previous_loop_id = self.ledger.loop_id
        self.ledger = None

    def _select_controller(self, limits: BatchSizeLimits | None) -> BatchSizeController | None:
        if limits is None or not self._policy.measures_gradient_noise:
            return None
        if self._batch_size_controller is None or self._batch_size_controller.limits != limits:
            self._batch_size_controller = BatchSizeController(limits)
        return self._batch_size_controller

    def _add_to_loop(self, ledger: SampleLedger | SourceLoop, rank: int, batch_size: int) -> None:
        ledger.add_worker(rank, batch_size)
        self.member_per_rank[rank].is_late_joiner = False

    def _validate_loop_kind(self, wait: SyncPointWait) -> None:
        kinds = {other.is_source_loop for other in self._list_loop_start_waits(wait.loop_id)}
        if wait.loop_id == self._started_loop_id:
            kinds.add(self.sources.current is not None)
        if kinds - {wait.is_source_loop}:
            raise MismatchError("one worker calls job.batches where another calls job.read_batches")

    def _validate_batch_size_limits(self, wait: SyncPointWait) -> None:
        other_waits = self._list_loop_start_waits(wait.loop_id)
        other_limits = [other_wait.batch_size_limits for other_wait in other_waits]
        if (ledger := self._get_ledger(wait.loop_id)) and ledger.worker_count:
            controller = ledger.batch_size_controller
            other_limits.append(controller.limits if controller else None)
        if any(limits != wait.batch_size_limits for limits in other_limits):
            raise MismatchError(
                "job.batches: with max_batch_size, all workers need the same batch_size, "
                "max_batch_size and max_atomic_batch_size"
            )

    def _reconcile_loop_spec(self, wait: SyncPointWait) -> None:
        """Accept a new epoch count for a resumed loop, and raise for any other difference."""
        spec, other_waits = wait.loop_spec, self._list_loop_start_waits(wait.loop_id)
        if ledger := self._get_ledger(wait.loop_id):
            if other_waits or ledger.worker_count or ledger.has_ended:
                require_equal_specs(spec, ledger.spec, "another worker")
                return
            require_equal_specs(
                spec._replace(epochs=ledger.spec.epochs),
                ledger.spec,
                f"the checkpoint; {NEW_JOB_ADVICE}",
            )
            self.ledger = SampleLedger(ledger.loop_id, spec, ledger.completed_ranges)
        elif finished_spec := self.history.get_finished_spec(wait.loop_id):
            require_equal_specs(
                spec,
                finished_spec,
                f"the job's finished loop; {NEW_JOB_ADVICE}",
            )
        elif other_waits:
            require_equal_specs(spec, other_waits[0].loop_spec, "another worker")
