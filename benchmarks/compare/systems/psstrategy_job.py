"""psstrategy, through its public API with default settings. `psstrategy run` starts this."""

import json
import subprocess
import sys
from typing import Any

import numpy as np
import psutil

import psstrategy as ps
from benchmarks.compare import workloads
from benchmarks.compare.client import Client, CtrRound, DenseRound, SparseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import (
    ADAGRAD_INITIAL_ACCUMULATOR,
    ADAGRAD_LR,
    EMBEDDING_DIM,
    FIELD_COUNT,
    HIDDEN_SIZE,
    SGD_LR,
)


def _make_adagrad() -> Any:
    return ps.optim.Adagrad(lr=ADAGRAD_LR, initial_accumulator_value=ADAGRAD_INITIAL_ACCUMULATOR)


class TableClient(Client):
    def __init__(self, job: Any, task: Task, executable: str) -> None:
        self.job, self.task, self.executable = job, task, executable
        self.averages_gradients = task.options["mode"] == "sync"
        self.relative_tolerance = 0.0 if task.options["wire_dtype"] == "float32" else 2.0**-7
        if self.averages_gradients:
            self.relative_tolerance += 1e-4  # A mean over three workers is not exact.

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        self.tensors = [
            self.job.dense(f"w{index}", np.zeros_like(gradient), ps.optim.SGD(lr=SGD_LR))
            for index, gradient in enumerate(gradients)
        ]
        gradient_per_table = dict(zip(self.tensors, gradients, strict=True))

        def run_round() -> list[np.ndarray]:
            self.job.push(gradient_per_table)
            return self.read_dense()

        return run_round

    def set_up_fill(self, gradient: np.ndarray) -> SparseRound:
        self.table = self.job.sparse("rows", EMBEDDING_DIM, _make_adagrad())
        return lambda ids: self.job.push({self.table: ps.Rows(ids, gradient)})

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        push = self.set_up_fill(gradient)

        def run_round(ids: np.ndarray) -> None:
            self.table.pull(ids)
            push(ids)

        return run_round

    def flush_pushes(self) -> None:
        self.job.flush()

    def prepare_read_back(self) -> None:
        self.job.barrier()

    def read_dense(self) -> list[np.ndarray]:
        return [tensor.pull() for tensor in self.tensors]

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.table.pull(ids)

    def get_server_memory_bytes(self) -> int:
        """Return all resident memory, so that rows in a shared mapping are counted too."""
        status = subprocess.check_output(
            [self.executable, "status", self.task.get_path("run"), "--json"]
        )
        return psutil.Process(json.loads(status)["servers"][0]["pid"]).memory_info().rss


class ModelClient(TableClient):
    """Trains through the PyTorch layer, which only this workload imports."""

    def set_up_ctr(self) -> CtrRound:
        import torch

        # isort: split
        from psstrategy.torch import DistributedOptimizer, Embedding

        self.embedding = Embedding(EMBEDDING_DIM, optimizer=_make_adagrad())
        layers = [
            torch.nn.Linear(FIELD_COUNT * EMBEDDING_DIM, HIDDEN_SIZE),
            torch.nn.Linear(HIDDEN_SIZE, 1),
        ]
        self.parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        with torch.no_grad():
            for tensor, values in zip(
                self.parameters, workloads.make_initial_network(), strict=True
            ):
                tensor.copy_(torch.from_numpy(values.T))
        model = torch.nn.Sequential(
            self.embedding, torch.nn.Flatten(), layers[0], torch.nn.ReLU(), layers[1]
        )
        sgd = torch.optim.SGD(self.parameters, lr=SGD_LR)
        optimizer = DistributedOptimizer(sgd, model, self.job)

        def run_round(ids: np.ndarray, labels: np.ndarray) -> None:
            optimizer.zero_grad()
            logits = model(torch.from_numpy(ids).view(-1, FIELD_COUNT)).view(-1)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, torch.from_numpy(labels)
            )
            loss.backward()
            optimizer.step(loss=loss.item())

        return run_round

    def read_dense(self) -> list[np.ndarray]:
        return [tensor.detach().numpy().T.copy() for tensor in self.parameters]

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        import torch

        with torch.no_grad():
            return self.embedding(torch.from_numpy(ids)).numpy()


def main(directory: str, executable: str) -> None:
    task = Task.load(directory)
    client_class = ModelClient if task.workload_names == ["ctr"] else TableClient
    with ps.connect() as job:
        run_workloads(client_class(job, task, executable), task, job.rank)


if __name__ == "__main__":
    main(*sys.argv[1:])
