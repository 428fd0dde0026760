"""Tensors that stand where PyTorch returns a view of an embedding's weight."""

import copy
from typing import Any

import numpy as np
import torch

from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding.dispatch import Call, map_tensors
from psstrategy.torch.embedding.table_state import TableState

_NAMES_THAT_READ_NO_VALUES = frozenset(
    ["data", "detach", "select", "shape", "size", "dim", "numel", "dtype", "device", "is_meta"]
)
_NAMES_THAT_OVERWRITE = frozenset(["zero_", "fill_", "constant_", "copy_", "normal_", "uniform_"])


class RowBuffer:
    """A copy of some rows that follows its table, and writes changes back to it."""

    def __init__(self, table: TableState, ids: np.ndarray, values: torch.Tensor) -> None:
        self._table, self._ids = table, ids
        self._values = values.data  # Has its own version counter, so autograd allows a refresh.
        self._version: int | None = None

    def refresh_values(self) -> None:
        if self._version != self._table.version:
            self._values.copy_(torch.from_numpy(self._table.read_rows(self._ids)))
            self._version = self._table.version

    def write_back(self) -> None:
        self._table.write_rows(self._ids, to_float32_array(self._values))
        self._version = self._table.version

    def is_covered_by(self, view: torch.Tensor) -> bool:
        return view.numel() == self._values.numel()


class RowView(torch.Tensor):
    """An ordinary tensor, except that in-place operations reach the table through `row_buffer`.

    Without a buffer it is a snapshot, and rejects them, since they could not reach the table.
    Copies and pickles are plain tensors.
    """

    row_buffer: RowBuffer | None

    @classmethod
    def create(cls, values: torch.Tensor, row_buffer: RowBuffer | None) -> "RowView":
        view = values.as_subclass(cls)
        view.row_buffer = row_buffer
        return view

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, other_type) for other_type in types):
            return NotImplemented
        call = Call.create(function, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            views = [tensor for tensor in call.list_tensors() if isinstance(tensor, RowView)]
            written_views = [view for view in call.list_written_tensors() if isinstance(view, cls)]
            written_buffers = [view._get_writable_buffer(call) for view in written_views]
            if written_buffers:
                call.reject_write_to_leaf()
            for view in views:
                if view.row_buffer and view._is_read_by(call, len(views)):
                    view.row_buffer.refresh_values()
            result = call.run()
            for row_buffer in written_buffers:
                row_buffer.write_back()
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False  # A write through NumPy could not be detected.
            return map_tensors(lambda tensor: _wrap_alias(tensor, views), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._to_plain_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(self._to_plain_tensor())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._to_plain_tensor())

    def __format__(self, format_spec: str) -> str:
        return format(self._to_plain_tensor(), format_spec)

    def _to_plain_tensor(self) -> torch.Tensor:
        if self.row_buffer:
            self.row_buffer.refresh_values()
        with torch._C.DisableTorchFunctionSubclass():
            is_parameter = isinstance(self, torch.nn.Parameter)
            return (
                torch.nn.Parameter(self.detach(), self.requires_grad)
                if is_parameter
                else self.detach()
            )

    def _get_writable_buffer(self, call: Call) -> RowBuffer:
        if self.row_buffer is None:
            raise RuntimeError(
                f"{call.name} cannot change an Embedding through its state_dict(), which holds a "
                "copy of the rows: clone() the tensor and pass the result to load_state_dict, or "
                "apply the operation to the tensors of parameters()"
            )
        return self.row_buffer

    def _is_read_by(self, call: Call, view_count: int) -> bool:
        """Rows are read only when needed, since an unwrapped table may not have them yet."""
        if call.name in _NAMES_THAT_OVERWRITE and view_count == 1 and call.args[0] is self:
            return not (self.row_buffer and self.row_buffer.is_covered_by(self))
        return call.name not in _NAMES_THAT_READ_NO_VALUES


def _wrap_alias(tensor: torch.Tensor, views: list[RowView]) -> torch.Tensor:
    if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
        for view in views:
            if tensor.untyped_storage() is view.untyped_storage():
                return RowView.create(tensor, view.row_buffer)
    return tensor
