"""A physical limit: the ctr network's forward and backward pass, with no table and no server."""

import sys

import numpy as np

from benchmarks.compare import workloads
from benchmarks.compare.client import Client, CtrRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.systems import ctr_network
from benchmarks.compare.task import Task


class ComputeClient(Client):
    updates_model = False

    def set_up_ctr(self) -> CtrRound:
        shape = (
            workloads.WORKLOADS["ctr"].batch_size * workloads.FIELD_COUNT,
            workloads.EMBEDDING_DIM,
        )
        rows = np.random.default_rng(0).normal(0, 0.01, shape).astype(np.float32)
        tensors = [rows, *workloads.make_initial_network()]
        return lambda _, labels: ctr_network.compute_gradients(tensors, labels)


if __name__ == "__main__":
    run_workloads(ComputeClient(), Task.load(sys.argv[1]), int(sys.argv[2]))
