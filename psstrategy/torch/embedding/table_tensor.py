"""A table of rows in the role of a tensor.

An operation is run by the first of these that applies:

1. Its handler in `operations`, which needs only the stored rows or the indexed ones.
2. If the tables are bounded, PyTorch itself, on a view of all their rows.
3. Nothing: it raises, and names the alternatives.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.memory import require_row_memory
from psstrategy.torch.embedding.row_sources import RowSource
from psstrategy.torch.embedding.row_view import RowBuffer, RowView
from psstrategy.torch.embedding.table_state import TableRole, TableState
from psstrategy.torch.embedding.unsupported import make_operation_error, make_row_count_error

Handler = Callable[[Call], Any]
"""Returns the operation's result, or NotImplemented for arguments that it does not cover."""

_CPU = torch.device("cpu")
_HANDLER_PER_NAME: dict[str, Handler] = {}


def implements(*names: str) -> Callable[[Handler], Handler]:
    def register_handler(handler: Handler) -> Handler:
        _HANDLER_PER_NAME.update(dict.fromkeys(names, handler))
        return handler

    return register_handler


class TableTensor(torch.Tensor):
    """Has no storage. `prototype` is an empty tensor with the dtype and device of its rows."""

    table: TableState
    prototype: torch.Tensor

    def __new__(
        cls, table: TableState, prototype: torch.Tensor, requires_grad: bool = False
    ) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, (0, table.dim), dtype=torch.float32, device=_CPU, requires_grad=requires_grad
        )
        tensor.table, tensor.prototype = table, prototype
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> Any:
        call = Call.create(function, args, kwargs)
        if call.name.startswith("_foreach_"):
            return _run_per_tensor(call)
        if call.args and isinstance(call.args[0], TableTensor) and call.args[0].table.observer:
            call.args[0].table.observer(call)
        if call.is_in_place and isinstance(call.args[0], TableTensor):
            call.reject_write_to_leaf()
        handler = _HANDLER_PER_NAME.get(call.name)
        if handler and (result := handler(call)) is not NotImplemented:
            return result
        return _run_on_matrices(call)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached by the few functions that skip `__torch_function__`, such as `torch.tensor`."""
        raise make_operation_error(str(function), is_write=False)

    @property
    def is_differentiated(self) -> bool:
        return torch.is_grad_enabled() and self.requires_grad

    def ndimension(self) -> int:
        """`nn.init.orthogonal_` calls this first, and would then skip a table without rows."""
        if not self.table.has_row_count:
            error = make_row_count_error()
            error.add_note("If you called ndimension() yourself, use dim().")
            raise error
        return 2

    def convert_rows(self, rows: np.ndarray) -> torch.Tensor:
        """Return `rows` with this tensor's device and dtype."""
        tensor, prototype = torch.from_numpy(rows), self.prototype
        is_default = prototype.is_cpu and prototype.dtype is torch.float32
        return tensor if is_default else tensor.to(prototype)

    def track_rows(
        self,
        rows: torch.Tensor,
        ids: np.ndarray,
        padding_idx: int | None = None,
        scale_grad_by_freq: bool = False,
    ) -> torch.Tensor:
        """Return `rows`, which are those of `ids`, as a differentiable function of this tensor."""
        if self.is_differentiated:
            raise RuntimeError(
                "gradients cannot flow through a copy of an Embedding's weight: call detach() on "
                "the copy, or transform the Embedding's output"
            )
        return rows

    def view_rows(self, ids: np.ndarray) -> RowView:
        """Return a writable view of the rows of the distinct, flat `ids`."""
        values = self.prototype.new_empty(len(ids), self.table.dim)
        row_buffer = RowBuffer(self.table, ids, values)
        return RowView.create(self.track_rows(values, ids), row_buffer)

    def view_matrix(self) -> RowView:
        row_count = self.table.count_rows()
        with require_row_memory(row_count, self.table.dim):
            return self.view_rows(np.arange(row_count))

    def create_value(self, source: RowSource, prototype: torch.Tensor) -> "TableTensor":
        """Return an independent table of this one's size."""
        return TableTensor(
            TableState(source, self.table.num_embeddings, TableRole.VALUE), prototype
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        table = self.table
        row_count = "?" if table.num_embeddings is None else table.num_embeddings
        return (
            f"{type(self).__name__}(shape=({row_count}, {table.dim}), dtype={self.dtype}, "
            f"device='{self.device}', requires_grad={self.requires_grad})"
        )

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.table.num_embeddings is not None:
            return TableTensor(self.table, self.prototype).view_matrix().__reduce_ex__(protocol)
        table = TableState(self.table.take_snapshot(), None, TableRole.VALUE)
        return TableTensor, (table, self.prototype)


def list_table_tensors(call: Call) -> list[TableTensor]:
    return [tensor for tensor in call.list_tensors() if isinstance(tensor, TableTensor)]


def _run_on_matrices(call: Call) -> Any:
    tensors = list_table_tensors(call)
    if not tensors or any(tensor.table.num_embeddings is None for tensor in tensors):
        raise make_operation_error(call.name, is_write=bool(call.list_written_tensors()))
    views = {id(tensor): tensor.view_matrix() for tensor in tensors}
    result = call.map_tensors(lambda tensor: views.get(id(tensor), tensor)).run()
    return next((tensor for tensor in tensors if result is views[id(tensor)]), result)


def _run_per_tensor(call: Call) -> Any:
    """Run a `torch._foreach_*` function as one method call for each element of its lists."""
    name = call.name.removeprefix("_foreach_")
    function = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name, None)
    if function is None or not isinstance(call.args[0], tuple | list):
        return _run_on_matrices(call)
    results = []
    for index in range(len(call.args[0])):
        args = [arg[index] if isinstance(arg, tuple | list) else arg for arg in call.args]
        kwargs = {"value": args.pop()} if name.startswith("addc") and len(args) > 3 else {}
        results.append(function(*args, **kwargs, **call.kwargs))
    return results
