"""A parameter server on torch.distributed.rpc.

Updates hold a lock, but replies are not copied under it. That favours this peer: a reader may
see a partial update.
"""

import os
import sys
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import rpc

from benchmarks.compare.client import DenseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.systems.rpc_server import RemoteClient, RpcServer, view_rows_as_scalars
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import ADAGRAD_LR, SGD_LR


class TorchServer(RpcServer):
    def set_dense(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def push_dense(self, gradients: list[Tensor]) -> None:
        torch._foreach_add_(self.tensors, gradients, alpha=-SGD_LR)

    def pull_rows(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.rows).index_select(0, ids)

    def push_rows(self, ids: Tensor, gradients: Tensor) -> None:
        accumulators = (
            torch.from_numpy(self.accumulators).index_select(0, ids).addcmul_(gradients, gradients)
        )
        view_rows_as_scalars(self.accumulators)[ids.numpy()] = view_rows_as_scalars(
            accumulators.numpy()
        )
        rows = self.pull_rows(ids).addcdiv_(gradients, accumulators.sqrt_(), value=-ADAGRAD_LR)
        view_rows_as_scalars(self.rows)[ids.numpy()] = view_rows_as_scalars(rows.numpy())


# RPC finds its target by name. A remote reference would avoid these globals, at a cost per call.
_SERVER, _LOCK = TorchServer(), threading.Lock()


def _dispatch_call(method: str, *arguments: Any) -> Any:
    with _LOCK:
        return getattr(_SERVER, method)(*arguments)


def _to_torch(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_torch(element) for element in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(element) for element in value]
    return value.numpy() if isinstance(value, Tensor) else value


def _call_server(*arguments: Any) -> Any:
    return _to_numpy(rpc.rpc_sync("server", _dispatch_call, tuple(map(_to_torch, arguments))))


class TorchClient(RemoteClient):
    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        super().set_up_dense(gradients)
        # Converted once, because a PyTorch user already has tensors.
        arguments = ("push_pull_dense", _to_torch(gradients))
        return lambda: rpc.rpc_sync("server", _dispatch_call, arguments)


def main(directory: str, role: str) -> None:
    task = Task.load(directory)
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    tcp_options: dict[str, Any] = {"_transports": ["uv"], "_channels": ["basic"]}
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=task.get_path("store").as_uri(),
        **(tcp_options if task.options.get("transport") == "tcp" else {}),
    )
    rank = task.worker_count if role == "server" else int(role)
    rpc.init_rpc(role, rank=rank, world_size=task.worker_count + 1, rpc_backend_options=options)
    if role != "server":
        run_workloads(TorchClient(_call_server, rank), task, rank)
    rpc.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
