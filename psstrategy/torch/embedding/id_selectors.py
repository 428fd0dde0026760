"""Selectors that locate the ids of an embedding lookup in a model's inputs."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from psstrategy.torch.arrays import to_float32_array

_MAX_SEQUENCE_LENGTH = 1024  # A longer list holds samples, not features.
_MAX_NESTING_DEPTH = 4
_MAX_CANDIDATE_COUNT = 64


class IdSelector(NamedTuple):
    """The tensor at `path`, sliced by `array_index`, with `trailing_shape` after axis 0."""

    path: Hashable
    array_index: tuple[Any, ...]
    trailing_shape: tuple[int, ...] | None


class IdSources:
    """The tensors of one forward pass by path. Each is copied to the CPU at most once."""

    def __init__(self, inputs: Any = ()) -> None:
        self._inputs = inputs
        self._input_tensors: dict[Hashable, Any] | None = None
        self._arrays: dict[Hashable, np.ndarray] = {}
        self.computed_tensors: dict[Hashable, Any] = {}
        """Ids that the model computed and has looked up, which later lookups may slice too."""

    def select_ids(self, selector: IdSelector) -> np.ndarray | None:
        """Return the predicted ids, or None if `selector` does not apply to these tensors."""
        try:
            ids = self._get_array(selector.path)[selector.array_index]
            if selector.trailing_shape is not None:
                ids = ids.reshape(len(ids), *selector.trailing_shape)
        except (LookupError, ValueError, TypeError):
            return None
        if ids.dtype.kind == "f":
            ids = np.nan_to_num(ids).clip(-(2.0**62), 2.0**62)
        return ids.astype(np.int64, order="C")

    def find_selector(self, ids: np.ndarray) -> IdSelector | None:
        """Search for a tensor, or a row or column range of one, that equals `ids`."""
        if not (ids.ndim and ids.size):
            return None
        for path, tensor in self._get_tensors().items():
            if ids.shape[0] not in tuple(tensor.shape)[:2]:
                continue
            for selector in _iter_candidate_selectors(path, self._get_array(path), ids):
                if np.array_equal(self.select_ids(selector), ids):  # type: ignore[arg-type]
                    return selector
        return None

    def _get_tensors(self) -> dict[Hashable, Any]:
        if self._input_tensors is None:
            self._input_tensors = dict(_iter_leaf_arrays(self._inputs, ()))
        return self._input_tensors | self.computed_tensors

    def _get_array(self, path: Hashable) -> np.ndarray:
        if path not in self._arrays:
            tensor = self._get_tensors()[path]
            if isinstance(tensor, torch.Tensor):
                is_float = tensor.is_floating_point()
                tensor = to_float32_array(tensor) if is_float else tensor.numpy(force=True)
            self._arrays[path] = tensor
        return self._arrays[path]


def is_real_array(value: Any) -> bool:
    """Whether `value` is a dense tensor or array of real numbers, so ids can be sliced from it."""
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not (value.is_complex() or value.is_nested)
    return isinstance(value, np.ndarray) and value.dtype.kind in "iuf"


def _iter_leaf_arrays(value: Any, path: tuple) -> Iterator[tuple[Hashable, Any]]:
    if is_real_array(value):
        yield path, value
        return
    children: Any = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, tuple | list) and len(value) <= _MAX_SEQUENCE_LENGTH:
        children = enumerate(value)
    elif hasattr(value, "__dataclass_fields__"):
        children = [(key, getattr(value, key, None)) for key in value.__dataclass_fields__]
    for key, child in children if len(path) < _MAX_NESTING_DEPTH else ():
        yield from _iter_leaf_arrays(child, (*path, key))


def _iter_candidate_selectors(
    path: Hashable, array: np.ndarray, ids: np.ndarray
) -> Iterator[IdSelector]:
    all_rows, first_id, trailing_shape = slice(None), ids.flat[0], ids.shape[1:]
    if array.shape == ids.shape:
        yield IdSelector(path, (), None)
    elif array.size == ids.size:
        yield IdSelector(path, (), trailing_shape)
    elif array.ndim > 1 and array.size:
        first_values = array.reshape(*array.shape[:2], -1)[:, :, 0]
        columns = np.flatnonzero(first_values[0] == first_id)
        for column in columns[:_MAX_CANDIDATE_COUNT].tolist():
            if array.ndim == ids.ndim + 1:
                yield IdSelector(path, (all_rows, column), None)
            elif array.ndim == ids.ndim:
                yield IdSelector(path, (all_rows, slice(column, column + trailing_shape[0])), None)
        if array.shape[1:] == ids.shape:
            rows = np.flatnonzero(first_values[:, 0] == first_id)
            for row in rows[:_MAX_CANDIDATE_COUNT].tolist():
                yield IdSelector(path, (row,), None)
