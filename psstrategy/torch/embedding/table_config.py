"""The description of one table of a collection."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from psstrategy.optim import Optimizer
from psstrategy.tables import Initializer


@dataclass
class EmbeddingBagConfig:
    """The features in `feature_names`, by default `[name]`, share the table.

    `pooling` is "sum" or "mean". The other arguments are those of `Embedding`, except that with
    `num_embeddings` the default initializer is TorchRec's: uniform within `num_embeddings ** -0.5`.
    """

    name: str
    embedding_dim: int
    feature_names: Sequence[str] | None = None
    pooling: str = "sum"
    optimizer: Optimizer | None = None
    init_std: float | None = None
    seed: int = 0
    _: KW_ONLY
    num_embeddings: int | None = None
    initializer: Initializer | None = None
    padding_idx: int | None = None
    admit_after: int = 1
    max_age: int | None = None
    max_rows: int | None = None

    def __post_init__(self) -> None:
        label, names = f"EmbeddingBagConfig {self.name!r}", self.feature_names
        if not isinstance(self.name, str) or not self.name or "." in self.name:
            raise ValueError(f"{label}: name must be a non-empty string without '.'")
        if self.pooling not in ("sum", "mean"):
            raise ValueError(f"{label}: pooling must be 'sum' or 'mean', not {self.pooling!r}")
        if isinstance(names, str) or (names and len(set(names)) != len(names)):
            raise ValueError(f"{label}: feature_names must list distinct names, not {names!r}")
        self.feature_names = list(names or [self.name])

    def build_module_options(self) -> dict[str, Any]:
        """Return the keywords of `Embedding`."""
        own_names = "name", "feature_names", "pooling"
        options = {name: value for name, value in vars(self).items() if name not in own_names}
        if self.num_embeddings and self.init_std is None and self.initializer is None:
            bound = 1 / math.sqrt(abs(self.num_embeddings))
            options["initializer"] = Initializer.uniform(-bound, bound)
        return options
