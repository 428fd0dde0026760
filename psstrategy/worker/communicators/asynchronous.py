"""Async: a push is queued, and a thread sends it while the script computes."""

import itertools
import threading
from collections import deque

import numpy as np

from psstrategy.errors import ServerMemoryError
from psstrategy.strategy import Settings
from psstrategy.tables.gradient import Allocator
from psstrategy.worker.client.packer import GradientPacker
from psstrategy.worker.client.pull import PullResult, SparseLookups
from psstrategy.worker.client.push import (
    PreparedPush,
    have_same_hyperparameters,
    merge_pushes,
    move_dense_gradients,
)
from psstrategy.worker.client.shard_client import ShardClient
from psstrategy.worker.communicators.base import Communicator, DenseOutputs, PushResult
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.step_timer import TrafficTotals
from psstrategy.worker.table_handles import DenseTable, StorageUsage, Table

_MERGE_WAIT_SECONDS = 0.01


class AsyncCommunicator(Communicator):
    """The sender thread uses `push_client`, so that a pull never waits behind a push.

    The error of a queued push is raised by the next `push` or `flush`. If the servers have only
    rejected that push, all others are still sent.
    """

    def __init__(
        self,
        client: ShardClient,
        packer: GradientPacker,
        dense_cache: DenseCache,
        settings: Settings,
        allocate: Allocator,
        push_client: ShardClient,
    ) -> None:
        super().__init__(client, packer, dense_cache, settings)
        self.unapplied_push_count = 0
        self._allocate, self._push_client = allocate, push_client
        self._condition = threading.Condition()
        self._merge_groups: deque[list[PreparedPush]] = deque()
        """The queue. The pushes of a group are sent as one."""
        self._is_filling_group = self._is_flushing = self._is_closed = False
        self._send_error: Exception | None = None
        """Ends the session."""
        self._rejections: deque[Exception] = deque()
        self._send_count = 0
        self._thread = threading.Thread(target=self._run_sender, name="sender", daemon=True)
        self._thread.start()

    @property
    def global_step(self) -> int:
        return max(self._push_client.global_step, self._client.global_step)

    @property
    def traffic_totals(self) -> TrafficTotals:
        return self._client.transferred_bytes + self._push_client.transferred_bytes, 0.0

    def prefetch_rows(self, lookups: SparseLookups) -> None:
        pull = self._client.start_pull((), lookups, not self._is_training)
        self._prefetch_per_table.update(dict.fromkeys(lookups, pull))

    def push(self, push: PreparedPush) -> PushResult:
        if not (self.unapplied_push_count or self._send_count):
            self._push_client.connect_streams()  # At exit, Python may refuse to start threads.
        with self._condition:
            self._condition.wait_for(lambda: self._has_capacity() or self._send_error)
            self._raise_send_error()
            self._enqueue_push(push)
            self.unapplied_push_count += 1
            self._condition.notify_all()
        self._dense_cache.begin_step()
        self._is_training = True
        return PushResult(True, self._client.worker_step)

    def flush(self) -> None:
        with self._condition:
            self._is_flushing = True
            self._condition.notify_all()
            try:
                self._condition.wait_for(lambda: not self.unapplied_push_count or self._send_error)
            finally:
                self._is_flushing = False
            self._raise_send_error()
        self.invalidate_values()
        self.raise_rejection()

    def raise_rejection(self) -> None:
        if self._rejections:
            with self._condition:
                error, rejected_count = self._rejections[0], len(self._rejections)
                self._rejections.clear()
            error.add_note(
                f"The servers rejected {rejected_count} of the pushes that earlier calls had "
                "queued. All other pushes are applied, including that of this call."
            )
            raise error

    def fetch_usage(self, table: Table) -> StorageUsage:
        self.flush()
        return super().fetch_usage(table)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join()
        self._merge_groups.clear()
        self._send_error = None
        self._rejections.clear()
        self._push_client.close()
        super().close()

    def _extract_dense(
        self, result: PullResult, dense_outputs: DenseOutputs, allow_view: bool = True
    ) -> dict[DenseTable, np.ndarray]:
        self._dense_cache.store_reusable(result, self._will_next_push_block)
        return super()._extract_dense(result, dense_outputs, allow_view=False)

    def _has_capacity(self) -> bool:
        """The group that the sender is filling does not count as queued."""
        queued_groups = itertools.islice(self._merge_groups, int(self._is_filling_group), None)
        return sum(map(len, queued_groups)) < self._settings.queue_size

    def _enqueue_push(self, push: PreparedPush) -> None:
        group = self._merge_groups[-1] if self._merge_groups else []
        if 0 < len(group) < self._settings.merge_count and all(
            have_same_hyperparameters(earlier_push, push) for earlier_push in group
        ):
            # Summing now leaves one copy of the dense tables per group, which is in the CPU cache.
            group[-1:] = move_dense_gradients(group[-1], push), push
        else:
            self._merge_groups.append([push])

    def _will_next_push_block(self) -> bool:
        """With one push in flight and a full queue, the next push waits for new dense values."""
        settings = self._settings
        return self.unapplied_push_count > settings.queue_size and settings.sends_per_refresh == 1

    def _raise_send_error(self) -> None:
        if self._send_error:
            raise self._send_error

    def _run_sender(self) -> None:
        while group := self._pop_group():
            send_error = None
            try:
                self._send_group(group)
            except Exception as error:
                send_error = error
            with self._condition:
                self.unapplied_push_count -= len(group)
                if isinstance(send_error, ServerMemoryError | ValueError):
                    self._rejections += [send_error] * len(group)
                else:
                    self._send_error = send_error
                self._condition.notify_all()

    def _pop_group(self) -> list[PreparedPush]:
        """Wait for the next group, and briefly for it to fill. Returns [] after `close`."""
        settings, groups = self._settings, self._merge_groups
        with self._condition:
            self._condition.wait_for(lambda: (groups and not self._send_error) or self._is_closed)
            self._is_filling_group = True
            self._condition.notify_all()
            while not (self._is_closed or self._is_flushing or len(groups) > 1):
                if len(groups[0]) == settings.merge_count or not self._condition.wait(
                    settings.send_wait_times * _MERGE_WAIT_SECONDS
                ):
                    break
            self._is_filling_group = False
            return [] if self._is_closed else groups.popleft()

    def _send_group(self, group: list[PreparedPush]) -> None:
        settings, client, merged_push = self._settings, self._push_client, group[0]
        if len(group) > 1:
            step_count = sum(len(push.metadata.losses) for push in group)
            scale = 1.0 if settings.sum_merged_gradients else 1 / max(step_count, 1)
            merged_push = merge_pushes(group, [scale] * len(group), self._allocate)
        self._send_count += 1
        is_refresh_due = self._send_count % settings.sends_per_refresh == 0
        pulls_with_push = (
            is_refresh_due and settings.refreshes_in_background and settings.fuse_small_tensors
        )
        dense_tables = self._dense_cache.get_requested_tables() if pulls_with_push else ()
        client.record_steps(self.global_step, client.worker_step)
        result = client.push(merged_push, dense_tables, {})
        if dense_tables:
            self._dense_cache.store_reusable(result, self._will_next_push_block)
        elif is_refresh_due:
            self._dense_cache.drop_results()
