"""An external sort of a table's writes and removals, in which the last one of each id wins."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psstrategy.checkpoint.tensor_file import get_tensor_bytes

_MERGE_BYTES = 16 << 20
_SAMPLE_INTERVAL_ROWS = 64
# Each merge step reads up to two sample intervals of every run in excess.
_MIN_MERGE_SAMPLES_PER_RUN = 8


class Extent(NamedTuple):
    offset: int
    size_bytes: int


class SpillFile:
    """An append-only file without a name, which therefore never outlives its process."""

    def __init__(self, directory: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory, prefix=".psstrategy-")  # noqa: SIM115

    def append_array(self, array: np.ndarray) -> Extent:
        extent = Extent(self._file.tell(), array.nbytes)
        self._file.write(get_tensor_bytes(array))
        self._file.flush()
        return extent

    def read_array(self, extent: Extent, dtype: type[np.generic] = np.uint8) -> np.ndarray:
        return np.frombuffer(os.pread(self._file.fileno(), extent.size_bytes, extent.offset), dtype)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # After a failed write, closing tries it again.
            self._file.close()


class _SortedRun(NamedTuple):
    ids: Extent
    values: Extent | None
    """None for removals."""
    sampled_ids: np.ndarray


class RowSorter:
    """A `RowWriter`. Its memory holds one id in `_SAMPLE_INTERVAL_ROWS`, and one merge step."""

    def __init__(self, spill_file: SpillFile, dim: int) -> None:
        self._spill_file, self._dim = spill_file, dim
        self._runs: list[_SortedRun] = []

    def reserve_rows(self, row_count: int) -> None:
        """Nothing is preallocated."""

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        order = ids.argsort()
        self._append_run(ids[order], self._spill_file.append_array(values.take(order, axis=0)))

    def remove_rows(self, ids: np.ndarray) -> None:
        self._append_run(np.sort(ids), None)

    def iter_sorted_rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (ids, values) chunks in ascending order of ids."""
        if not self._runs:
            return
        samples = np.sort(np.concatenate([run.sampled_ids for run in self._runs]))
        samples_per_step = max(
            _MERGE_BYTES // (_SAMPLE_INTERVAL_ROWS * (4 * self._dim + 32)),
            _MIN_MERGE_SAMPLES_PER_RUN * len(self._runs),
        )
        first_ids = np.unique(samples[::samples_per_step]).tolist()
        for first_id, stop_id in itertools.pairwise([*first_ids, 2**63]):
            yield self._merge_runs(first_id, stop_id - 1)

    def _append_run(self, ids: np.ndarray, values: Extent | None) -> None:
        if len(ids):
            sampled_ids = ids[::_SAMPLE_INTERVAL_ROWS].copy()
            self._runs.append(_SortedRun(self._spill_file.append_array(ids), values, sampled_ids))

    def _merge_runs(self, first_id: int, last_id: int) -> tuple[np.ndarray, np.ndarray]:
        id_arrays, value_arrays, row_index_arrays, row_count = [], [], [], 0
        for run in self._runs:
            ids, start = self._read_ids(run, first_id, last_id)
            id_arrays.append(ids)
            if run.values is None:
                row_index_arrays.append(np.full(len(ids), -1))
                continue
            row_bytes = 4 * self._dim
            extent = Extent(run.values.offset + start * row_bytes, len(ids) * row_bytes)
            value_arrays.append(self._spill_file.read_array(extent, np.float32))
            row_index_arrays.append(np.arange(row_count, row_count := row_count + len(ids)))
        ids = np.concatenate(id_arrays)
        order = ids.argsort(kind="stable")
        ids, row_indices = ids[order], np.concatenate(row_index_arrays)[order]
        is_kept = row_indices >= 0
        is_kept[:-1] &= ids[:-1] != ids[1:]
        values = np.concatenate([np.empty(0, np.float32), *value_arrays]).reshape(-1, self._dim)
        return ids[is_kept], values.take(row_indices[is_kept], axis=0)

    def _read_ids(self, run: _SortedRun, first_id: int, last_id: int) -> tuple[np.ndarray, int]:
        """Return the run's ids from `first_id` to `last_id`, and the index of the first."""
        start = max(int(run.sampled_ids.searchsorted(first_id)) - 1, 0) * _SAMPLE_INTERVAL_ROWS
        stop = int(run.sampled_ids.searchsorted(last_id, "right")) * _SAMPLE_INTERVAL_ROWS
        size_bytes = min(8 * stop, run.ids.size_bytes) - 8 * start
        ids = self._spill_file.read_array(Extent(run.ids.offset + 8 * start, size_bytes), np.int64)
        skipped_count = int(ids.searchsorted(first_id))
        return ids[skipped_count : ids.searchsorted(last_id, "right")], start + skipped_count
