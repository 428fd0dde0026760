"""TorchRec: fixed-size tables inside the workers, sharded by table, with fused Adagrad."""

import sys
from typing import Any

import torch
from torch import distributed
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from benchmarks.compare.driver import run_workloads
from benchmarks.compare.systems.collection_client import (
    FEATURE_NAMES,
    NETWORK_LR,
    CollectionClient,
    Forward,
)
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import ADAGRAD_LR, ROWS_PER_TABLE


class TorchRecClient(CollectionClient):
    def build_model(
        self, dim: int, network: torch.nn.Module
    ) -> tuple[Forward, Forward, torch.optim.Optimizer]:
        configs = [
            EmbeddingBagConfig(ROWS_PER_TABLE, dim, name, feature_names=[name])
            for name in FEATURE_NAMES
        ]
        collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(
            torch.optim.Adagrad, collection.parameters(), {"lr": ADAGRAD_LR}
        )
        rank_count = distributed.get_world_size()
        sharding_per_table = {
            name: table_wise(rank=index % rank_count, compute_kernel="fused")
            for index, name in enumerate(FEATURE_NAMES)
        }
        plan = construct_module_sharding_plan(
            collection,
            sharding_per_table,
            local_size=rank_count,
            world_size=rank_count,
            device_type="cpu",
        )
        sharded = DistributedModelParallel(
            collection, device=torch.device("cpu"), plan=ShardingPlan({"": plan})
        )
        return (
            lambda features: sharded(features).values(),
            torch.nn.parallel.DistributedDataParallel(network),
            torch.optim.SGD(network.parameters(), NETWORK_LR),
        )

    def convert_features(self, ids: torch.Tensor, lengths: torch.Tensor) -> Any:
        return KeyedJaggedTensor(FEATURE_NAMES, ids, lengths=lengths)


def main(directory: str, role: str) -> None:
    task, rank = Task.load(directory), int(role)
    store = task.get_path("store").as_uri()
    distributed.init_process_group("gloo", store, rank=rank, world_size=task.worker_count)
    run_workloads(TorchRecClient(), task, rank)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
