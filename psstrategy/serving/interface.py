"""What a reader offers, whether its rows are in this process or on servers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.errors import JobError
from psstrategy.tables import SparseSpec


class VersionExpiredError(JobError):
    """The servers no longer keep the version that a caller has pinned."""


@dataclass(frozen=True, eq=False)
class ModelVersion(ABC):
    """The model of one checkpoint. It never changes, and any number of threads may use it."""

    version_id: int
    """Equal in all readers of this checkpoint. A deletion of rows changes it."""
    checkpoint_name: str
    step: int
    publish_time: float
    """In Unix seconds."""
    sparse_specs: Mapping[str, SparseSpec]

    @property
    @abstractmethod
    def dense(self) -> Mapping[str, np.ndarray]:
        """The dense tables by name, as read-only arrays."""

    @abstractmethod
    def lookup_many(self, ids_per_table: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Return each table's rows, of shape `ids.shape + (dim,)`."""

    @abstractmethod
    def list_ids(self, name: str) -> np.ndarray:
        """Return ascending ids that include every id with a stored row."""

    def lookup(self, name: str, ids: ArrayLike) -> np.ndarray:
        """An id without a stored row gets its initial row, as in training."""
        return self.lookup_many({name: ids})[name]

    def get_sparse_spec(self, name: str) -> SparseSpec:
        if name not in self.sparse_specs:
            raise ValueError(
                f"{self.checkpoint_name} has no sparse table {name!r}; it has "
                f"{sorted(self.sparse_specs)[:20]}"
            )
        return self.sparse_specs[name]


class Reader(ABC):
    """Each call shows one checkpoint. For several calls on the same one, use `get_version`."""

    @abstractmethod
    def get_version(self) -> ModelVersion:
        """Return the latest version."""

    @abstractmethod
    def refresh(self) -> bool:
        """Move to the latest checkpoint, and return whether that is another one."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def dense(self) -> Mapping[str, np.ndarray]:
        return self.get_version().dense

    @property
    def step(self) -> int:
        return self.get_version().step

    @property
    def lag_seconds(self) -> float:
        """The time since the shown checkpoint was published."""
        return max(time.time() - self.get_version().publish_time, 0.0)

    def lookup(self, name: str, ids: ArrayLike) -> np.ndarray:
        """Return rows of shape `ids.shape + (dim,)`. An unseen id gets its initial row."""
        return self.lookup_many({name: ids})[name]

    def lookup_many(self, ids_per_table: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """`lookup` for several tables, from one checkpoint."""
        return self.get_version().lookup_many(ids_per_table)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
