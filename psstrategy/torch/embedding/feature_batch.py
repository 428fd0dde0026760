"""A validated copy of a `KeyedJaggedTensor`, which may be psstrategy's or TorchRec's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from psstrategy.ids import as_ids
from psstrategy.torch.arrays import copy_ids


def is_keyed_jagged(value: Any) -> bool:
    return hasattr(value, "variable_stride_per_key")


class FeatureBatch:
    """The script may overwrite its tensors before the push, so the ids are copied."""

    def __init__(self, features: Any) -> None:
        if not is_keyed_jagged(features):
            raise TypeError(f"features must be a KeyedJaggedTensor, not {type(features).__name__}")
        if features.variable_stride_per_key():
            raise ValueError("KeyedJaggedTensor: all features must have the same batch size")
        keys, lengths = features.keys(), as_ids(features.lengths(), "KeyedJaggedTensor.lengths")
        self._index_per_key = {key: index for index, key in enumerate(keys)}
        if len(self._index_per_key) != len(keys) or not keys:
            raise ValueError(f"KeyedJaggedTensor: keys must be distinct and not empty: {keys}")
        if lengths.ndim != 1 or len(lengths) % len(keys) or lengths.min(initial=0) < 0:
            raise ValueError(
                f"KeyedJaggedTensor: lengths must have a non-negative entry per key and sample, "
                f"but has shape {lengths.shape} and minimum {lengths.min(initial=0)} for "
                f"{len(keys)} keys"
            )
        self._ids, self._sample_count = copy_ids(features.values()), len(lengths) // len(keys)
        self._offsets = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=self._offsets[1:])
        self.weights: torch.Tensor | None = features.weights_or_none()
        expected_shape = (self._offsets[-1].item(),)
        for name, array in ("values", self._ids), ("weights", self.weights):
            if array is not None and array.shape != expected_shape:
                raise ValueError(
                    f"KeyedJaggedTensor: {name} has shape {tuple(array.shape)}, but the lengths "
                    f"add up to {expected_shape[0]}"
                )
        self._key_offsets = self._offsets[np.arange(len(keys) + 1) * self._sample_count].tolist()

    def __contains__(self, key: str) -> bool:
        return key in self._index_per_key

    def get_feature(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the feature's ids, and its samples' offsets among the ids of all features."""
        if (index := self._index_per_key.get(key)) is None:
            raise KeyError(f"feature {key!r} is not among the keys {list(self._index_per_key)}")
        start = index * self._sample_count
        ids = self._ids[self._key_offsets[index] : self._key_offsets[index + 1]]
        return ids, self._offsets[start : start + self._sample_count + 1]

    def concatenate_ids(self, keys: Sequence[str]) -> np.ndarray:
        arrays = [self.get_feature(key)[0] for key in keys]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
