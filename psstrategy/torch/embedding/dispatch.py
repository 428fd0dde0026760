"""Classification of the functions that `__torch_function__` receives."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_IN_PLACE_OPERATORS = frozenset(
    f"__i{operator}__"
    for operator in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
)
_VALUE_PRESERVING_NAMES = frozenset(["requires_grad_", "detach_", "share_memory_"])


class Call(NamedTuple):
    """`name` is the function's. A property's is its own, followed by "=" for the setter."""

    function: Callable[..., Any]
    name: str
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def create(cls, function: Any, args: tuple, kwargs: dict[str, Any] | None) -> "Call":
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("__get__", "__set__"):
            descriptor = function.__self__
            suffix = "=" if name == "__set__" else ""
            name = getattr(descriptor, "fget", descriptor).__name__ + suffix
        if not args:
            args = tuple(kwargs.pop(key) for key in ("tensor", "input") if key in kwargs)
        return cls(function, name, args, kwargs)

    @property
    def is_initializer(self) -> bool:
        """Whether this is a function of `nn.init`, which disables gradients itself."""
        return getattr(self.function, "__module__", None) == "torch.nn.init"

    @property
    def is_in_place(self) -> bool:
        name = self.name
        return (
            (name.endswith("_") and not name.endswith("__") and name not in _VALUE_PRESERVING_NAMES)
            or name == "__setitem__"
            or name in _IN_PLACE_OPERATORS
            or bool(self.kwargs.get("inplace"))
        )

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def list_tensors(self) -> list[torch.Tensor]:
        return list(iter_tensors((self.args, self.kwargs)))

    def list_written_tensors(self) -> list[torch.Tensor]:
        return list(iter_tensors((self.args[:1] * self.is_in_place, self.kwargs.get("out"))))

    def map_tensors(self, convert: Callable[[Any], Any]) -> "Call":
        args, kwargs = map_tensors(convert, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)

    def reject_write_to_leaf(self) -> None:
        """Apply PyTorch's rule, which protects a parameter from writes that autograd misses."""
        if self.is_initializer or not torch.is_grad_enabled():
            return
        if any(tensor.requires_grad for tensor in self.list_written_tensors()):
            raise RuntimeError(
                f"{self.name} would modify an Embedding's weight, which requires grad: use "
                "torch.no_grad() or weight.data"
            )


def iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(convert, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return value
