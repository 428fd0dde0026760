"""Detects a script that clips one worker's gradient, where one process would clip the mean.

A modified gradient proves nothing, since scaling by a constant commutes with the mean. So in a few
steps, each gradient is replaced by an alias that reports the operations on it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from psstrategy.torch.embedding import TableWeight
from psstrategy.torch.embedding.dispatch import Call

_NORM_NAMES = frozenset({"norm", "linalg_norm", "linalg_vector_norm", "pow", "__pow__", "square"})
_SCALING_NAMES = frozenset({"mul_", "div_", "__imul__", "__itruediv__", "__idiv__"})
_CLAMPING_NAMES = frozenset({"clamp_", "clip_", "clamp_min_", "clamp_max_"})
_ALIASING_NAMES = frozenset({"data", "detach"})


class ClippingDetector:
    """Clipping is clamping a gradient in place, or scaling it after a norm was computed."""

    def __init__(self) -> None:
        self._hook_per_tensor: dict[torch.Tensor, RemovableHandle | None] = {}
        self._has_computed_norm = self._has_clipped = False

    def start_observing(self, tensors: Iterable[torch.Tensor]) -> None:
        self._has_computed_norm = self._has_clipped = False
        for tensor in tensors:
            if isinstance(tensor, TableWeight):
                tensor.accumulator.observer = self.record_call
                self._hook_per_tensor[tensor] = None
            elif tensor.requires_grad and tensor not in self._hook_per_tensor:
                hook = tensor.register_post_accumulate_grad_hook(self._observe_gradient)
                self._hook_per_tensor[tensor] = hook

    def stop_observing(self) -> bool:
        """Return whether a gradient was clipped since `start_observing`."""
        if not self._hook_per_tensor:
            return False
        for tensor, hook in self._hook_per_tensor.items():
            if hook:
                hook.remove()
            if isinstance(tensor, TableWeight):
                tensor.accumulator.observer = None
            elif isinstance(tensor.grad, _ObservedGradient):
                tensor.grad = tensor.grad.as_subclass(torch.Tensor)
        self._hook_per_tensor = {}
        return self._has_clipped

    def record_call(self, call: Call) -> None:
        name = call.name.removeprefix("_foreach_")
        if name in _NORM_NAMES:
            self._has_computed_norm = True
        elif name in _SCALING_NAMES and self._has_computed_norm:
            factor = call.args[-1]
            self._has_clipped |= not isinstance(factor, torch.Tensor) or factor.numel() == 1
        elif name in _CLAMPING_NAMES:
            self._has_clipped = True

    def _observe_gradient(self, tensor: torch.Tensor) -> None:
        self._has_computed_norm = False
        gradient = tensor.grad
        if type(gradient) is torch.Tensor and not (gradient.is_sparse or gradient.requires_grad):
            tensor.grad = _ObservedGradient.create(gradient, self)


class _ObservedGradient(torch.Tensor):
    """Results of operations are plain tensors, except for aliases."""

    detector: ClippingDetector

    @classmethod
    def create(cls, gradient: torch.Tensor, detector: ClippingDetector) -> torch.Tensor:
        observed_gradient = gradient.as_subclass(cls)
        observed_gradient.detector = detector
        return observed_gradient

    @classmethod
    def __torch_function__(
        cls, function: Any, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, other_type) for other_type in types):
            return NotImplemented  # An Embedding's gradient handles the call.
        call = Call.create(function, args, kwargs)
        detector = next(item.detector for item in call.list_tensors() if isinstance(item, cls))
        with torch._C.DisableTorchFunctionSubclass():
            detector.record_call(call)
            result = function(*args, **(kwargs or {}))
            return cls.create(result, detector) if call.name in _ALIASING_NAMES else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()
