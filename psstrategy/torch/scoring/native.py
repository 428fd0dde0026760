"""`convert_to_native`: a copy of a model that has its rows inside, and only PyTorch operators."""

import copy
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from psstrategy.torch.embedding import Embedding, EmbeddingBag, TableModule, TableWeight
from psstrategy.torch.embedding.memory import require_row_memory
from psstrategy.torch.embedding.table_collections import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    TableCollection,
)
from psstrategy.torch.inference import Model
from psstrategy.torch.scoring.attachment import pin_version_if_attached
from psstrategy.torch.scoring.initializer import InitialRowGenerator
from psstrategy.torch.scoring.native_collections import NativeBagCollection, NativeCollection

_CONVERTIBLE_TYPES = (Embedding, EmbeddingBag, EmbeddingCollection, EmbeddingBagCollection)


def convert_to_native(model: Model) -> Model:
    """Return a frozen copy of `model` in eval mode, which `torch.export.export` accepts.

    An embedding with `num_embeddings` becomes PyTorch's module. Any other gets its stored rows, and
    computes the initial rows of other ids.
    """
    with pin_version_if_attached(model):
        return copy.deepcopy(model, _convert_modules(model)).requires_grad_(False).eval()


def _convert_modules(model: torch.nn.Module) -> dict[int, Any]:
    """Return the replacement of each embedding, collection and table weight, by its `id`."""
    replacements: dict[int, Any] = {}
    for name, module in model.named_modules():
        if not isinstance(module, TableModule | TableCollection):
            continue
        if type(module).forward not in [module_type.forward for module_type in _CONVERTIBLE_TYPES]:
            raise TypeError(
                f"convert_to_native: {name!r} is a {type(module).__name__}, which overrides an "
                "embedding's forward: make the embedding a submodule of that class instead"
            )
        if isinstance(module, TableCollection):
            continue
        if id(module.weight) not in replacements:
            replacements[id(module.weight)] = _convert_weight(module.weight)
        replacements[id(module)] = _convert_module(module, replacements[id(module.weight)])
    for module in model.modules():
        if isinstance(module, TableCollection):
            replacements[id(module)] = _convert_collection(module, replacements)
    return replacements


class SortedRows(torch.nn.Module):
    """Rows for any int64 id, found by binary search in `ids`."""

    ids: torch.Tensor

    def __init__(self, weight: TableWeight) -> None:
        super().__init__()
        snapshot = weight.table.take_snapshot()
        # The largest id is always stored, so that every search ends at a row.
        ids = np.union1d(snapshot.ids, [np.iinfo(np.int64).max])
        self.values = torch.nn.Parameter(weight.convert_rows(snapshot.read_rows(ids)), False)
        self.register_buffer("ids", torch.from_numpy(ids).to(self.values.device))
        initial_rows = snapshot.initial_rows
        self.generator = InitialRowGenerator(initial_rows.to_initializer(), initial_rows.dim)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        ids = input.long().contiguous()
        indices = torch.searchsorted(self.ids, ids)
        is_stored = (self.ids[indices] == ids).unsqueeze(-1)
        initial_rows = self.generator(ids).to(self.values.dtype)
        return torch.where(is_stored, F.embedding(indices, self.values), initial_rows)


class SortedRowBags(torch.nn.Module):
    """`nn.EmbeddingBag`'s forward on `SortedRows`."""

    def __init__(self, rows: SortedRows, module: EmbeddingBag) -> None:
        super().__init__()
        self.rows, self.mode, self.padding_idx = rows, module.mode, module.padding_idx
        self.include_last_offset = module.include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        ids = input.reshape(-1)
        indices = torch.arange(ids.shape[0], device=input.device).reshape(input.shape)

        def pool_rows(rows: torch.Tensor, mode: str) -> torch.Tensor:
            return F.embedding_bag(
                indices,
                rows,
                offsets,
                mode=mode,
                per_sample_weights=per_sample_weights,
                include_last_offset=self.include_last_offset,
            )

        rows = self.rows(ids)
        if self.padding_idx is None:
            return pool_rows(rows, self.mode)
        # The `padding_idx` argument of `embedding_bag` would make an exported batch size constant.
        is_padding = (ids == self.padding_idx).unsqueeze(1)
        if self.mode == "max":
            return pool_rows(rows.masked_fill(is_padding, -math.inf), "max").nan_to_num(neginf=0)
        sums = pool_rows(rows.masked_fill(is_padding, 0), "sum")
        if self.mode == "sum":
            return sums
        return sums / pool_rows((~is_padding).to(rows.dtype), "sum").clamp(min=1)


def _convert_weight(weight: TableWeight) -> torch.nn.Parameter | SortedRows:
    if (row_count := weight.table.num_embeddings) is None:
        return SortedRows(weight)
    with require_row_memory(row_count, weight.table.dim):
        rows = weight.table.take_snapshot().read_rows(np.arange(row_count))
    return torch.nn.Parameter(weight.convert_rows(rows), False)


def _convert_module(module: TableModule, rows: torch.nn.Parameter | SortedRows) -> torch.nn.Module:
    if isinstance(rows, SortedRows):
        return SortedRowBags(rows, module) if isinstance(module, EmbeddingBag) else rows
    options: dict[str, Any] = {"padding_idx": module.padding_idx, "device": "meta"}
    native: torch.nn.Module
    if isinstance(module, EmbeddingBag):
        options |= {"mode": module.mode, "include_last_offset": module.include_last_offset}
        native = torch.nn.EmbeddingBag(len(rows), rows.shape[1], **options)
    else:
        native = torch.nn.Embedding(len(rows), rows.shape[1], **options)
    native.weight = rows
    return native


def _convert_collection(
    collection: TableCollection, replacements: dict[int, Any]
) -> NativeCollection:
    tables: dict[str, torch.nn.Module] = {}
    for name, module in collection.get_table_modules().items():
        rows = replacements[id(module.weight)]
        tables[name] = (
            rows if isinstance(rows, SortedRows) else torch.nn.Embedding.from_pretrained(rows)
        )
    if isinstance(collection, EmbeddingBagCollection):
        return NativeBagCollection(tables, collection.list_features(), collection.is_weighted)
    return NativeCollection(tables, collection.list_features())
