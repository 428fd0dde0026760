"""Modules that look up many features in one round trip, with the interfaces of TorchRec's."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from psstrategy.torch.embedding import lookups
from psstrategy.torch.embedding.feature_batch import FeatureBatch
from psstrategy.torch.embedding.jagged import JaggedTensor, KeyedTensor
from psstrategy.torch.embedding.modules import Embedding, EmbeddingBag
from psstrategy.torch.embedding.pooling import PooledFeature, pool_features
from psstrategy.torch.embedding.server_rows import look_up_tables
from psstrategy.torch.embedding.table_config import EmbeddingBagConfig
from psstrategy.torch.embedding.table_module import TableModule
from psstrategy.torch.embedding.weight import TableWeight
from psstrategy.worker import UniqueRows


class FeatureSpec(NamedTuple):
    key: str
    output_name: str
    table_name: str
    padding_idx: int | None
    is_mean: bool


class TableCollection(torch.nn.Module):
    """Has a module per table, in the `ModuleDict` under `attribute`."""

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        attribute: str,
        create_module: Callable[[EmbeddingBagConfig], TableModule],
    ) -> None:
        super().__init__()
        self._configs, self._attribute = list(tables), attribute
        if not self._configs or not all(isinstance(c, EmbeddingBagConfig) for c in self._configs):
            raise TypeError(
                f"{type(self).__name__}: tables must be a non-empty list of "
                "psstrategy.torch.EmbeddingBagConfig"
            )
        self.add_module(attribute, modules := torch.nn.ModuleDict())
        self._keys_per_table: dict[str, list[str]] = {}
        for config in self._configs:
            if config.name in modules:
                raise ValueError(
                    f"{type(self).__name__}: two tables are named {config.name!r}; to share one, "
                    "list all its features in feature_names"
                )
            # Assignment would reject the names of ModuleDict's methods, such as "items".
            modules._modules[config.name] = create_module(config)
            self._keys_per_table[config.name] = list(config.feature_names or ())
        key_counts = Counter(key for keys in self._keys_per_table.values() for key in keys)
        self._output_names = [
            key if key_counts[key] == 1 else f"{key}@{table_name}"
            for table_name, keys in self._keys_per_table.items()
            for key in keys
        ]

    def get_table_modules(self) -> dict[str, Any]:
        return self._modules[self._attribute]._modules  # type: ignore[union-attr]

    def list_features(self) -> list[FeatureSpec]:
        """In the order of the output."""
        modules, output_names = self.get_table_modules(), iter(self._output_names)
        return [
            FeatureSpec(
                key,
                next(output_names),
                config.name,
                modules[config.name].padding_idx,
                config.pooling == "mean",
            )
            for config in self._configs
            for key in self._keys_per_table[config.name]
        ]

    def accepts_batch(self, batch: FeatureBatch) -> bool:
        return all(key in batch for keys in self._keys_per_table.values() for key in keys)

    def list_table_ids(self, batch: FeatureBatch) -> list[tuple[Any, np.ndarray]]:
        """Return each table's module, and the ids of all its features."""
        modules = self.get_table_modules()
        tables = self._keys_per_table.items()
        return [(modules[name], batch.concatenate_ids(keys)) for name, keys in tables]

    def _look_up_features(
        self, batch: FeatureBatch
    ) -> Iterator[tuple[Any, TableWeight, np.ndarray, UniqueRows, np.ndarray]]:
        """Yield each feature's module, weight, ids, rows and offsets."""
        lookups.reject_tracing()
        modules, id_arrays = zip(*self.list_table_ids(batch), strict=True)
        weights = [module._parameters["weight"] for module in modules]
        if not all(isinstance(weight, TableWeight) for weight in weights):
            raise RuntimeError(
                "a collection's weight was replaced by another tensor: pass the tensors of "
                "named_parameters() to functional_call, or use load_state_dict"
            )
        results = look_up_tables([weight.table for weight in weights], id_arrays)
        tables = zip(modules, weights, results, self._keys_per_table.values(), strict=True)
        for module, weight, (rows, inverse), keys in tables:
            start = 0
            for key in keys:
                ids, offsets = batch.get_feature(key)
                feature_rows = UniqueRows(rows, inverse[start : start + len(ids)])
                yield module, weight, ids, feature_rows, offsets
                start += len(ids)


class EmbeddingBagCollection(TableCollection):
    """Pools each feature of a `KeyedJaggedTensor` from its table, into one `KeyedTensor`.

    Features are in the order of `tables`, and one that several tables use is named "feature@table".
    `is_weighted` says whether the input's weights apply. It must be passed if there are any.
    """

    embedding_bags: torch.nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool | None = None,
        device: Any = None,
    ) -> None:
        def create_module(config: EmbeddingBagConfig) -> EmbeddingBag:
            if is_weighted and config.pooling != "sum":
                raise ValueError(f"table {config.name!r}: is_weighted=True needs pooling='sum'")
            options = {"mode": config.pooling, "include_last_offset": True, "device": device}
            return EmbeddingBag(**config.build_module_options(), **options)

        super().__init__(tables, "embedding_bags", create_module)
        self.is_weighted = is_weighted

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    @torch.compiler.disable
    def forward(self, features: Any) -> KeyedTensor:
        batch = FeatureBatch(features)
        if self.is_weighted and batch.weights is None:
            raise ValueError("is_weighted=True, but the KeyedJaggedTensor has no weights")
        if self.is_weighted is None and batch.weights is not None:
            raise ValueError(
                "the KeyedJaggedTensor has weights: create the EmbeddingBagCollection with "
                "is_weighted=True to apply them, or is_weighted=False to ignore them"
            )
        pooled_features = [
            PooledFeature(weight, ids, rows, offsets, module.mode == "mean", module.padding_idx)
            for module, weight, ids, rows, offsets in self._look_up_features(batch)
        ]
        values = pool_features(pooled_features, batch.weights if self.is_weighted else None)
        dims = [feature.weight.table.dim for feature in pooled_features]
        return KeyedTensor(self._output_names.copy(), dims, values)


class EmbeddingCollection(TableCollection):
    """Returns each feature's rows without pooling, named as in `EmbeddingBagCollection`."""

    embeddings: torch.nn.ModuleDict

    def __init__(self, tables: Sequence[EmbeddingBagConfig], device: Any = None) -> None:
        def create_module(config: EmbeddingBagConfig) -> Embedding:
            if config.pooling != "sum":
                raise ValueError(
                    f"table {config.name!r}: an EmbeddingCollection does not pool, so it cannot "
                    f"apply pooling={config.pooling!r}"
                )
            return Embedding(**config.build_module_options(), device=device)

        super().__init__(tables, "embeddings", create_module)

    def embedding_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    @torch.compiler.disable
    def forward(self, features: Any) -> dict[str, JaggedTensor]:
        outputs, results = {}, self._look_up_features(FeatureBatch(features))
        for name, result in zip(self._output_names, results, strict=True):
            module, weight, ids, unique_rows, offsets = result
            rows = lookups.expand_rows(weight, ids, unique_rows, module.padding_idx)
            outputs[name] = JaggedTensor(rows, torch.from_numpy(np.diff(offsets)).to(rows.device))
        return outputs
