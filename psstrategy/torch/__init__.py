"""PyTorch models on the parameter server. docs/pytorch.md is the guide."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "psstrategy.torch requires PyTorch: pip install 'psstrategy[torch]'", name="torch"
    )

from psstrategy.torch.embedding import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from psstrategy.torch.inference import load_export
from psstrategy.torch.optimizer import DistributedOptimizer
from psstrategy.torch.scoring import attach_reader, convert_to_native, pin_version

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "attach_reader",
    "convert_to_native",
    "load_export",
    "pin_version",
]
