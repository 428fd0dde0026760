"""Where a table's rows come from. Ids are int64 and rows are float32."""

import abc
import functools
from typing import Any, Self

import numpy as np
import torch

from psstrategy.optim import SGD
from psstrategy.tables import SparseShard, SparseSpec, deduplicate_ids
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.worker import UniqueRows


class RowSource(abc.ABC):
    """Some stored rows, and `initial_rows` for every other id."""

    initial_rows: InitialRows

    @abc.abstractmethod
    def count_rows(self) -> int:
        """Return the number of stored rows."""

    @abc.abstractmethod
    def take_snapshot(self) -> "LocalRows":
        """Return the current rows, which later changes do not affect."""

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return the current rows in a new array of shape `ids.shape + (dim,)`."""
        return self.take_snapshot().read_rows(ids)

    def look_up_rows(self, ids: np.ndarray, raw_ids: Any) -> UniqueRows:
        """Read rows for a forward pass, which passed `raw_ids`. They may be prefetched."""
        unique_ids, inverse, _, _ = deduplicate_ids(ids, 1)
        return UniqueRows(self.read_rows(unique_ids), inverse)


class LocalRows(RowSource):
    """Rows in this process, for distinct `ids` in any order. The arrays are never modified."""

    def __init__(self, ids: np.ndarray, values: np.ndarray, initial_rows: InitialRows) -> None:
        self.ids, self.values, self.initial_rows = ids, values, initial_rows

    @classmethod
    def create_empty(cls, initial_rows: InitialRows) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, initial_rows.dim), np.float32), initial_rows)

    def count_rows(self) -> int:
        return len(self.ids)

    def take_snapshot(self) -> Self:
        return self

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        flat_ids, dim = ids.ravel(), self.initial_rows.dim
        if not len(self.ids):
            return self.initial_rows.generate_rows(flat_ids).reshape(*ids.shape, dim)
        sorted_ids, order = self._sorted_index
        indices = np.searchsorted(sorted_ids, flat_ids).clip(max=len(sorted_ids) - 1)
        is_missing = sorted_ids[indices] != flat_ids
        rows = np.asarray(self.values).take(indices if order is None else order[indices], axis=0)
        rows[is_missing] = self.initial_rows.generate_rows(flat_ids[is_missing])
        return rows.reshape(*ids.shape, dim)

    def with_rows(self, ids: np.ndarray, values: np.ndarray) -> "LocalRows":
        """Return a copy in which the distinct `ids` have `values`."""
        is_kept = ~np.isin(self.ids, ids)
        all_ids = np.concatenate([self.ids[is_kept], ids])
        all_values = np.empty((len(all_ids), self.initial_rows.dim), np.float32)
        kept_count = len(all_ids) - len(ids)
        self.values.take(np.flatnonzero(is_kept), 0, all_values[:kept_count], mode="clip")
        all_values[kept_count:] = values
        return LocalRows(all_ids, all_values, self.initial_rows)

    def __reduce__(self) -> Any:
        # torch.save streams tensors to the file, but would encode arrays as text in memory.
        tensors = (
            torch.from_numpy(np.require(array, None, "W")) for array in (self.ids, self.values)
        )
        return _rebuild_local_rows, (*tensors, self.initial_rows)

    @functools.cached_property
    def _sorted_index(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The ascending ids, and their indices in `ids` unless they are the same array."""
        if (self.ids[1:] > self.ids[:-1]).all():
            return self.ids, None
        order = self.ids.argsort()
        return self.ids[order], order


class EditedRows(RowSource):
    """Rows written over those of `base`, in time proportional to their number."""

    def __init__(self, base: RowSource) -> None:
        self.base, self.initial_rows = base, base.initial_rows
        layout = SGD().get_state_layout()
        self._edits = SparseShard(SparseSpec("edits", base.initial_rows.dim, layout, init_std=0))

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        self._edits.write_rows(ids, values)

    def list_edited_ids(self) -> np.ndarray:
        return self._edits.list_ids()

    def count_rows(self) -> int:
        return self.take_snapshot().count_rows()

    def take_snapshot(self) -> LocalRows:
        ids = self.list_edited_ids()
        return self.base.take_snapshot().with_rows(ids, self.read_rows(ids))

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        flat_ids, dim = ids.ravel(), self.initial_rows.dim
        rows = np.empty((len(flat_ids), dim), np.float32)
        self._edits.lookup(flat_ids, rows)
        if (is_unedited := ~self._edits.contains(flat_ids)).any():
            rows[is_unedited] = self.base.read_rows(flat_ids[is_unedited])
        return rows.reshape(*ids.shape, dim)


def _rebuild_local_rows(
    ids: torch.Tensor, values: torch.Tensor, initial_rows: InitialRows
) -> LocalRows:
    return LocalRows(ids.numpy(force=True), values.numpy(force=True), initial_rows)
