"""An embedding beside the `nn.Embedding` that it must equal."""

import itertools
from typing import NamedTuple

import torch
from torch import nn

from psstrategy.torch import DistributedOptimizer, Embedding

ROW_COUNT, DIM = 10, 3
ALL_IDS = torch.arange(ROW_COUNT)
MATRIX = torch.linspace(-2, 2, ROW_COUNT * DIM).sin().view(ROW_COUNT, DIM)
FORMS = ["unbounded", "bounded"]
_prefix_indices = itertools.count()


class Trainee(NamedTuple):
    module: nn.Module
    optimizer: torch.optim.Optimizer

    def backward(self, ids=(1, 2, 2, 5)):
        ids = torch.tensor(ids)
        (self.module(ids[None]).sin() * torch.tensor([1.0, -2.0, 3.0])).sum().backward()

    def train_step(self, ids=(1, 2, 2, 5)):
        self.optimizer.zero_grad()
        self.backward(ids)
        self.optimizer.step()


def create_module(form, module_class=Embedding, **options):
    if form == "bounded":
        return module_class(ROW_COUNT, DIM, **options)
    return module_class(DIM, **{"init_std": 1.0} | options)


def wrap(module, job, optimizer_class=torch.optim.SGD):
    """Each call uses a new prefix, so that tests may share a job."""
    optimizer = optimizer_class(module.parameters(), lr=0.25)
    prefix = f"model{next(_prefix_indices)}"
    return Trainee(module, DistributedOptimizer(optimizer, module, job, prefix=prefix))


def get_table(trainee):
    [table] = trainee.optimizer.tables.values()
    return table


def read_matrix(module):
    return module.weight.detach()[ALL_IDS]


def create_reference(module, optimizer_class=torch.optim.SGD):
    options = {"padding_idx": module.padding_idx, "freeze": False}
    if isinstance(module, nn.EmbeddingBag):
        reference = nn.EmbeddingBag.from_pretrained(
            read_matrix(module), mode=module.mode, **options
        )
    else:
        reference = nn.Embedding.from_pretrained(read_matrix(module), **options)
    return Trainee(reference, optimizer_class(reference.parameters(), lr=0.25))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
