"""Elementwise operations on tables and scalars, as in clipping, rescaling and averaging.

The operation runs on the stored rows. It is supported if its result for all other ids is again an
`InitialRows`, which is found by running it on probe values.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.operations.initialization import (
    compute_inverse_erf,
    create_tail_mask,
    replace_all_rows,
)
from psstrategy.torch.embedding.row_sources import LocalRows
from psstrategy.torch.embedding.table_tensor import TableTensor, implements, list_table_tensors

_LINEAR_NAMES = ("add", "sub", "rsub", "subtract", "neg", "negative", "lerp")
_PRODUCT_NAMES = ("mul", "multiply")
_LINEAR_IN_FIRST_NAMES = ("div", "truediv", "divide", "true_divide", "addcmul", "addcdiv")
_MONOTONIC_NAMES = (
    *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "relu", "nan_to_num"),
    *("isnan", "isinf", "isfinite", "lt", "le", "gt", "ge"),
)
_OTHER_NAMES = ("abs", "pow", "square", "sqrt", "sign", "erfinv", "eq", "ne", "or", "and", "invert")
_BASE_NAME_PER_NAME = {
    pattern.format(name): name
    for name in (
        *(*_LINEAR_NAMES, *_PRODUCT_NAMES, *_LINEAR_IN_FIRST_NAMES),
        *(*_MONOTONIC_NAMES, *_OTHER_NAMES),
    )
    for pattern in ("{}", "{}_", "__{}__", "__i{}__")
} | {"__radd__": "add", "__rmul__": "mul"}


@implements(*_BASE_NAME_PER_NAME)
def _run_elementwise(call: Call) -> Any:
    tensors = list_table_tensors(call)
    if not _has_supported_operands(call, tensors):
        return NotImplemented
    first = tensors[0]
    is_differentiated = any(tensor.is_differentiated for tensor in tensors)
    is_random = not all(tensor.table.initial_rows.is_constant for tensor in tensors)
    if first.table.num_embeddings is not None and (
        is_differentiated or (is_random and not call.is_in_place)
    ):
        return NotImplemented  # A matrix is the more useful result.
    if (tail_mask := create_tail_mask(call)) is not None:
        return tail_mask
    if (initial_rows := _compute_initial_rows(call, tensors)) is None:
        return NotImplemented
    snapshots = {id(tensor): tensor.table.take_snapshot() for tensor in tensors}
    ids = functools.reduce(_compute_id_union, (snapshot.ids for snapshot in snapshots.values()))

    def read_values(tensor: TableTensor) -> torch.Tensor:
        rows = snapshots[id(tensor)]
        return torch.from_numpy(np.array(rows.values) if rows.ids is ids else rows.read_rows(ids))

    values = _run_on_values(call, read_values)
    rows = LocalRows(ids, to_float32_array(values), initial_rows)
    if call.is_in_place:
        return replace_all_rows(call, rows)
    prototype = first.prototype if values.is_floating_point() else first.prototype.to(values.dtype)
    result = first.create_value(rows, prototype)
    return result.requires_grad_(is_differentiated and values.is_floating_point())


def _has_supported_operands(call: Call, tensors: list[TableTensor]) -> bool:
    """Whether the operands are scalars and tables of one size."""
    if call.kwargs.get("out") is not None or call.kwargs.get("rounding_mode"):
        return False
    if call.is_in_place and not isinstance(call.args[0], TableTensor):
        return False
    sizes = {(tensor.table.num_embeddings, tensor.table.dim) for tensor in tensors}
    return len(sizes) == 1 and all(
        isinstance(tensor, TableTensor)
        or (tensor.numel() == 1 and not (tensor.requires_grad and torch.is_grad_enabled()))
        for tensor in call.list_tensors()
    )


def _run_on_values(call: Call, get_values: Any) -> torch.Tensor:
    """Run `call` on the CPU, with each table replaced by the tensor `get_values(table)`."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, TableTensor):
            return tensor.detach().cpu().reshape(())
        values = get_values(tensor)
        return values if tensor.prototype.is_floating_point() else values.to(tensor.dtype)

    return call.map_tensors(convert).run()


def _compute_initial_rows(call: Call, tensors: list[TableTensor]) -> InitialRows | None:
    name = _BASE_NAME_PER_NAME[call.name]
    random_tensors = [tensor for tensor in tensors if not tensor.table.initial_rows.is_constant]
    reference = (random_tensors or tensors)[0].table.initial_rows

    def evaluate_at(variates: tuple[float, ...]) -> list[float]:
        def get_values(tensor: TableTensor) -> torch.Tensor:
            rows = tensor.table.initial_rows
            values = [rows.offset + rows.scale * variate for variate in variates]
            return torch.tensor(values, dtype=torch.float64, device="cpu")

        return _run_on_values(call, get_values).double().tolist()

    if not random_tensors:
        return InitialRows(reference.dim, evaluate_at((0,))[0])
    if not all(reference.has_same_variates(other.table.initial_rows) for other in random_tensors):
        return None
    is_unary = len(random_tensors) == 1
    if (
        (name in _LINEAR_NAMES and not (name == "lerp" and len(tensors) > 2))
        or (name in _PRODUCT_NAMES and is_unary)
        or (name in _LINEAR_IN_FIRST_NAMES and is_unary and call.args[0] is random_tensors[0])
    ):
        offset, shifted = evaluate_at((0, 1))
        return dataclasses.replace(reference, offset=offset, scale=shifted - offset)
    if name in _MONOTONIC_NAMES and is_unary:
        low, high = sorted(evaluate_at(reference.variates.variate_bounds))
        if low == high:
            return InitialRows(reference.dim, low)
        if np.allclose((low, high), reference.bounds, rtol=0, atol=1e-6 * abs(reference.scale)):
            return reference
    return compute_inverse_erf(reference) if name == "erfinv" else None


def _compute_id_union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first if first is second else np.union1d(first, second)


@implements("_amp_foreach_non_finite_check_and_unscale_")
def _unscale_gradients(call: Call) -> None:
    """The operation of `GradScaler`."""
    gradients, *other_args = call.args
    for gradient in gradients:
        if isinstance(gradient, TableTensor):
            rows = gradient.table.take_snapshot()
            values = gradient.convert_rows(rows.values.copy())
            call.function([values], *other_args)
            initial_rows = rows.initial_rows
            gradient.table.replace_source(
                LocalRows(rows.ids, to_float32_array(values), initial_rows)
            )
        else:
            call.function([gradient], *other_args)


@implements("equal")
def _compare_tables(call: Call) -> Any:
    tensors = list_table_tensors(call)
    if len(tensors) != 2 or tensors[0].table.num_embeddings is not None:
        return NotImplemented
    first, second = (tensor.table.take_snapshot() for tensor in tensors)
    if first.initial_rows.dim != second.initial_rows.dim:
        return False
    if not first.initial_rows.is_close(second.initial_rows):
        return False
    ids = _compute_id_union(first.ids, second.ids)
    return np.array_equal(first.read_rows(ids), second.read_rows(ids))
