"""No server: a gloo all-reduce of one flat bucket, as in DDP, then SGD on every worker."""

import sys

import numpy as np
import torch
from torch import distributed

from benchmarks.compare.client import Client, DenseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import SGD_LR


class GlooClient(Client):
    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        local_gradients = [torch.from_numpy(gradient) for gradient in gradients]
        self.tensors = [torch.zeros_like(gradient) for gradient in local_gradients]
        bucket = torch.cat(local_gradients)
        summed_gradients = bucket.split([len(gradient) for gradient in local_gradients])

        def run_round() -> None:
            torch.cat(local_gradients, out=bucket)
            distributed.all_reduce(bucket)
            torch._foreach_add_(self.tensors, summed_gradients, alpha=-SGD_LR)

        return run_round

    def read_dense(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.tensors]


def main(directory: str, role: str) -> None:
    task, rank = Task.load(directory), int(role)
    store = task.get_path("store").as_uri()
    distributed.init_process_group("gloo", store, rank=rank, world_size=task.worker_count)
    run_workloads(GlooClient(), task, rank)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
