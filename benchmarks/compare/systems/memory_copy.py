"""A physical limit: each worker copies a round's bytes once in each direction."""

import sys

import numpy as np

from benchmarks.compare.client import Client, DenseRound, SparseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.task import Task


class CopyClient(Client):
    updates_model = False

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        source = np.concatenate(gradients)
        server_copy, worker_copy = source.copy(), source.copy()

        def run_round() -> None:
            np.copyto(server_copy, source)
            np.copyto(worker_copy, server_copy)

        return run_round

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        run_round = self.set_up_dense([gradient])
        return lambda _: run_round()


if __name__ == "__main__":
    run_workloads(CopyClient(), Task.load(sys.argv[1]), int(sys.argv[2]))
