"""The mean gradient of a sync round, returned to its workers before they push.

A reduction changes no table. It lets workers clip the mean, or run an optimizer on it, and then
push the result. Rules:

1. A reduction completes when every active worker has contributed to it or has committed a push.
2. A push that was computed from a reduction lists that reduction's contributors.
3. A round is aborted unless those pushes come from exactly the listed workers. So the gradient of
   a worker that was lost after it contributed reaches no table, and a joiner's is not omitted.

Rule 3 depends only on a round's pushes, which are the same on every shard.
"""

import asyncio
import math
from dataclasses import dataclass

import numpy as np

from psstrategy.consistency.commit_scheduler import CommitScheduler
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables import compute_squared_norm
from psstrategy.tables.gradient import Gradient, combine_gradients, compute_squared_gradient_norm
from psstrategy.transport.generated import psstrategy_pb2 as pb


@dataclass(slots=True)
class _Contribution:
    push: StagedPush
    request: pb.ReductionRequest
    output_table_ids: tuple[int, ...]
    output: np.ndarray | None
    result: "asyncio.Future[pb.ReductionResult]"


class RoundReducer:
    def __init__(self, scheduler: CommitScheduler[StagedPush], store: TableStore) -> None:
        self._scheduler, self._store = scheduler, store
        self._contribution_per_rank: dict[int, _Contribution] = {}
        self._aborted_sequence_number_per_incarnation: dict[int, int] = {}

    def list_waiting_ranks(self) -> list[int]:
        return [
            rank for rank, item in self._contribution_per_rank.items() if not item.result.done()
        ]

    def list_awaited_ranks(self) -> list[int]:
        waiting_ranks = set(self.list_waiting_ranks())
        return [rank for rank in self._scheduler.list_awaited_ranks(0) if rank not in waiting_ranks]

    def add_contribution(
        self,
        push: StagedPush,
        request: pb.ReductionRequest,
        output_table_ids: tuple[int, ...],
        output: np.ndarray | None,
    ) -> "asyncio.Future[pb.ReductionResult]":
        """`output` receives the mean of `output_table_ids`. Cancel the future to withdraw."""
        if previous := self._contribution_per_rank.get(push.member.rank):
            _withdraw_contribution(previous)  # Its stream was replaced.
        result = asyncio.get_running_loop().create_future()
        contribution = _Contribution(push, request, output_table_ids, output, result)
        self._contribution_per_rank[push.member.rank] = contribution
        self.complete_if_ready()
        return result

    def withdraw_fenced_contributions(self, incarnations: set[int]) -> None:
        """Give an empty result to the contributors that are not among `incarnations`."""
        for rank, contribution in list(self._contribution_per_rank.items()):
            if contribution.push.member.incarnation not in incarnations:
                _withdraw_contribution(self._contribution_per_rank.pop(rank))

    def complete_if_ready(self) -> None:
        if not self._contribution_per_rank or self.list_awaited_ranks():
            return
        contributions = [self._contribution_per_rank[rank] for rank in self.list_waiting_ranks()]
        self._contribution_per_rank = {}
        if contributions:
            self._complete_reduction(sorted(contributions, key=lambda item: item.push.member.rank))

    def abort_if_inconsistent(self, pushes: list[StagedPush]) -> bool:
        """Return whether the round of `pushes` must not be applied, and record that."""
        reduced_pushes = [push for push in pushes if push.reduced_incarnations]
        if not reduced_pushes:
            return False
        incarnations = tuple(push.member.incarnation for push in reduced_pushes)
        if all(push.reduced_incarnations == incarnations for push in reduced_pushes):
            return False
        self._aborted_sequence_number_per_incarnation = {
            push.member.incarnation: push.sequence_number for push in pushes
        }
        return True

    def is_aborted(self, incarnation: int, sequence_number: int) -> bool:
        return self._aborted_sequence_number_per_incarnation.get(incarnation) == sequence_number

    def _complete_reduction(self, contributions: list[_Contribution]) -> None:
        leader = min(contributions, key=lambda item: item.push.member.join_order)
        mean = self._compute_mean([item.push for item in contributions])
        result = pb.ReductionResult(
            loss=_compute_mean_loss(contributions), table_ids=mean.dense_table_ids
        )
        if all(item.request.index == leader.request.index for item in contributions):
            result.incarnations.extend(item.push.member.incarnation for item in contributions)
        if leader.request.computes_norm:
            result.squared_norm = _compute_squared_norm(
                mean, set(leader.request.excluded_table_ids)
            )
        for item in contributions:
            if item.output is not None:
                self._copy_tables(mean, item.output_table_ids, item.output)
            own_result = pb.ReductionResult(is_leader=item is leader)
            own_result.MergeFrom(result)
            item.result.set_result(own_result)

    def _compute_mean(self, contributed_pushes: list[StagedPush]) -> Gradient:
        """The committed pushes of workers that need no reduction are part of the round too."""
        committed_pushes = [
            push
            for rank, push in self._scheduler.get_staged_pushes().items()
            if self._scheduler.is_committed(rank) and not push.reduced_incarnations
        ]
        pushes = [push for push in (*contributed_pushes, *committed_pushes) if push.weight > 0]
        if not pushes:
            return Gradient()
        total_weight = sum(push.weight for push in pushes)
        scales = [push.weight / total_weight for push in pushes]
        allocate = self._store.scratch_arena.allocate_array
        return combine_gradients([push.gradient for push in pushes], scales, 0, allocate)

    def _copy_tables(self, mean: Gradient, table_ids: tuple[int, ...], output: np.ndarray) -> None:
        if mean.dense_table_ids == table_ids:
            output[:] = mean.dense_values
            return
        sizes, mean_tables = self._store.dense.select(table_ids).sizes, mean.split_dense_tables()
        output_tables = Gradient(table_ids, sizes, output).split_dense_tables()
        for table_id, (values, _) in output_tables.items():
            values[:] = mean_tables[table_id][0] if table_id in mean_tables else 0


def _withdraw_contribution(contribution: _Contribution) -> None:
    if not contribution.result.done():
        contribution.result.set_result(pb.ReductionResult())


def _compute_mean_loss(contributions: list[_Contribution]) -> float:
    weighted_items = [item for item in contributions if item.push.weight > 0]
    total_weight = sum(item.push.weight for item in weighted_items)
    loss_sum = sum(item.request.loss * item.push.weight for item in weighted_items)
    return loss_sum / total_weight if total_weight else math.nan


def _compute_squared_norm(gradient: Gradient, excluded_table_ids: set[int]) -> float:
    if excluded_table_ids.isdisjoint(gradient.dense_table_ids):
        return compute_squared_gradient_norm(gradient)
    return compute_squared_gradient_norm(Gradient(sparse=gradient.sparse)) + sum(
        compute_squared_norm(values)
        for table_id, (values, _) in gradient.split_dense_tables().items()
        if table_id not in excluded_table_ids
    )
