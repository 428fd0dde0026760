"""Embedding modules whose rows are stored on the servers."""

from psstrategy.torch.embedding.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from psstrategy.torch.embedding.modules import Embedding, EmbeddingBag
from psstrategy.torch.embedding.param_groups import (
    group_self_optimized_weights,
    ungroup_self_optimized_weights,
)
from psstrategy.torch.embedding.replicas import EmbeddingReplicas
from psstrategy.torch.embedding.table_collections import EmbeddingBagCollection, EmbeddingCollection
from psstrategy.torch.embedding.table_config import EmbeddingBagConfig
from psstrategy.torch.embedding.table_module import TableModule
from psstrategy.torch.embedding.weight import TableWeight

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingReplicas",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "TableModule",
    "TableWeight",
    "group_self_optimized_weights",
    "ungroup_self_optimized_weights",
]
