"""The ids to delete, and which of them have been found."""

import numpy as np


class IdSet:
    def __init__(self, ids: np.ndarray) -> None:
        """`ids` must not be empty."""
        self._sorted_ids = np.unique(ids)
        self._has_row = np.zeros(len(self._sorted_ids), bool)

    def __len__(self) -> int:
        return len(self._sorted_ids)

    def contains(self, ids: np.ndarray) -> np.ndarray:
        return self._sorted_ids.take(self._sorted_ids.searchsorted(ids), mode="clip") == ids

    def record_rows(self, ids: np.ndarray) -> None:
        """Record that `ids`, which are in this set, have a stored row."""
        self._has_row[self._sorted_ids.searchsorted(ids)] = True

    def count_ids_with_rows(self) -> int:
        return int(self._has_row.sum())
