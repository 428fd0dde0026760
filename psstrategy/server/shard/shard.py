"""One shard in one generation: stages, commits and applies pushes, and serves pulls."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping

import numpy as np

from psstrategy.consistency.commit_scheduler import CommitScheduler, MemberInfo
from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.errors import JobTimeoutError
from psstrategy.server.ranks import format_awaited_ranks
from psstrategy.server.shard.delay_compensation import DelayCompensator
from psstrategy.server.shard.memory_budget import RowMemoryBudget
from psstrategy.server.shard.noise_sampler import GradientNoiseSampler
from psstrategy.server.shard.progress_reporter import ProgressReporter
from psstrategy.server.shard.round_reducer import RoundReducer
from psstrategy.server.shard.row_writes import RowWriteStage
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.server.shard.table_store import TableStore
from psstrategy.server.shard.updater import TableUpdater
from psstrategy.strategy import Settings
from psstrategy.transport.errors import SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb


class Shard:
    """Not thread-safe. With `step_counters`, it also reports the job's progress."""

    def __init__(
        self,
        generation: int,
        settings: Settings,
        store: TableStore,
        step_counters: pb.StepCounters | None,
    ) -> None:
        policy = get_mode_policy(settings.mode)
        self.generation, self.store = generation, store
        self.rpc_timeout_seconds = settings.rpc_timeout_seconds
        self.noise_sampler = GradientNoiseSampler()
        self.memory_budget = RowMemoryBudget(store, settings.server_memory_limit_bytes)
        self.row_write_stage = RowWriteStage(store, self.memory_budget)
        self.has_row_replicas = policy.pushes_deltas
        self.progress_reporter = (
            None if step_counters is None else ProgressReporter(step_counters, policy.uses_rounds)
        )
        self.busy_seconds = 0.0
        self.received_bytes = self.sent_bytes = 0
        self._scheduler = CommitScheduler[StagedPush](policy.uses_rounds, settings.max_staleness)
        self.reducer = RoundReducer(self._scheduler, store)
        self.training_incarnations: set[int] = set()
        compensates_delay = settings.enable_dc_asgd and policy.applies_stale_gradients
        self._delay_compensator = DelayCompensator(store) if compensates_delay else None
        self._updater = TableUpdater(store, policy, self.noise_sampler, self._delay_compensator)
        self._commit_waiters: set[asyncio.Future[None]] = set()
        self._is_closed = False
        self._last_activity_time = time.perf_counter()

    def close(self) -> None:
        """Fail the waiting commits, and free the tables and the staged pushes."""
        self._is_closed = True
        self._scheduler.resume([])
        self.reducer.withdraw_fenced_contributions(set())
        self.row_write_stage.retain_workers(())
        self.store.close()
        if self._delay_compensator:
            self._delay_compensator.clear()
        self._wake_commit_waiters()

    def record_idle_time(self, idle_seconds: float) -> None:
        """No worker has made progress for that long, as far as the coordinator knows."""
        self._last_activity_time = time.perf_counter() - idle_seconds

    def require_open(self) -> None:
        if self._is_closed:
            raise SupersededError("the job has rolled back")

    def get_member(self, rank: int, incarnation: int) -> MemberInfo:
        """Raises `FencedError` unless the incarnation is a member."""
        self.require_open()
        return self._scheduler.get_member(rank, incarnation)

    def stage_push(self, sequence_number: int, push: StagedPush) -> str:
        """Return the reason if the push is rejected, or else an empty string."""
        rank, incarnation = push.member.rank, push.member.incarnation
        if self._scheduler.is_duplicate(rank, incarnation, sequence_number):
            return ""
        if push.gradient.sparse:
            self.flush_row_updates()
            other_reserved_bytes = (
                self.count_reserved_push_bytes(rank) + self.row_write_stage.reserved_bytes
            )
            if rejection_reason := self.memory_budget.reserve_rows(push, other_reserved_bytes):
                return rejection_reason
        self._scheduler.stage_push(rank, incarnation, sequence_number, push)
        if self.progress_reporter:
            self.progress_reporter.record_staged_push(push)
        return ""

    def count_reserved_push_bytes(self, excluded_rank: int | None = None) -> int:
        return sum(
            push.reserved_bytes
            for rank, push in self._scheduler.get_staged_pushes().items()
            if rank != excluded_rank
        )

    def commit_push(
        self,
        member: MemberInfo,
        sequence_number: int,
        pulled_table_ids: tuple[int, ...],
        dense_output: np.ndarray | None,
    ) -> StagedPush | None:
        """Commit a push and apply what is ready. Returns None if it was applied earlier.

        The update may write the new values of `pulled_table_ids` to `dense_output`.
        """
        push = self._scheduler.commit_push(member.rank, member.incarnation, sequence_number)
        if push:
            is_same_tables = push.gradient.dense_table_ids == pulled_table_ids
            push.dense_output = dense_output if is_same_tables else None
            self._apply_groups(self._scheduler.pop_ready_groups())
            self.reducer.complete_if_ready()
        return push

    async def wait_for_commit(self, member: MemberInfo, sequence_number: int) -> float:
        """Wait until the worker may continue after a commit. Returns the seconds waited."""
        rank, incarnation, scheduler = member.rank, member.incarnation, self._scheduler
        if scheduler.is_commit_complete(rank, incarnation, sequence_number):
            return 0.0
        start_time = time.perf_counter()
        while not scheduler.is_commit_complete(rank, incarnation, sequence_number):
            if (remaining_seconds := self._get_remaining_seconds(start_time)) <= 0:
                raise self._make_timeout_error(rank, scheduler.list_awaited_ranks(rank))
            # A shared future would be cancelled by the first waiter that times out.
            self._commit_waiters.add(waiter := asyncio.get_running_loop().create_future())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(remaining_seconds):
                    await waiter
            self.require_open()
        return time.perf_counter() - start_time

    async def wait_for_reduction(
        self, member: MemberInfo, result: "asyncio.Future[pb.ReductionResult]"
    ) -> float:
        """Wait for the result of `reducer.add_contribution`. Returns the seconds waited."""
        if result.done():
            return 0.0
        start_time = time.perf_counter()
        try:
            while not result.done() and (seconds := self._get_remaining_seconds(start_time)) > 0:
                await asyncio.wait([result], timeout=seconds)
        finally:
            has_timed_out = result.cancel()
        if has_timed_out:
            awaited_ranks = [
                rank for rank in self.reducer.list_awaited_ranks() if rank != member.rank
            ]
            raise self._make_timeout_error(member.rank, awaited_ranks)
        self.get_member(member.rank, member.incarnation)
        return time.perf_counter() - start_time

    def read_dense(self, rank: int, table_ids: tuple[int, ...], output: np.ndarray) -> None:
        self.store.read_dense(table_ids, output)
        if self._delay_compensator:
            self._delay_compensator.record_pull(rank, table_ids, output)

    def get_table_usage(self, table_id: int) -> pb.TableUsage:
        self.flush_row_updates()
        return self.store.get_usage(table_id)

    def flush_row_updates(self) -> None:
        """Apply the queued row updates. Call before any use of the rows."""
        row_updates = self.store.row_updates
        if row_updates.leased_ranks:
            start_time = time.perf_counter()
            row_updates.flush()
            self.busy_seconds += time.perf_counter() - start_time

    def end_buffer_lease(self, rank: int) -> None:
        """Stop reading the row buffers of the worker's applied pushes."""
        if rank in self.store.row_updates.leased_ranks:
            self.flush_row_updates()

    def list_pending_pushes(self) -> list[pb.PendingPush]:
        scheduler, reducer = self._scheduler, self.reducer
        reducing_ranks = reducer.list_waiting_ranks()
        awaited_ranks = reducer.list_awaited_ranks() if reducing_ranks else []
        return [
            pb.PendingPush(rank=rank, is_committed=True, awaited_ranks=awaited_ranks)
            for rank in reducing_ranks
        ] + [
            pb.PendingPush(
                rank=rank, is_committed=True, awaited_ranks=scheduler.list_awaited_ranks(rank)
            )
            if scheduler.is_committed(rank)
            else pb.PendingPush(rank=rank)
            for rank in scheduler.get_staged_pushes()
            if rank not in reducing_ranks
        ]

    def pause_commits(self) -> dict[int, int]:
        """Return the sequence number of each rank's last applied push."""
        return self._scheduler.pause()

    def roll_forward(self, sequence_number_per_rank: Mapping[int, int]) -> None:
        self._apply_groups(self._scheduler.roll_forward(sequence_number_per_rank))

    def resume_commits(self, members: Iterable[MemberInfo]) -> None:
        members = list(members)
        self._scheduler.resume(members)
        self.training_incarnations = {
            member.incarnation
            for member in members
            if member.incarnation
            and (member.is_active or member.incarnation in self.training_incarnations)
        }
        self._apply_groups(self._scheduler.pop_ready_groups())
        self.reducer.withdraw_fenced_contributions({member.incarnation for member in members})
        self.reducer.complete_if_ready()
        self._wake_commit_waiters()

    def _get_remaining_seconds(self, start_time: float) -> float:
        """A wait times out only if no worker has made progress for the whole timeout."""
        deadline = max(start_time, self._last_activity_time) + self.rpc_timeout_seconds
        return deadline - time.perf_counter()

    def _apply_groups(self, groups: list[list[StagedPush]]) -> None:
        if not groups:
            return
        start_time = time.perf_counter()
        for pushes in groups:
            self.memory_budget.consume_reservations(pushes)
            if self.reducer.abort_if_inconsistent(pushes):
                continue
            self._updater.apply_group(pushes)
            if self.progress_reporter:
                self.progress_reporter.record_applied_group(pushes)
        self.busy_seconds += time.perf_counter() - start_time
        self._wake_commit_waiters()
        if self.store.row_updates.leased_ranks:
            # This is scheduled after the woken commits, so that they send their responses first.
            asyncio.get_running_loop().call_soon(self.flush_row_updates)

    def _make_timeout_error(self, rank: int, awaited_ranks: list[int]) -> JobTimeoutError:
        return JobTimeoutError(
            f"worker {rank} waited {self.rpc_timeout_seconds:g} s for a push from "
            f"{format_awaited_ranks(awaited_ranks)}; if that is normal, raise rpc_deadline"
        )

    def _wake_commit_waiters(self) -> None:
        waiters, self._commit_waiters = self._commit_waiters, set()
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
