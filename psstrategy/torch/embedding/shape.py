"""The shape of a table that has no `num_embeddings`."""

import math
from typing import Any, NoReturn, Self

from psstrategy.torch.embedding.unsupported import make_row_count_error


class UndefinedRowCount:
    """Raises when used, not when read: `kaiming_normal_` reads the row count but needs none."""

    def __repr__(self) -> str:
        return "?"

    def __mul__(self, factor: Any) -> Self:
        return self

    def _raise_error(self, *_: Any) -> NoReturn:
        raise make_row_count_error()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise make_row_count_error()

    __rmul__ = __mul__
    __index__ = __int__ = __float__ = __bool__ = __neg__ = _raise_error
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_error
    __add__ = __radd__ = __sub__ = __rsub__ = __pow__ = __rpow__ = _raise_error
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _raise_error


class TableShape(tuple[int, int]):
    """(stored rows, dim), for logging and counting. `shape[0]` is not a vocabulary size."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return (UndefinedRowCount(), super().__getitem__(1))[index]

    def __contains__(self, length: object) -> bool:
        """`nn.init` skips a tensor if `0 in shape`, but a table without stored rows has values."""
        return length == self[1]

    def numel(self) -> int:
        return math.prod(self)
