"""Batching of the embedding lookups of one forward pass into one round trip.

Modules request rows sequentially. But a model makes the same lookups in each pass, on the same
slices of its inputs, so the first lookup also fetches the predicted ids of the later ones. Those
rows are used only if the ids match: a misprediction costs time and never changes a result.
"""

import functools
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from psstrategy.torch.embedding.id_selectors import IdSelector, IdSources, is_real_array
from psstrategy.torch.embedding.server_rows import RowReader
from psstrategy.worker import Job, SparseTable, UniqueRows

# A script that calls its embeddings directly and never steps makes one unbounded pass.
_MAX_LOOKUP_COUNT = 1024
_MAX_COMPUTED_SOURCE_COUNT = 32


@dataclass(slots=True)
class _LookupHistory:
    """What earlier passes showed about the lookup at one index of a pass."""

    table: SparseTable
    selector: IdSelector | None = None
    miss_count: int = 0


class SpeculativeLookupBatcher:
    """Reads rows for a model's embeddings. It is also the model's forward pre-hook."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._histories: list[_LookupHistory] = []
        self._lookup_index = 0
        self.start_pass()

    @torch.compiler.disable
    def __call__(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._job:
            self._job.begin_phase("compute")
        self.start_pass((args, kwargs))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return SpeculativeLookupBatcher, (None,)  # A pickled model has no job.

    def start_pass(self, inputs: Any = ()) -> None:
        """Discard prefetched rows, because a forward pass starts or the tables have changed."""
        if self._lookup_index:
            self._histories = self._histories[: self._lookup_index]
        self._sources, self._lookup_index = IdSources(inputs), 0
        self._prefetched: dict[int, tuple[SparseTable, np.ndarray, UniqueRows]] = {}

    def make_row_reader(self, table: SparseTable) -> RowReader:
        return functools.partial(self._read_rows, table)

    def prefetch_rows(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Prefetch the rows that a forward pass over these inputs is predicted to look up."""
        if predictions := self._predict_ids(IdSources((args, kwargs)), 0):
            self._job.prefetch(_concatenate_ids_by_table(predictions.values()))

    def _read_rows(self, table: SparseTable, ids: np.ndarray, raw_ids: Any) -> UniqueRows:
        index = self._lookup_index
        self._lookup_index += 1
        prefetched = self._prefetched.pop(index, None)
        if prefetched and prefetched[0] is table and np.array_equal(prefetched[1], ids):
            for history in self._histories[index : index + 1]:  # Another thread may truncate it.
                history.miss_count = 0
            return prefetched[2]
        if index < _MAX_LOOKUP_COUNT:
            self._record_miss(index, table, ids, raw_ids)
        predictions = self._predict_ids(self._sources, index + 1, skipped_indices=self._prefetched)
        if not predictions:
            return SparseTable.pull_unique_rows({table: ids})[table]
        results = self._pull_lookups({index: (table, ids)} | predictions)
        rows = results.pop(index)[2]
        self._prefetched.update(results)
        return rows

    def _pull_lookups(
        self, lookups: dict[int, tuple[SparseTable, np.ndarray]]
    ) -> dict[int, tuple[SparseTable, np.ndarray, UniqueRows]]:
        """Pull all `lookups` in one round trip, and append its rows to each."""
        rows_by_table = SparseTable.pull_unique_rows(_concatenate_ids_by_table(lookups.values()))
        offsets = dict.fromkeys(rows_by_table, 0)
        results = {}
        for index, (table, ids) in lookups.items():
            start = offsets[table]
            offsets[table] += ids.size
            rows, inverse = rows_by_table[table]
            results[index] = table, ids, UniqueRows(rows, inverse[start : offsets[table]])
        return results

    def _record_miss(self, index: int, table: SparseTable, ids: np.ndarray, raw_ids: Any) -> None:
        histories, sources = self._histories, self._sources
        if index >= len(histories) or histories[index].table is not table:
            histories[index : index + 1] = [_LookupHistory(table)]
        history = histories[min(index, len(histories) - 1)]
        history.miss_count += 1
        # Some ids are unpredictable, so the search backs off to the 1st, 2nd, 4th... miss.
        if history.miss_count & (history.miss_count - 1) == 0:
            history.selector = sources.find_selector(ids)
        elif index:
            history.selector = None
        if (
            history.selector is None
            and is_real_array(raw_ids)
            and len(sources.computed_tensors) < _MAX_COMPUTED_SOURCE_COUNT
        ):
            base = getattr(raw_ids, "_base", None)
            sources.computed_tensors[index] = base if is_real_array(base) else raw_ids

    def _predict_ids(
        self, sources: IdSources, start_index: int, skipped_indices: Container[int] = ()
    ) -> dict[int, tuple[SparseTable, np.ndarray]]:
        predictions = {}
        for index, history in enumerate(self._histories[start_index:], start_index):
            selector = None if index in skipped_indices else history.selector
            if selector and (ids := sources.select_ids(selector)) is not None:
                predictions[index] = history.table, ids
        return predictions


def _concatenate_ids_by_table(
    lookups: Iterable[tuple[SparseTable, np.ndarray]],
) -> dict[SparseTable, np.ndarray]:
    arrays_by_table: dict[SparseTable, list[np.ndarray]] = {}
    for table, ids in lookups:
        arrays_by_table.setdefault(table, []).append(ids)
    return {
        table: arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)
        for table, arrays in arrays_by_table.items()
    }
