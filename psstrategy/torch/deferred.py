"""A `DistributedOptimizer` that is constructed before its job, as fleet's call order requires."""

from typing import Any

import torch

from psstrategy.strategy import Strategy
from psstrategy.torch.embedding import TableWeight
from psstrategy.torch.optimizer import DistributedOptimizer
from psstrategy.worker import Job


class DeferredOptimizer(DistributedOptimizer):
    """Accepts schedulers at once, and steps after `attach_job`."""

    def __init__(self, optimizer: Any, strategy: Strategy, model: torch.nn.Module | None) -> None:
        self.strategy = strategy
        if model is None:
            model = _make_parameter_container(optimizer)
        self._wrap_optimizer(optimizer, model, prefix="")

    def attach_job(self, job: Job) -> None:
        self._join_job(job, self.strategy)


def _make_parameter_container(optimizer: torch.optim.Optimizer) -> torch.nn.Module:
    """Return a module of the optimizer's parameters, each named by its index."""
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if any(isinstance(tensor, TableWeight) for tensor in tensors):
        raise TypeError("model= is required when the optimizer has an Embedding's weight")
    container = torch.nn.Module()
    for index, tensor in enumerate(tensors):
        container.register_parameter(str(index), tensor)
    return container
