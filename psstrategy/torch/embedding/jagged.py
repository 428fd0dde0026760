"""The inputs and outputs of the collections, with the names and methods of TorchRec's."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch

from psstrategy.torch.arrays import copy_ids


class JaggedTensor:
    """A list of variable length per sample. Pass its `lengths`, or `offsets` that start at 0."""

    def __init__(
        self,
        values: Any,
        lengths: Any = None,
        *,
        weights: Any = None,
        offsets: Any = None,
    ) -> None:
        if (lengths is None) == (offsets is None):
            raise ValueError(f"{type(self).__name__}: pass either lengths or offsets")
        self._values = _convert_to_tensor(values)
        self._weights = None if weights is None else torch.as_tensor(weights)
        if lengths is None:
            if (offsets := _convert_to_tensor(offsets))[:1].tolist() != [0]:
                raise ValueError(f"{type(self).__name__}: offsets must start with 0")
            lengths = offsets.diff()
        self._lengths = _convert_to_tensor(lengths)

    def values(self) -> torch.Tensor:
        return self._values

    def lengths(self) -> torch.Tensor:
        return self._lengths

    def offsets(self) -> torch.Tensor:
        return torch.cat([self._lengths.new_zeros(1), self._lengths.cumsum(0)])

    def weights_or_none(self) -> torch.Tensor | None:
        return self._weights

    def weights(self) -> torch.Tensor:
        if self._weights is None:
            raise ValueError(f"this {type(self).__name__} has no weights")
        return self._weights

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        result = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(result, name, value.to(device, non_blocking=non_blocking))
        return result

    def to_dense(self) -> list[torch.Tensor]:
        """Return the values of each list."""
        return list(self._values.split(self._lengths.tolist()))


class KeyedJaggedTensor(JaggedTensor):
    """A list of ids per feature and sample, ordered by feature and then by sample.

    `KeyedJaggedTensor(["a", "b"], [1, 2, 3, 4], [2, 0, 1, 1])` has two samples. Feature "a" has the
    lists [1, 2] and [], and feature "b" has [3] and [4].
    """

    def __init__(
        self,
        keys: Sequence[str],
        values: Any,
        lengths: Any = None,
        *,
        weights: Any = None,
        offsets: Any = None,
    ) -> None:
        super().__init__(values, lengths, weights=weights, offsets=offsets)
        self._keys = list(keys)

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        """Return the number of samples."""
        return len(self._lengths) // max(len(self._keys), 1)

    def variable_stride_per_key(self) -> bool:
        return False

    def to_dict(self) -> dict[str, JaggedTensor]:
        lengths = self._lengths.view(len(self._keys), self.stride())
        bounds = itertools.pairwise([0, *lengths.sum(1).cumsum(0).tolist()])
        return {
            key: JaggedTensor(
                self._values[start:stop],
                key_lengths,
                weights=None if self._weights is None else self._weights[start:stop],
            )
            for key, key_lengths, (start, stop) in zip(self._keys, lengths, bounds, strict=True)
        }

    def __getitem__(self, key: str) -> JaggedTensor:
        return self.to_dict()[key]


class KeyedTensor:
    """The pooled rows of several features, side by side in one matrix."""

    def __init__(self, keys: list[str], length_per_key: list[int], values: torch.Tensor) -> None:
        self._keys, self._length_per_key, self._values = keys, length_per_key, values

    def keys(self) -> list[str]:
        return self._keys

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def values(self) -> torch.Tensor:
        """Return the matrix, of shape [sample count, sum of dims]."""
        return self._values

    def to_dict(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._keys, self._values.split(self._length_per_key, 1), strict=True))

    def __getitem__(self, key: str) -> torch.Tensor:
        if key not in self._keys:
            raise KeyError(f"{key!r} is not among the features {self._keys}")
        index = self._keys.index(key)
        return self._values.narrow(
            1, sum(self._length_per_key[:index]), self._length_per_key[index]
        )


def _convert_to_tensor(values: Any) -> torch.Tensor:
    """`torch.as_tensor` would reject ids from 2**63 up, and make an empty list float."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(copy_ids(values))
