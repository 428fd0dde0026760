"""A small model in two forms: with its rows on the servers, and in plain PyTorch."""

import copy

import numpy as np
import torch
from torch import nn

from psstrategy.torch import Embedding, EmbeddingBag

VOCABULARY_SIZE, SAMPLE_COUNT = 12, 50

_rng = np.random.default_rng(0)
IDS = torch.from_numpy(_rng.integers(0, VOCABULARY_SIZE, (SAMPLE_COUNT, 3)))
TARGETS = torch.from_numpy(_rng.standard_normal(SAMPLE_COUNT, dtype="float32"))


class SmallModel(nn.Module):
    """Initialised from its own generator, so its weights are the same on any thread."""

    def __init__(self, middle=None, **options):
        super().__init__()
        self.rows = Embedding(2, init_std=0.5, **options)
        self.hidden, self.middle, self.out = nn.Linear(6, 4), middle or nn.Tanh(), nn.Linear(4, 1)
        generator = torch.Generator().manual_seed(0)
        for tensor in (*self.hidden.parameters(), *self.out.parameters()):
            nn.init.normal_(tensor, std=0.5, generator=generator)

    def forward(self, ids):
        return self.out(self.middle(self.hidden(self.rows(ids).flatten(1))))[:, 0]


def get_rows(module):
    ids = torch.arange(VOCABULARY_SIZE)
    if isinstance(module, EmbeddingBag | nn.EmbeddingBag):
        ids = ids[:, None]
    with torch.no_grad():
        return module(ids)


def make_reference_model(model, sparse=False):
    """A copy with `nn.Embedding` in place of the sparse table, with the same rows."""
    reference = copy.deepcopy(model)
    reference.rows = nn.Embedding.from_pretrained(get_rows(model.rows), freeze=False, sparse=sparse)
    return reference


def get_weights(model):
    entries = model.state_dict().items()
    state = {name: tensor.clone() for name, tensor in entries if not name.startswith("rows.")}
    return state | {"rows.weight": get_rows(model.rows)}


def compute_loss(model, batch):
    return (model(IDS[batch]) - TARGETS[batch]).square().mean()


def train_step(model, optimizer, batch=slice(0, 8), scheduler=None):
    optimizer.zero_grad()
    compute_loss(model, batch).backward()
    optimizer.step()
    if scheduler:
        scheduler.step()


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
