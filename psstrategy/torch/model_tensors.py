"""A model's tensors by table name, which must be the same in training and inference."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding import TableModule, TableWeight


class BufferReference(NamedTuple):
    """Modules may reassign their buffers, so `tensor` reads the attribute on each access."""

    module: torch.nn.Module
    attribute: str

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def is_storable(self) -> bool:
        tensor = self.tensor
        return tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.is_quantized

    def is_exact_in_float32(self) -> bool:
        """Whether finite float32 values represent it, unlike a mask of -inf or a 64-bit seed."""
        tensor = self.tensor
        if tensor.is_complex() or not self.is_storable():
            return False
        values = to_float32_array(tensor)
        return np.isfinite(values).all() and torch.from_numpy(values).to(tensor).equal(tensor)

    def assign_values(self, values: np.ndarray) -> None:
        tensor, source = self.tensor, torch.from_numpy(values)
        if tensor.is_complex():
            source = torch.view_as_complex(source)
        elif not tensor.is_floating_point():
            source = source.round() if source.is_floating_point() else source
        elif self.attribute == "running_var":  # Stale differences can overshoot.
            source = source.clamp(min=0)
        # An unchanged buffer is not written: it may be an expanded view, which is read-only.
        if not tensor.equal(source := source.to(tensor)):
            tensor.detach().copy_(source)


class ModelTensors:
    """A tied tensor appears once, under its first name."""

    def __init__(self, model: torch.nn.Module, prefix: str) -> None:
        self.parameters: dict[str, torch.nn.Parameter] = {}
        self.embeddings: dict[str, TableModule] = {}
        self.buffers: dict[str, BufferReference] = {}
        visited: set[torch.Tensor] = set()
        for path, module in iter_named_modules(model, prefix):
            for key, tensor in (module._parameters | module._buffers).items():
                if tensor is None or tensor in visited or key in module._non_persistent_buffers_set:
                    continue
                if isinstance(tensor, TableWeight) and not isinstance(module, TableModule):
                    continue  # It is tied to an embedding, which names the table.
                visited.add(tensor)
                name = f"{path}.{key}" if path else key
                _validate_tensor(name, tensor)
                if isinstance(tensor, TableWeight) and isinstance(module, TableModule):
                    self.embeddings[path or "embedding"] = module
                elif not (isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()):
                    self.buffers[name] = BufferReference(module, key)
                elif tensor.numel():
                    self.parameters[name] = tensor


def iter_named_modules(
    model: torch.nn.Module, prefix: str = ""
) -> Iterator[tuple[str, torch.nn.Module]]:
    """`named_modules`, with the same names whether or not `torch.compile` wraps a module."""
    for path, module in model.named_modules(prefix=prefix):
        yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module


def _validate_tensor(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name!r} is uninitialised: materialise its lazy or meta module first")
    if isinstance(tensor, torch.nn.Parameter) and (
        tensor.dtype == torch.float64 or tensor.is_complex()
    ):
        raise TypeError(
            f"parameter {name!r} is {tensor.dtype}, but the servers store float32: call "
            "model.float(), and store complex numbers as pairs of reals"
        )
