"""The parameter of an embedding, and its node in the autograd graph."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.gradient import (
    GradientAccumulator,
    GradientTerm,
    reject_differentiable_gradient,
)
from psstrategy.torch.embedding.row_sources import LocalRows
from psstrategy.torch.embedding.table_state import TableRole, TableState
from psstrategy.torch.embedding.table_tensor import TableTensor, implements


class _Lookup(NamedTuple):
    accumulator: GradientAccumulator
    lookup_index: int
    ids: np.ndarray
    padding_idx: int | None
    scale_grad_by_freq: bool


class TableWeight(TableTensor, torch.nn.Parameter):
    """Gives its table a parameter group, a device, a dtype, `requires_grad` and `grad`."""

    is_grouped_implicitly = False
    assigned_storage: "weakref.ref[torch.UntypedStorage] | None" = None
    """The memory of a tensor that was assigned to this weight, which PyTorch would share."""
    _has_backward_hook = False

    def __init__(self, table: TableState, prototype: torch.Tensor, requires_grad: bool = False):
        self.accumulator = GradientAccumulator(table.dim, table.num_embeddings)

    @classmethod
    def from_rows(
        cls,
        rows: LocalRows,
        num_embeddings: int | None,
        prototype: torch.Tensor,
        requires_grad: bool,
    ) -> Self:
        return cls(TableState(rows, num_embeddings, TableRole.WEIGHT), prototype, requires_grad)

    @property
    def grad(self) -> torch.Tensor | None:
        return self.accumulator.get_tensor(self.prototype)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.accumulator.clear()
        else:
            self.accumulator.assign(value, self.prototype)

    @grad.deleter
    def grad(self) -> None:
        self.accumulator.clear()

    _grad = grad

    @property
    def has_gradient(self) -> bool:
        return self.accumulator.has_gradient

    def sum_gradient_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct ids of the gradient, and the sum for each."""
        rows = self.accumulator.sum_rows()
        return rows.ids, rows.values

    def track_rows(
        self,
        rows: torch.Tensor,
        ids: np.ndarray,
        padding_idx: int | None = None,
        scale_grad_by_freq: bool = False,
    ) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return rows
        lookup_index = self.accumulator.allocate_lookup_index()
        lookup = _Lookup(self.accumulator, lookup_index, ids, padding_idx, scale_grad_by_freq)
        return _LookupFunction.apply(self, (lookup, rows))

    def register_hook(self, hook: Callable[[Any], Any]) -> RemovableHandle:
        return self._add_hook(self.accumulator.hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], Any]) -> RemovableHandle:
        return self._add_hook(self.accumulator.post_accumulate_hooks, hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = self.__reduce_ex__(0)
        return memo.setdefault(id(self), rebuild(*arguments))

    def __reduce_ex__(self, protocol: Any) -> Any:
        table = self.table
        arguments = table.take_snapshot(), table.num_embeddings, self.prototype, self.requires_grad
        return type(self).from_rows, arguments

    def _add_hook(
        self, hooks: OrderedDict[int, Callable[[Any], Any]], hook: Callable[[Any], Any]
    ) -> RemovableHandle:
        if not (self._has_backward_hook and self.requires_grad):
            weight_reference = weakref.ref(self)

            def finish_backward(_: None) -> None:
                if (weight := weight_reference()) is not None:
                    weight.accumulator.finish_backward(weight)

            # Autograd calls this after all the lookups. It raises if the weight is frozen.
            with torch._C.DisableTorchFunctionSubclass():
                torch.Tensor.register_hook(self, finish_backward)
            self._has_backward_hook = True
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle


class _LookupFunction(torch.autograd.Function):
    """Passes the gradient to the weight's accumulator, since autograd can hold only matrices."""

    @staticmethod
    def forward(ctx: Any, _: TableWeight, arguments: tuple[_Lookup, torch.Tensor]) -> torch.Tensor:
        ctx.lookup, rows = arguments
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        accumulator, lookup_index, ids, padding_idx, scale_grad_by_freq = ctx.lookup
        reject_differentiable_gradient(gradient)
        # Both branches copy: the caller of backward(gradient) may overwrite that tensor later.
        if padding_idx is None:
            values = gradient.clone(memory_format=torch.contiguous_format)
        else:
            indices = np.flatnonzero(ids != padding_idx)
            ids, values = ids.take(indices), gradient.reshape(-1, gradient.shape[-1])
            values = values.index_select(0, torch.from_numpy(indices).to(values.device))
        if scale_grad_by_freq:
            _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
            values /= torch.from_numpy(counts[inverse].reshape(*ids.shape, 1)).to(values.device)
        accumulator.add_term(GradientTerm.from_rows(lookup_index, ids, values))
        return None, None


@implements("grad")
def _compute_gradients(call: Call) -> Any:
    """`torch.autograd.grad`, which accumulates nothing, or the `grad` of a tensor that has none."""
    if len(call.args) == 1:
        return None
    outputs, inputs = call.args
    weights = {tensor for tensor in inputs if isinstance(tensor, TableWeight)}
    if not weights:
        return NotImplemented
    edges = [_replace_with_gradient_edge(tensor) for tensor in inputs]
    options: dict[str, Any] = call.kwargs | {"allow_unused": True, "materialize_grads": False}
    with contextlib.ExitStack() as stack:
        for weight in weights:
            stack.enter_context(weight.accumulator.capture())
        results = zip(inputs, torch.autograd.grad(outputs, edges, **options), strict=True)
        gradients = [tensor.grad if tensor in weights else result for tensor, result in results]
    for index, gradient in enumerate(gradients):
        if gradient is None and call.kwargs["materialize_grads"]:
            gradients[index] = torch.zeros_like(inputs[index])
        elif gradient is None and not call.kwargs["allow_unused"]:
            raise RuntimeError(f"inputs[{index}] was not used in the graph: set allow_unused=True")
    return tuple(gradients)


@implements("backward")
def _run_backward(call: Call) -> Any:
    """`torch.autograd.backward` with a weight among its `inputs`."""
    inputs = call.kwargs.get("inputs") or ()
    if not any(isinstance(tensor, TableWeight) for tensor in inputs):
        return NotImplemented
    edges = [_replace_with_gradient_edge(tensor) for tensor in inputs]
    return call._replace(kwargs=call.kwargs | {"inputs": edges}).run()


def _replace_with_gradient_edge(weight: Any) -> Any:
    """Return a weight's node in the graph, which autograd accepts in its place. Others are kept."""
    if not isinstance(weight, TableWeight):
        return weight
    if not weight.requires_grad:
        raise RuntimeError("an Embedding's weight in inputs does not require grad")
    with torch.enable_grad():
        rows = weight.track_rows(torch.empty(0), np.empty(0, np.int64))
    assert rows.grad_fn is not None
    return GradientEdge(*rows.grad_fn.next_functions[0])  # type: ignore[arg-type]
