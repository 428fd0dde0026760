"""`F.embedding` and `F.embedding_bag` on a table."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from psstrategy.ids import as_ids
from psstrategy.tables import gather_rows
from psstrategy.torch.arrays import copy_ids
from psstrategy.torch.embedding.pooling import PooledFeature, pool_features
from psstrategy.torch.embedding.table_tensor import TableTensor
from psstrategy.torch.embedding.weight import TableWeight
from psstrategy.worker import UniqueRows


def embed_ids(
    weight: TableTensor,
    raw_ids: Any,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> torch.Tensor:
    if getattr(raw_ids, "is_nested", False):
        rows = embed_ids(weight, _get_jagged_values(raw_ids), padding_idx, scale_grad_by_freq)
        return torch.nested.nested_tensor_from_jagged(rows, raw_ids.offsets())
    return expand_rows(weight, *_look_up_rows(weight, raw_ids), padding_idx, scale_grad_by_freq)


def expand_rows(
    weight: TableTensor,
    ids: np.ndarray,
    unique_rows: UniqueRows,
    padding_idx: int | None,
    scale_grad_by_freq: bool = False,
) -> torch.Tensor:
    """Return a row for each of `ids`, as a differentiable function of `weight`."""
    rows = np.empty((*ids.shape, weight.table.dim), np.float32)
    gather_rows(*unique_rows, rows)
    return weight.track_rows(weight.convert_rows(rows), ids, padding_idx, scale_grad_by_freq)


def embed_bags(
    weight: TableTensor,
    raw_ids: Any,
    offsets: Any,
    per_sample_weights: torch.Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> torch.Tensor:
    if getattr(raw_ids, "is_nested", False):
        if offsets is not None or raw_ids.dim() != 2:
            raise ValueError("a nested input must have 2 dimensions, and offsets must be None")
        if per_sample_weights is not None:
            per_sample_weights = _get_jagged_values(per_sample_weights)
        raw_ids, offsets, include_last_offset = _get_jagged_values(raw_ids), raw_ids.offsets(), True
    ids, unique_rows = _look_up_rows(weight, raw_ids)
    has_kernel = mode == "sum" or (mode == "mean" and per_sample_weights is None)
    has_valid_weights = per_sample_weights is None or (
        per_sample_weights.shape == ids.shape and per_sample_weights.dtype == weight.prototype.dtype
    )
    if has_kernel and has_valid_weights and isinstance(weight, TableWeight):
        bag_offsets = _convert_offsets(ids, offsets, include_last_offset)
        if bag_offsets is not None:
            arguments = ids.ravel(), unique_rows, bag_offsets, mode == "mean", padding_idx
            factors = None if per_sample_weights is None else per_sample_weights.reshape(-1)
            return pool_features([PooledFeature(weight, *arguments)], factors)
    # PyTorch computes maxima, and reports invalid arguments.
    rows = expand_rows(weight, ids, unique_rows, padding_idx)
    indices, padding_index = np.arange(ids.size).reshape(ids.shape), None
    if padding_idx is not None and (is_padding := ids == padding_idx).any():
        indices[is_padding] = padding_index = int(is_padding.argmax())
    return F.embedding_bag(
        torch.from_numpy(indices).to(rows.device),
        rows.view(-1, weight.table.dim),
        None if offsets is None else torch.as_tensor(offsets, device=rows.device),
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_index,
    )


def reject_max_norm(max_norm: float | None) -> None:
    if max_norm is not None:
        raise ValueError(
            f"max_norm={max_norm} is not supported, because a lookup does not write to the "
            "servers: rescale the output instead, as in rows.renorm(norm_type, 0, max_norm)"
        )


def reject_scaled_bag_gradient(scale_grad_by_freq: bool) -> None:
    if scale_grad_by_freq:
        raise ValueError(
            "scale_grad_by_freq is not supported for bags: use an Embedding with "
            "scale_grad_by_freq=True, and pool its output"
        )


def reject_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "a trace would record this Embedding's rows as constants: trace a model that has an "
            "nn.Embedding with the rows of state_dict()"
        )


def _look_up_rows(weight: TableTensor, raw_ids: Any) -> tuple[np.ndarray, UniqueRows]:
    reject_tracing()
    ids = copy_ids(raw_ids)
    return ids, weight.table.look_up_rows(ids, raw_ids)


def _convert_offsets(ids: np.ndarray, raw_offsets: Any, has_last_offset: bool) -> np.ndarray | None:
    """Return each bag's start and the last one's end, or None unless the bags partition `ids`."""
    if raw_offsets is None:
        return np.arange(len(ids) + 1) * ids.shape[1] if ids.ndim == 2 else None
    starts = as_ids(raw_offsets, "offsets")
    if ids.ndim != 1 or starts.ndim != 1 or not len(starts):
        return None
    offsets = np.empty(len(starts) + (not has_last_offset), np.int64)
    offsets[-1], offsets[: len(starts)] = len(ids), starts
    is_partition = offsets[0] == 0 and offsets[-1] == len(ids)
    return offsets if is_partition and not np.count_nonzero(offsets[1:] < offsets[:-1]) else None


def _get_jagged_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.jagged or not tensor.is_contiguous():
        raise ValueError("a nested tensor must have layout=torch.jagged and be contiguous")
    return tensor.values()
