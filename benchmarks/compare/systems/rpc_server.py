"""A parameter server built on plain remote procedure calls, for torch RPC and Ray.

The table is one array with a row for every possible id, so these peers need no hash table.
PyTorch loads only where it is used, to keep it out of Ray's start-up.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.compare import workloads
from benchmarks.compare.client import Client, CtrRound, DenseRound, SparseRound
from benchmarks.compare.workloads import (
    ADAGRAD_INITIAL_ACCUMULATOR,
    EMBEDDING_DIM,
    FILL_ROW_COUNT,
    ROW_COUNT,
)


def view_rows_as_scalars(table: np.ndarray) -> np.ndarray:
    """Return a view with one element per row, which scatters several times as fast."""
    return table.view(f"V{table.itemsize * EMBEDDING_DIM}").ravel()


class RpcServer:
    """The state and calls of a server. A subclass adds the arithmetic in its own array type."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.rows = self.accumulators = np.empty((0, EMBEDDING_DIM), np.float32)

    def get_pid(self) -> int:
        return os.getpid()

    def set_table(self, row_count: int) -> None:
        if len(self.rows) != row_count:
            # NumPy requests huge pages, which PyTorch's allocator does not.
            self.rows = np.empty((row_count, EMBEDDING_DIM), np.float32)
            self.accumulators = np.empty_like(self.rows)
        self.rows.fill(0)
        self.accumulators.fill(ADAGRAD_INITIAL_ACCUMULATOR)

    def get_dense(self) -> list[Any]:
        return self.tensors

    def push_pull_dense(self, gradients: list[Any]) -> list[Any]:
        self.push_dense(gradients)
        return self.tensors

    def pull_model(self, ids: Any) -> list[Any]:
        return [self.pull_rows(ids), *self.tensors]

    def push_model(self, ids: Any, row_gradients: Any, gradients: list[Any]) -> None:
        self.push_rows(ids, row_gradients)
        self.push_dense(gradients)

    def push_dense(self, gradients: list[Any]) -> None:
        raise NotImplementedError

    def pull_rows(self, ids: Any) -> Any:
        raise NotImplementedError

    def push_rows(self, ids: Any, gradients: Any) -> None:
        raise NotImplementedError


def _make_sum_rows() -> Callable[[Any, np.ndarray, int], np.ndarray]:
    import torch

    def sum_rows(rows: Any, inverse: np.ndarray, row_count: int) -> np.ndarray:
        sums = torch.zeros(row_count, EMBEDDING_DIM)
        return sums.index_add_(0, torch.from_numpy(inverse), torch.as_tensor(rows)).numpy()

    return sum_rows


class RemoteClient(Client):
    """`call_server(method, *arguments)` runs a method of the server, on NumPy arrays."""

    def __init__(self, call_server: Callable[..., Any], rank: int) -> None:
        self.call_server, self.rank = call_server, rank

    def _call_from_rank_zero(self, method: str, argument: Any) -> None:
        if self.rank == 0:
            self.call_server(method, argument)

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        self._call_from_rank_zero("set_dense", [np.zeros_like(gradient) for gradient in gradients])
        return lambda: self.call_server("push_pull_dense", gradients)

    def set_up_fill(self, gradient: np.ndarray) -> SparseRound:
        self._call_from_rank_zero("set_table", FILL_ROW_COUNT)
        return lambda ids: self.call_server("push_rows", ids, gradient)

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        self._call_from_rank_zero("set_table", ROW_COUNT)
        sum_rows = _make_sum_rows()

        def run_round(ids: np.ndarray) -> None:
            unique_ids, inverse = np.unique(ids, return_inverse=True)
            self.call_server("pull_rows", unique_ids).take(inverse, 0)
            self.call_server("push_rows", unique_ids, sum_rows(gradient, inverse, len(unique_ids)))

        return run_round

    def set_up_ctr(self) -> CtrRound:
        from benchmarks.compare.systems import ctr_network

        self._call_from_rank_zero("set_table", ROW_COUNT)
        self._call_from_rank_zero("set_dense", workloads.make_initial_network())
        sum_rows = _make_sum_rows()

        def run_round(ids: np.ndarray, labels: np.ndarray) -> None:
            unique_ids, inverse = np.unique(ids, return_inverse=True)
            rows, *tensors = self.call_server("pull_model", unique_ids)
            row_gradients, *dense_gradients = ctr_network.compute_gradients(
                [rows.take(inverse, 0), *tensors], labels
            )
            summed_gradients = sum_rows(row_gradients, inverse, len(unique_ids))
            self.call_server(
                "push_model",
                unique_ids,
                summed_gradients,
                [gradient.numpy() for gradient in dense_gradients],
            )

        return run_round

    def read_dense(self) -> list[np.ndarray]:
        return self.call_server("get_dense")

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.call_server("pull_rows", ids)

    def get_server_pid(self) -> int:
        return self.call_server("get_pid")
