"""Replacement of all of a table's rows by those of another table or a matrix."""

import weakref
from typing import Any

import numpy as np
import torch

from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.table_state import TableRole
from psstrategy.torch.embedding.table_tensor import TableTensor, implements
from psstrategy.torch.embedding.weight import TableWeight


def copy_rows(target: TableTensor, value: torch.Tensor) -> None:
    """Row `i` of a matrix goes to id `i`. All other stored rows are removed."""
    table = target.table
    if isinstance(value, TableTensor) and value.table.dim == table.dim:
        if value.table is not table:
            rows = value.table.take_snapshot()
            table.validate_ids(rows.ids)
            table.replace_source(rows)
        return
    row_count = table.num_embeddings
    is_matrix = value.dim() == 2 and value.shape[1] == table.dim
    if not (is_matrix and len(value) and row_count in (None, len(value))):
        raise RuntimeError(
            f"size mismatch: an Embedding's weight takes a matrix of shape "
            f"({row_count or 'row_count'}, {table.dim}), not {tuple(value.shape)}. Load a "
            "state_dict() with load_state_dict, and set a distribution with init_std= or nn.init"
        )
    table.replace_with_matrix(np.array(to_float32_array(value), order="C"))


@implements("copy_")
def _copy(call: Call) -> Any:
    target, value = call.args[:2]
    if not isinstance(target, TableTensor):
        return NotImplemented
    if not isinstance(value, TableTensor):
        value = torch.as_tensor(value)
        if value.numel() == 1:
            return target.fill_(value.item())
        if value.shape in ((target.table.dim,), (1, target.table.dim)):
            return NotImplemented  # It would be broadcast to all ids.
    copy_rows(target, value)
    return target


@implements("data=")
def _set_data(call: Call) -> None:
    target, value = call.args
    if isinstance(value, TableTensor):
        if value.table.role is TableRole.WEIGHT and value.table is not target.table:
            raise RuntimeError(
                "two Embedding weights cannot share memory: tie them with "
                "`second.weight = first.weight`, or copy with `second.weight.data.copy_(...)`"
            )
    elif isinstance(target, TableWeight):
        target.assigned_storage = weakref.ref(value.untyped_storage())
    copy_rows(target, value)
    target.prototype = value.new_empty(0, target.table.dim)
