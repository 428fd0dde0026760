"""The values of the ids that have no stored row, as a function that a worker can evaluate."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from psstrategy.optim import SGD
from psstrategy.tables import Initializer, SparseShard, SparseSpec


@dataclass(eq=False)
class RandomStream:
    """One draw of variates for all ids. The copies of a table share it, so their rows agree.

    All workers and resumed jobs must use the same `key`, so it is derived from the table's name
    when the model is wrapped. Until then only a stream with a `provisional_key` can be read, and
    the rows of those `early_ids` must later be stored.
    """

    key: int | None = None
    provisional_key: int | None = None
    early_ids: list[np.ndarray] = field(default_factory=list)

    def list_early_ids(self) -> np.ndarray:
        self.early_ids = [np.unique(np.concatenate([np.empty(0, np.int64), *self.early_ids]))]
        return self.early_ids[0]


@dataclass(frozen=True, eq=False)
class InitialRows:
    """`offset + scale * variate`, where `variates` has offset 0 and scale 1."""

    dim: int
    offset: float = 0.0
    scale: float = 0.0
    variates: Initializer = field(default_factory=Initializer.normal)
    stream: RandomStream = field(default_factory=RandomStream)

    @classmethod
    def from_initializer(
        cls, dim: int, initializer: Initializer, stream: RandomStream | None = None
    ) -> Self:
        """`stream` is used unless `initializer` has a `stream_key`."""
        variates = dataclasses.replace(initializer, offset=0, scale=1, stream_key=None)
        if stream is None or initializer.stream_key is not None:
            stream = RandomStream(initializer.stream_key)
        return cls(dim, initializer.offset, initializer.scale, variates, stream)

    @property
    def is_constant(self) -> bool:
        return self.scale == 0

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = sorted(self.offset + self.scale * z for z in self.variates.variate_bounds)
        return low, high

    def to_initializer(self) -> Initializer:
        if self.is_constant:
            return Initializer.constant(self.offset)
        return self._make_initializer(self.stream.key)

    def has_same_variates(self, other: "InitialRows") -> bool:
        has_same_key = self.stream.key is not None and self.stream.key == other.stream.key
        return self.variates == other.variates and (has_same_key or self.stream is other.stream)

    def is_close(self, other: "InitialRows") -> bool:
        """Whether the values are equal, except for the rounding that averaging accumulates."""
        tolerance = 1e-6 * (abs(self.offset) + abs(self.scale))
        return (
            math.isclose(self.offset, other.offset, abs_tol=tolerance)
            and math.isclose(self.scale, other.scale, abs_tol=tolerance)
            and (self.is_constant or self.has_same_variates(other))
        )

    def generate_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return a row for each of the flat `ids`."""
        stream = self.stream
        if self.is_constant or not len(ids):
            return np.full((len(ids), self.dim), self.offset, np.float32)
        if stream.key is not None:
            rows = _generate_rows(self._make_initializer(stream.key), self.dim, ids)
            if stream.early_ids and (is_early := np.isin(ids, stream.list_early_ids())).any():
                rows[is_early] = self._generate_provisional_rows(ids[is_early])
            return rows
        if stream.provisional_key is None:
            raise RuntimeError(
                f"id {ids[0]} has no row yet, because initial values depend on the table's name: "
                "first pass this Embedding's model to DistributedOptimizer, or load its rows with "
                "load_state_dict or psstrategy.torch.load_export"
            )
        stream.early_ids.append(ids.copy())
        return self._generate_provisional_rows(ids)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _generate_provisional_rows(self, ids: np.ndarray) -> np.ndarray:
        return _generate_rows(self._make_initializer(self.stream.provisional_key), self.dim, ids)

    def _make_initializer(self, stream_key: int | None) -> Initializer:
        return dataclasses.replace(
            self.variates, offset=self.offset, scale=self.scale, stream_key=stream_key
        )


def _generate_rows(initializer: Initializer, dim: int, ids: np.ndarray) -> np.ndarray:
    rows = np.empty((len(ids), dim), np.float32)
    _get_empty_shard(initializer, dim).lookup(ids, rows)
    return rows


@functools.lru_cache(maxsize=256)
def _get_empty_shard(initializer: Initializer, dim: int) -> SparseShard:
    layout = SGD().get_state_layout()
    return SparseShard(SparseSpec("initial rows", dim, layout, initializer=initializer))
