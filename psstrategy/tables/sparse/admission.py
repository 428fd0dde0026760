"""Occurrence counts of the ids that have no row yet, in bounded memory.

Counts are keyed by the full id, so no id is admitted early. There are two generations. When the
current one is full it replaces the previous one, from which a count is carried over only if its id
occurs again. A count therefore survives at least `GENERATION_CAPACITY` other unadmitted ids.
"""

from collections.abc import Callable, Mapping

import numpy as np

from psstrategy import kernels
from psstrategy.tables.allocation import allocate_zeros

GENERATION_CAPACITY = 640_000
_UNREACHABLE_THRESHOLD = 2**62


class _CounterTable:
    """The counts of one generation, in the layout of `kernels.count_occurrences`."""

    def __init__(self) -> None:
        self.pairs = np.empty(0, np.int64)
        self.reset(64)

    def reset(self, pair_count: int) -> None:
        if len(self.pairs) == 2 * pair_count:
            self.pairs.fill(0)
        else:
            self.pairs = allocate_zeros(2 * pair_count, np.int64)
        self._max_id_count = min(pair_count * 5 // 8, GENERATION_CAPACITY)
        self._free_capacity = np.array([self._max_id_count], np.int64)

    def add_counts(
        self, previous_pairs: np.ndarray, ids: np.ndarray, counts: np.ndarray, threshold: int
    ) -> np.ndarray:
        """Whether each id reached `threshold`. If the table fills up, only a prefix of `ids`."""
        while self._free_capacity[0] < len(ids) and self._max_id_count < GENERATION_CAPACITY:
            stored_ids, stored_counts = self.export_counts()
            self.reset(len(self.pairs))  # Doubles the number of pairs.
            self.load_counts(stored_ids, stored_counts)
        is_admitted = np.empty(len(ids), np.uint8)
        processed_count = kernels.count_occurrences(
            self.pairs, previous_pairs, self._free_capacity, ids, counts, threshold, is_admitted
        )
        return is_admitted[:processed_count].view(bool)

    def erase_counts(self, ids: np.ndarray) -> None:
        self._free_capacity[0] += kernels.erase_counts(self.pairs, ids)

    def export_counts(self) -> tuple[np.ndarray, np.ndarray]:
        id_indices = np.flatnonzero(self.pairs[1::2] != 0) * 2
        return self.pairs[id_indices], self.pairs[id_indices + 1] - 1

    def load_counts(self, ids: np.ndarray, counts: np.ndarray) -> None:
        self.add_counts(np.zeros(2, np.int64), ids, counts, _UNREACHABLE_THRESHOLD)


class AdmissionFilter:
    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._current, self._previous = _CounterTable(), _CounterTable()

    @property
    def nbytes(self) -> int:
        return self._current.pairs.nbytes + self._previous.pairs.nbytes

    def admit_ids(self, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Add `counts`, and return a mask of the ids that reach the threshold. Those reset to 0."""
        is_admitted = self._current.add_counts(self._previous.pairs, ids, counts, self._threshold)
        while (start := len(is_admitted)) < len(ids):
            self._previous, self._current = self._current, self._previous
            self._current.reset(len(self._previous.pairs) // 2)
            remaining_mask = self._current.add_counts(
                self._previous.pairs, ids[start:], counts[start:], self._threshold
            )
            is_admitted = np.concatenate([is_admitted, remaining_mask])
        return is_admitted

    def erase_counts(self, ids: np.ndarray) -> None:
        self._current.erase_counts(ids)
        self._previous.erase_counts(ids)

    def export_counts(self) -> dict[str, np.ndarray]:
        arrays = {}
        for prefix, generation in self._get_generations().items():
            arrays[f"{prefix}_ids"], arrays[f"{prefix}_counts"] = generation.export_counts()
        return arrays

    def load_counts(
        self, arrays: Mapping[str, np.ndarray], is_owned: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Add the exported counts of the ids that `is_owned` selects, up to the capacity."""
        for prefix, generation in self._get_generations().items():
            ids = np.asarray(arrays[f"{prefix}_ids"], np.int64)
            counts = np.asarray(arrays[f"{prefix}_counts"], np.int64)
            if ids.shape != counts.shape:
                raise ValueError(f"admission counts have {len(ids)} ids but {len(counts)} counts")
            owned_mask = is_owned(ids)
            generation.load_counts(ids[owned_mask], counts[owned_mask])

    def _get_generations(self) -> dict[str, _CounterTable]:
        """The keys are part of the checkpoint format."""
        return {"recent": self._current, "older": self._previous}
