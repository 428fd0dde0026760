"""The optimizer step for one push, or for the weighted mean of a round."""

from functools import partial

import numpy as np

from psstrategy.consistency.mode_policy import ModePolicy
from psstrategy.server.shard.delay_compensation import DelayCompensator
from psstrategy.server.shard.dense_writes import apply_dense_writes
from psstrategy.server.shard.noise_sampler import GradientNoiseSampler
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables.gradient import Gradient, combine_dense, combine_gradients, combine_sparse


class TableUpdater:
    """Updates dense tables at once, and queues row updates in `TableStore.row_updates`."""

    def __init__(
        self,
        store: TableStore,
        policy: ModePolicy,
        noise_sampler: GradientNoiseSampler,
        delay_compensator: DelayCompensator | None,
    ) -> None:
        self._store, self._policy = store, policy
        self._noise_sampler, self._delay_compensator = noise_sampler, delay_compensator

    def apply_group(self, pushes: list[StagedPush]) -> None:
        weighted_pushes = pushes
        if self._policy.uses_rounds:
            weighted_pushes = [push for push in pushes if push.weight > 0]
        if len(weighted_pushes) > 1:
            self._apply_mean(weighted_pushes)
        elif weighted_pushes:
            self._apply_gradient(weighted_pushes[0].gradient, weighted_pushes, weighted_pushes[0])
        if any(push.assigned_table_ids or push.added_words for push in pushes):
            apply_dense_writes(self._store, pushes)

    def _apply_mean(self, pushes: list[StagedPush]) -> None:
        join_orders = [push.member.join_order for push in pushes]
        leader_index = join_orders.index(min(join_orders))
        total_weight = sum(push.weight for push in pushes)
        gradients = [push.gradient for push in pushes]
        scales = [push.weight / total_weight for push in pushes]
        arguments = gradients, scales, leader_index, self._store.scratch_arena.allocate_array
        if self._noise_sampler.samples_next_round:  # That requires the mean of the rows now.
            mean = combine_gradients(*arguments)
        else:
            mean = combine_dense(*arguments)
            if ranks := [push.member.rank for push in pushes if push.gradient.sparse]:
                combine = partial(combine_sparse, *arguments, self._store.update_pool)
                self._store.row_updates.enqueue(ranks, combine)
        self._apply_gradient(mean, pushes, pushes[leader_index])

    def _apply_gradient(
        self, gradient: Gradient, pushes: list[StagedPush], leader: StagedPush
    ) -> None:
        """`gradient` is the mean of `pushes`, and has the hyperparameters of `leader`."""
        if self._policy.measures_gradient_noise:
            self._noise_sampler.record_round(pushes, gradient)
        if gradient.dense_table_ids:
            self._apply_dense(gradient, leader)
        if gradient.sparse:
            ranks = [push.member.rank for push in pushes]
            compute_gradients = gradient.sparse.copy
            if leader.sync_step is not None:
                merge_deltas = self._store.row_averager.merge_deltas
                compute_gradients = partial(
                    merge_deltas, leader.member.rank, leader.sync_step, gradient.sparse
                )
            self._store.row_updates.enqueue(ranks, compute_gradients)

    def _apply_dense(self, gradient: Gradient, leader: StagedPush) -> None:
        output = None
        if self._delay_compensator:
            self._delay_compensator.correct_gradient(leader.member.rank, gradient)
        elif gradient.dense_table_ids == leader.gradient.dense_table_ids:
            output = leader.dense_output
        selection = self._store.dense.select(gradient.dense_table_ids)
        thread_pool = self._store.update_pool
        if self._policy.pushes_deltas:
            if gradient.replaced_table_ids:
                replaced = self._store.dense.select(gradient.replaced_table_ids)
                replaced.write(np.zeros(replaced.size, np.float32))
            selection.add_delta(gradient.dense_values, output, thread_pool)
        else:
            selection.apply_gradient(
                gradient.dense_values, gradient.hyperparameters, output, thread_pool
            )
        leader.is_dense_output_filled = output is not None
