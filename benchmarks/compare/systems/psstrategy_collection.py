"""psstrategy's tables as one collection or as a module each. `psstrategy run` starts this."""

import sys
from typing import Any

import torch

import psstrategy as ps
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.systems.collection_client import (
    FEATURE_NAMES,
    NETWORK_LR,
    CollectionClient,
    Forward,
)
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import ADAGRAD_LR, FIELD_COUNT
from psstrategy.torch import (
    DistributedOptimizer,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
)


class PooledModel(torch.nn.Module):
    """`forward` only pools, so that the checks can read its result."""

    def __init__(self, tables: torch.nn.Module, network: torch.nn.Module) -> None:
        super().__init__()
        self.tables, self.network = tables, network

    def forward(self, features: Any) -> torch.Tensor:
        if isinstance(self.tables, torch.nn.ModuleList):
            pairs = zip(self.tables, features, strict=True)
            return torch.cat([bag(*feature) for bag, feature in pairs], 1)
        return self.tables(features).values()


class PooledClient(CollectionClient):
    def __init__(self, job: Any, uses_collection: bool) -> None:
        self._job, self._uses_collection = job, uses_collection

    def build_model(
        self, dim: int, network: torch.nn.Module
    ) -> tuple[Forward, Forward, torch.optim.Optimizer]:
        adagrad = ps.optim.Adagrad(lr=ADAGRAD_LR)
        tables: torch.nn.Module
        if self._uses_collection:
            configs = [EmbeddingBagConfig(name, dim, optimizer=adagrad) for name in FEATURE_NAMES]
            tables = EmbeddingBagCollection(configs)
        else:
            bags = [EmbeddingBag(dim, adagrad, mode="sum") for _ in FEATURE_NAMES]
            tables = torch.nn.ModuleList(bags)
        model, sgd = PooledModel(tables, network), torch.optim.SGD(network.parameters(), NETWORK_LR)
        return model, network, DistributedOptimizer(sgd, model, self._job)

    def convert_features(self, ids: torch.Tensor, lengths: torch.Tensor) -> Any:
        if self._uses_collection:
            return KeyedJaggedTensor(FEATURE_NAMES, ids, lengths)
        lengths = lengths.view(FIELD_COUNT, -1)
        offsets = lengths.cumsum(1) - lengths
        return list(zip(ids.split(lengths.sum(1).tolist()), offsets, strict=True))


def main(directory: str) -> None:
    task = Task.load(directory)
    with ps.connect() as job:
        run_workloads(PooledClient(job, task.options["interface"] == "collection"), task, job.rank)


if __name__ == "__main__":
    main(sys.argv[1])
