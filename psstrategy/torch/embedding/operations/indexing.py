"""Operations on selected rows."""

import inspect
import numbers
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from psstrategy.ids import as_ids
from psstrategy.torch.embedding import lookups
from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.memory import require_row_memory
from psstrategy.torch.embedding.table_state import TableState
from psstrategy.torch.embedding.table_tensor import TableTensor, implements


def resolve_padding_idx(padding_idx: Any, num_embeddings: int | None) -> int | None:
    """A negative value counts from the end of a bounded table. In any other it is an id."""
    if padding_idx is None:
        return None
    padding_id = as_ids(padding_idx).item()
    if num_embeddings is None:
        return padding_id
    if not -num_embeddings <= padding_id < num_embeddings:
        raise ValueError(f"padding_idx={padding_id} must be within num_embeddings={num_embeddings}")
    return padding_id % num_embeddings


@implements("__getitem__")
def _get_rows(call: Call) -> Any:
    tensor, row_index, column_index = _split_index(call)
    if not isinstance(tensor, TableTensor):
        return NotImplemented
    if _selects_all(row_index) and not column_index:
        return tensor
    if (ids := _resolve_ids(tensor.table, row_index)) is None:
        return NotImplemented
    if isinstance(row_index, slice):
        view = tensor.view_rows(ids)
        return view[:, *column_index] if column_index else view
    if _is_integer(row_index):
        view = tensor.view_rows(ids.reshape(1))
        return view[0, *column_index] if column_index else view.select(0, 0)
    if not column_index:
        return lookups.embed_ids(tensor, ids)
    unique_ids, positions = _deduplicate_ids(ids)
    return lookups.embed_ids(tensor, unique_ids)[positions, *column_index]


@implements("__setitem__")
def _set_rows(call: Call) -> Any:
    (tensor, row_index, column_index), value = _split_index(call), call.args[2]
    if not isinstance(tensor, TableTensor):
        return NotImplemented
    if _selects_all(row_index) and not column_index:
        tensor.copy_(value)
        return None
    if (ids := _resolve_ids(tensor.table, row_index)) is None:
        return NotImplemented
    unique_ids, positions = _deduplicate_ids(ids)
    index = slice(None) if isinstance(row_index, slice) else positions
    view = tensor.view_rows(unique_ids)
    if column_index:
        view[index, *column_index] = value
    else:  # The old values are not read: an unwrapped table may not have them.
        rows = tensor.new_empty(view.shape)
        rows[index] = value
        view.copy_(rows)
    return None


@implements("index_select", "index_fill_", "index_copy_", "index_add_")
def _run_on_indexed_rows(call: Call) -> Any:
    tensor, *arguments = call.args
    options = dict(call.kwargs)
    dimension, raw_ids = (
        arguments.pop(0) if arguments else options.pop(key) for key in ("dim", "index")
    )
    if not isinstance(tensor, TableTensor) or dimension not in (0, -2):
        return NotImplemented
    ids = tensor.table.validate_ids(as_ids(raw_ids))
    if call.name == "index_select":
        return NotImplemented if options else lookups.embed_ids(tensor, ids.reshape(-1))
    if call.name == "index_add_":
        unique_ids, positions = _deduplicate_ids(ids)
        tensor.view_rows(unique_ids).index_add_(
            0, positions.to(tensor.device), *arguments, **options
        )
    else:
        tensor[ids.reshape(-1)] = (*arguments, *options.values())[0]
    return tensor


@implements("embedding", "embedding_bag")
def _embed(call: Call) -> Any:
    if call.function not in (F.embedding, F.embedding_bag):
        return NotImplemented
    bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    options, weight = bound.arguments, bound.arguments["weight"]
    lookups.reject_max_norm(options["max_norm"])
    padding_idx = resolve_padding_idx(options["padding_idx"], weight.table.num_embeddings)
    if call.function is F.embedding:
        return lookups.embed_ids(
            weight, options["input"], padding_idx, options["scale_grad_by_freq"]
        )
    lookups.reject_scaled_bag_gradient(options["scale_grad_by_freq"])
    names = "input", "offsets", "per_sample_weights", "mode", "include_last_offset"
    raw_ids, offsets, sample_weights, mode, include_last_offset = (options[name] for name in names)
    return lookups.embed_bags(
        weight, raw_ids, offsets, sample_weights, mode, include_last_offset, padding_idx
    )


def _split_index(call: Call) -> tuple[Any, Any, tuple]:
    """Return the indexed tensor, the index of its rows, and the indices of their columns."""
    tensor, index = call.args[:2]
    if not isinstance(index, tuple):
        return tensor, index, ()
    row_index, *column_index = index or (...,)
    return tensor, row_index, () if all(map(_selects_all, column_index)) else tuple(column_index)


def _selects_all(index: Any) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _is_integer(index: Any) -> bool:
    is_scalar_tensor = isinstance(index, torch.Tensor) and not index.dim()
    return is_scalar_tensor or isinstance(index, numbers.Integral)


def _is_id_index(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return not (isinstance(index, TableTensor) or index.dtype in (torch.bool, torch.uint8))
    is_array_like = isinstance(index, numbers.Integral | list | tuple | range | np.ndarray)
    return is_array_like and np.asarray(index).dtype != np.bool_


def _resolve_ids(table: TableState, row_index: Any) -> np.ndarray | None:
    """Return the ids that `row_index` selects, or None if it is a mask or needs a row count."""
    row_count = table.num_embeddings
    if isinstance(row_index, slice):
        start, stop, step = row_index.start or 0, row_index.stop, row_index.step or 1
        if row_count is not None:
            start, stop, step = row_index.indices(row_count)
        if stop is None or min(start, stop, step) < 0:
            return None
        with require_row_memory(len(range(start, stop, step)), table.dim):
            return np.arange(start, stop, step)
    if not _is_id_index(row_index):
        return None
    ids = as_ids(row_index).copy()
    if row_count is not None:
        ids[(ids < 0) & (ids >= -row_count)] += row_count
    elif isinstance(row_index, int) and row_index < 0:
        return None  # It probably counts from the end.
    return table.validate_ids(ids)


def _deduplicate_ids(ids: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
    """Return the ascending distinct ids, and the position of each of `ids` among them."""
    unique_ids, positions = np.unique(ids, return_inverse=True)
    return unique_ids, torch.from_numpy(positions.reshape(ids.shape))
