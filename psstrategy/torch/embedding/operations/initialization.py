"""Operations that set the distribution of all rows."""

import math
from typing import Any, NoReturn

import torch

from psstrategy.tables import Initializer
from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.row_sources import LocalRows
from psstrategy.torch.embedding.table_state import TableState
from psstrategy.torch.embedding.table_tensor import TableTensor, implements
from psstrategy.torch.embedding.unsupported import make_operation_error

_CONSTANT_PER_FACTORY = {"empty_like": 0.0, "zeros_like": 0.0, "ones_like": 1.0}


def replace_all_rows(call: Call, rows: LocalRows) -> Any:
    """Finish the in-place `call`, unless it would change the initializer of a declared table."""
    tensor = call.args[0]
    table: TableState = tensor.table
    if table.attached_source and not rows.initial_rows.is_close(table.initial_rows):
        if table.num_embeddings is not None:
            return NotImplemented
        raise make_operation_error(f"After the model is wrapped, {call.name}", is_write=True)
    table.replace_source(rows)
    return tensor


def _initialize(call: Call, initializer: Initializer) -> Any:
    initial_rows = call.args[0].table.draw_initial_rows(initializer)
    return replace_all_rows(call, LocalRows.create_empty(initial_rows))


def _get_number(call: Call, index: int, names: tuple[str, ...], default: float = 0.0) -> float:
    if index < len(call.args):
        return float(call.args[index])
    return float(next((call.kwargs[name] for name in names if name in call.kwargs), default))


@implements("normal_")
def _initialize_normal(call: Call) -> Any:
    mean, std = _get_number(call, 1, ("mean",)), _get_number(call, 2, ("std",), 1.0)
    return _initialize(call, Initializer.normal(mean, std))


@implements("uniform_")
def _initialize_uniform(call: Call) -> Any:
    low, high = _get_number(call, 1, ("a", "from")), _get_number(call, 2, ("b", "to"), 1.0)
    return _initialize(call, Initializer.uniform(low, high))


@implements("zero_", "fill_", "constant_")
def _initialize_constant(call: Call) -> Any:
    return _initialize(call, Initializer.constant(_get_number(call, 1, ("val", "value"))))


@implements("kaiming_uniform_")
def _initialize_kaiming_uniform(call: Call) -> Any:
    options = call.kwargs
    fan = call.args[0].size({"fan_in": 1, "fan_out": 0}[options["mode"].lower()])
    bound = torch.nn.init.calculate_gain(options["nonlinearity"], options["a"]) * math.sqrt(3 / fan)
    return _initialize(call, Initializer.uniform(-bound, bound))


@implements(*_CONSTANT_PER_FACTORY, "full_like", "rand_like", "randn_like")
def _create_similar_table(call: Call) -> TableTensor:
    tensor = call.args[0]
    prototype = call.function(tensor.prototype, *call.args[1:], **call.kwargs).detach()
    value = _get_number(call, 1, ("fill_value",), _CONSTANT_PER_FACTORY.get(call.name, 0.0))
    rows = LocalRows.create_empty(InitialRows(tensor.table.dim, value))
    result = tensor.create_value(rows, prototype)
    if call.name.startswith("rand"):
        return result.normal_() if call.name == "randn_like" else result.uniform_()
    return result


def compute_inverse_erf(initial_rows: InitialRows) -> InitialRows | None:
    """`erfinv` of uniform values is a truncated normal, as in timm's and PyTorch 2.5's sampler."""
    if initial_rows.variates.distribution != "uniform":
        return None
    low, high = torch.tensor(initial_rows.bounds, dtype=torch.float64).erfinv().tolist()
    initializer = Initializer.truncated_normal(0, math.sqrt(0.5), low, high)
    return InitialRows.from_initializer(initial_rows.dim, initializer, initial_rows.stream)


class TailMask:
    """Marks the values of a newly drawn normal table that are below `low` or above `high`.

    It supports only the rejection sampling of `nn.init.trunc_normal_`, which redraws them with
    `torch.where` until `any()` is false. The first redraw returns the limit of that loop.
    """

    def __init__(self, initial_rows: InitialRows, low: float, high: float) -> None:
        self._initial_rows, self._low, self._high = initial_rows, low, high

    def __or__(self, other: Any) -> "TailMask":
        if not isinstance(other, TailMask) or other._initial_rows is not self._initial_rows:
            raise make_operation_error("A comparison", is_write=False)
        low, high = max(self._low, other._low), min(self._high, other._high)
        return TailMask(self._initial_rows, low, high)

    def any(self) -> bool:
        low, high = self._initial_rows.bounds
        tolerance = 1e-9 * abs(self._initial_rows.scale)
        return low < self._low - tolerance or high > self._high + tolerance

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise make_operation_error(f"{name} of a comparison", is_write=False)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> TableTensor:
        if function is torch.where and [type(arg) for arg in args[:2]] == [cls, TableTensor]:
            mask, redrawn, original = args
            rows, redrawn_rows = mask._initial_rows, redrawn.table.initial_rows
            is_same_draw = isinstance(original, TableTensor) and original.table.initial_rows is rows
            if is_same_draw and redrawn_rows.to_initializer() == rows.to_initializer():
                bounds = mask._low, mask._high
                initializer = Initializer.truncated_normal(rows.offset, rows.scale, *bounds)
                rows = InitialRows.from_initializer(rows.dim, initializer, rows.stream)
                return original.create_value(LocalRows.create_empty(rows), original.prototype)
        raise make_operation_error(f"{function.__name__} with a comparison", is_write=False)


def create_tail_mask(call: Call) -> TailMask | None:
    """Return the result of `call` if it compares a newly drawn normal table with a number."""
    if call.name not in ("lt", "gt", "__lt__", "__gt__") or len(call.args) != 2:
        return None
    tensor, bound = call.args
    if not (isinstance(tensor, TableTensor) and isinstance(bound, float)):
        return None
    table, initial_rows = tensor.table, tensor.table.initial_rows
    is_newly_drawn = initial_rows.scale > 0 and initial_rows.stream.key is None
    if is_newly_drawn and initial_rows.variates.distribution == "normal" and not table.count_rows():
        low, high = (bound, math.inf) if "lt" in call.name else (-math.inf, bound)
        return TailMask(initial_rows, low, high)
    return None
