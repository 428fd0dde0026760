"""Run a task's workloads on one worker of any system, time them and check the final values."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.compare import checks, workloads
from benchmarks.compare.client import Client
from benchmarks.compare.task import Task, WorkerGroup
from benchmarks.compare.workloads import (
    BATCH_COUNT,
    EMBEDDING_DIM,
    FIELD_COUNT,
    FILL_BATCH_SIZE,
    FILL_ROW_COUNT,
    Workload,
)

WorkloadResult = dict[str, Any]


def run_workloads(client: Client, task: Task, rank: int) -> None:
    """Rank 0 publishes each workload's result under the workload's name."""
    group = WorkerGroup(task, rank)
    driver = _WorkloadDriver(client, task, group, rank)
    method_per_kind = {
        "start-up": driver.measure_startup,
        "fill": driver.measure_fill,
        "dense": driver.measure_dense,
        "sparse": driver.measure_sparse,
        "ctr": driver.measure_ctr,
        "collection": driver.measure_collection,
    }
    for name in task.workload_names:
        workload = workloads.WORKLOADS[name]
        result = method_per_kind[workload.kind](workload)
        if rank == 0:
            task.publish_value(name, result)
        group.all_gather()


class _WorkloadDriver:
    def __init__(self, client: Client, task: Task, group: WorkerGroup, rank: int) -> None:
        self.client, self.task, self.group, self.rank = client, task, group, rank
        self.is_verifier = rank == 0 and client.updates_model

    def measure_startup(self, workload: Workload) -> WorkloadResult:
        sizes = list(workload.tensor_sizes)
        gradients = [workloads.make_dense_gradient(size, self.rank) for size in sizes]
        run_round = self.client.set_up_dense(gradients)
        self.group.all_gather()
        run_round()
        seconds = max(self.group.all_gather(time.time() - self.task.launch_time))
        self.client.flush_pushes()
        return self._make_result(
            seconds,
            lambda: checks.verify_dense_values(self.client, sizes, self.task.worker_count, 1),
        )

    def measure_dense(self, workload: Workload) -> WorkloadResult:
        sizes = [min(size, self.client.max_tensor_size) for size in workload.tensor_sizes]
        gradients = [workloads.make_dense_gradient(size, self.rank) for size in sizes]
        run_round = self.client.set_up_dense(gradients)
        rate, round_count = self._measure_rate(lambda _: run_round(), workload)

        def verify_values() -> bool:
            worker_count = self.task.worker_count
            return checks.verify_dense_values(self.client, sizes, worker_count, round_count)

        return self._make_result(rate, verify_values)

    def measure_sparse(self, workload: Workload) -> WorkloadResult:
        ranks = range(self.task.worker_count) if self.is_verifier else [self.rank]
        batches_per_rank = [workloads.make_id_batches(workload.batch_size, rank) for rank in ranks]
        local_batches = batches_per_rank[0]
        gradient = np.ones((workload.batch_size * FIELD_COUNT, EMBEDDING_DIM), np.float32)
        run_round = self.client.set_up_sparse(gradient)
        if self.is_verifier:
            sampled_ids = np.unique([ids[::8, : 20 * FIELD_COUNT] for ids in batches_per_rank])
            initial_rows = self.client.read_rows(sampled_ids)
        rate, round_count = self._measure_rate(
            lambda batch_index: run_round(local_batches[batch_index]), workload
        )

        def verify_values() -> bool:
            occurrences = np.stack(
                [checks.count_occurrences(batches, sampled_ids) for batches in batches_per_rank]
            )
            return checks.verify_rows(
                self.client, sampled_ids, initial_rows, occurrences, round_count
            )

        return self._make_result(rate, verify_values)

    def measure_fill(self, _: Workload) -> WorkloadResult:
        worker_count = self.task.worker_count
        round_count = FILL_ROW_COUNT // FILL_BATCH_SIZE // worker_count
        row_count = round_count * worker_count * FILL_BATCH_SIZE
        ids = np.random.default_rng(0).permutation(row_count).reshape(worker_count, round_count, -1)
        sampled_ids = ids[:, :, ::2500].ravel()
        gradient = np.ones((FILL_BATCH_SIZE, EMBEDDING_DIM), np.float32)
        # A virtual machine may briefly retain freed memory, which favours the next system.
        time.sleep(min(4 * self.task.window_seconds, 4))
        initial_bytes = self.client.get_server_memory_bytes() if self.is_verifier else 0
        self.group.all_gather()
        # The set-up is timed, because a system with a fixed-size table allocates its rows there.
        start_time = time.perf_counter()
        run_round = self.client.set_up_fill(gradient)
        seconds = max(self.group.all_gather(time.perf_counter() - start_time))
        if self.is_verifier:
            initial_rows = self.client.read_rows(sampled_ids)
        seconds += self._time_window(
            lambda batch_index: run_round(ids[self.rank, batch_index]), 0, round_count
        )
        final_bytes = self.client.get_server_memory_bytes() if self.is_verifier else 0
        occurrences = np.zeros((worker_count, 1, len(sampled_ids)), np.float32)
        occurrences[0] = 1
        result = self._make_result(
            row_count / seconds,
            lambda: checks.verify_rows(self.client, sampled_ids, initial_rows, occurrences, 1),
        )
        return result | {"bytes_per_row": (final_bytes - initial_bytes) / row_count}

    def measure_ctr(self, workload: Workload) -> WorkloadResult:
        ids = workloads.make_id_batches(workload.batch_size, self.rank)
        labels = workloads.make_label_batches(workload.batch_size, self.rank)
        run_round = self.client.set_up_ctr()
        if self.is_verifier:
            initial_rows = self.client.read_rows(ids[0])
            initial_loss = checks.compute_ctr_loss(
                initial_rows, self.client.read_dense(), labels[0]
            )
        rate, _ = self._measure_rate(
            lambda batch_index: run_round(ids[batch_index], labels[batch_index]), workload
        )

        def verify_values() -> bool:
            final_rows = self.client.read_rows(ids[0])
            final_loss = checks.compute_ctr_loss(final_rows, self.client.read_dense(), labels[0])
            return final_loss < initial_loss and bool((final_rows != initial_rows).any())

        return self._make_result(rate, verify_values)

    def measure_collection(self, workload: Workload) -> WorkloadResult:
        batches = workloads.make_bag_batches(workload, self.rank)
        run_round = self.client.set_up_collection(workload.dim, batches)
        initial_pooled, initial_loss = self.client.evaluate_batch(0)
        rate, _ = self._measure_rate(run_round, workload)
        final_pooled, final_loss = self.client.evaluate_batch(0)
        has_changed = (final_pooled != initial_pooled).reshape(-1, workload.dim).any(axis=1)
        return self._make_result(
            rate, lambda: final_loss < initial_loss and bool(has_changed.all())
        )

    def _make_result(self, value: float, verify_values: Callable[[], bool]) -> WorkloadResult:
        self.group.all_gather()
        self.client.prepare_read_back()
        return {"value": value, "is_correct": verify_values() if self.is_verifier else None}

    def _measure_rate(
        self, run_round: Callable[[int], object], workload: Workload
    ) -> tuple[float, int]:
        """Return the rate summed over the workers, and the rounds per worker including warm-up.

        A window has a fixed number of rounds rather than a duration, because a synchronous system
        would deadlock if one worker stopped first.
        """
        # One pass over the batches creates every row, so that no system is timed on insertion.
        total_round_count = BATCH_COUNT if workload.batch_size else 2
        round_seconds = self._time_window(run_round, 0, total_round_count) / total_round_count
        for target_seconds in (self.task.warmup_seconds, self.task.window_seconds):
            elapsed_seconds = 0.0
            while elapsed_seconds < 0.8 * target_seconds:
                round_count = max(3, math.ceil(target_seconds / round_seconds))
                elapsed_seconds = self._time_window(run_round, total_round_count, round_count)
                round_seconds = elapsed_seconds / round_count
                total_round_count += round_count
        return self.task.worker_count * workload.units_per_round / round_seconds, total_round_count

    def _time_window(
        self, run_round: Callable[[int], object], first_round: int, round_count: int
    ) -> float:
        """Return the seconds until the last worker's pushes are applied."""
        batch_indices = [(first_round + offset) % BATCH_COUNT for offset in range(round_count)]
        run_window = self.client.prepare_window(run_round, batch_indices)
        self.group.all_gather()
        start_time = time.perf_counter()
        run_window()
        self.client.flush_pushes()
        return max(self.group.all_gather(time.perf_counter() - start_time))
