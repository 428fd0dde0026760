"""The collections in PyTorch operators, and their inputs and outputs for `torch.export`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from psstrategy.torch.embedding import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from psstrategy.torch.embedding.table_collections import FeatureSpec


class _FeatureRows(NamedTuple):
    feature: FeatureSpec
    ids: torch.Tensor
    rows: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None


class NativeCollection(torch.nn.Module):
    """Each module of `tables` maps ids to rows."""

    def __init__(self, tables: dict[str, torch.nn.Module], features: Sequence[FeatureSpec]):
        super().__init__()
        self.tables, self._features = torch.nn.ModuleList(tables.values()), list(features)
        self._index_per_table = {name: index for index, name in enumerate(tables)}

    def forward(self, features: Any) -> Any:
        return {
            feature.output_name: JaggedTensor(rows, lengths)
            for feature, _, rows, lengths, _ in self._look_up_features(features, False)
        }

    def _look_up_features(self, features: Any, is_weighted: bool) -> Iterator[_FeatureRows]:
        keys = list(features.keys())
        lengths = features.lengths().long().view(len(keys), -1)
        id_counts = lengths.sum(1).tolist()
        ids_per_key = features.values().split(id_counts)
        weights_per_key = features.weights().split(id_counts) if is_weighted else [None] * len(keys)
        for feature in self._features:
            index = keys.index(feature.key)
            rows = self.tables[self._index_per_table[feature.table_name]](ids_per_key[index])
            yield _FeatureRows(
                feature, ids_per_key[index], rows, lengths[index], weights_per_key[index]
            )


class NativeBagCollection(NativeCollection):
    def __init__(
        self,
        tables: dict[str, torch.nn.Module],
        features: Sequence[FeatureSpec],
        is_weighted: bool | None,
    ) -> None:
        super().__init__(tables, features)
        self._is_weighted = is_weighted

    def forward(self, features: Any) -> KeyedTensor:
        if self._is_weighted is None and features.weights_or_none() is not None:
            raise ValueError("the KeyedJaggedTensor has weights, but is_weighted was not passed")
        pooled = list(map(_pool_rows, self._look_up_features(features, bool(self._is_weighted))))
        names = [feature.output_name for feature in self._features]
        return KeyedTensor(names, [rows.shape[1] for rows in pooled], torch.cat(pooled, 1))


def _pool_rows(feature_rows: _FeatureRows) -> torch.Tensor:
    feature, ids, rows, lengths, weights = feature_rows
    weights = rows.new_ones(ids.shape) if weights is None else weights.to(rows.dtype)
    if feature.padding_idx is not None:
        weights = weights * (ids != feature.padding_idx)
    bag_indices = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    sums = rows.new_zeros(lengths.shape[0], rows.shape[1])
    sums = sums.index_add(0, bag_indices, rows * weights.unsqueeze(1))
    if not feature.is_mean:
        return sums
    counts = rows.new_zeros(lengths.shape).index_add(0, bag_indices, weights)
    return sums / counts.clamp(min=1).unsqueeze(1)


def _register_container(container_type: type) -> None:
    """Its tensors are the leaves, and its other attributes must be equal in every call."""

    def flatten_with_keys(container: Any) -> tuple[list[tuple[Any, Any]], list[Any]]:
        tensors = {k: v for k, v in vars(container).items() if isinstance(v, torch.Tensor)}
        constants = {k: v for k, v in vars(container).items() if k not in tensors}
        return [(pytree.GetAttrKey(k), v) for k, v in tensors.items()], [list(tensors), constants]

    def flatten(container: Any) -> tuple[list[Any], list[Any]]:
        leaves, context = flatten_with_keys(container)
        return [tensor for _, tensor in leaves], context

    def unflatten(tensors: Any, context: Any) -> Any:
        container: Any = object.__new__(container_type)
        vars(container).update(zip(context[0], tensors, strict=True), **context[1])
        return container

    pytree.register_pytree_node(
        container_type,
        flatten,
        unflatten,
        serialized_type_name=f"psstrategy.torch.{container_type.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


for _container_type in (JaggedTensor, KeyedJaggedTensor, KeyedTensor):
    _register_container(_container_type)
