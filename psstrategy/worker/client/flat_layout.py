"""Several dense tables as one flat array, ordered by shard."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psstrategy.tables import DenseSlice, KernelThreadPool, all_finite, copy_finite
from psstrategy.worker.table_handles import DenseTable

# From this size, a tensor gets its own kernel call, and is returned as a view instead of a copy.
_MIN_LARGE_TENSOR_SIZE = 1 << 15
# A view keeps the whole flat array alive, which may be at most this many times as large.
_MAX_VIEW_OVERHEAD = 8
_MAX_CACHED_LAYOUTS = 1024


class ShardSection(NamedTuple):
    """One shard's range of the flat array. `sizes` are those of the tables' slices."""

    tables: tuple[DenseTable, ...]
    table_ids: tuple[int, ...]
    sizes: tuple[int, ...]
    flat_range: slice


class _SliceLocation(NamedTuple):
    table_index: int
    table_range: slice
    flat_range: slice


class FlatLayout:
    """With a `shard_count` of None, the tables are unsliced, as in a worker's local replica."""

    def __init__(self, tables: tuple[DenseTable, ...], shard_count: int | None) -> None:
        self.tables = tables
        self.sections: list[ShardSection] = []
        self.size = 0
        self._locations: list[_SliceLocation] = []
        slices_per_shard: list[list[tuple[int, DenseSlice]]] = [[] for _ in range(shard_count or 1)]
        for table_index, table in enumerate(tables):
            for dense_slice in table.slices if shard_count else [DenseSlice(0, 0, table.size)]:
                slices_per_shard[dense_slice.shard].append((table_index, dense_slice))
        for indexed_slices in slices_per_shard:
            self._add_section(indexed_slices)
        self._locations_per_table: dict[DenseTable, list[_SliceLocation]] = {
            table: [] for table in tables
        }
        for location in self._locations:
            self._locations_per_table[tables[location.table_index]].append(location)
        self._unsliced_tables = [
            (table, locations[0].flat_range, None if len(table.shape) == 1 else table.shape)
            for table, locations in self._locations_per_table.items()
            if len(locations) == 1
        ]
        self._has_only_unsliced_tables = len(self._locations) == len(tables)
        self._table_order = [location.table_index for location in self._locations]

    def pack_arrays(
        self,
        arrays: Sequence[np.ndarray],
        flat_values: np.ndarray,
        thread_pool: KernelThreadPool | None,
    ) -> bool:
        """Copy one float32 array per table into `flat_values`. Returns whether all are finite."""
        if self._has_only_unsliced_tables and self.size < _MIN_LARGE_TENSOR_SIZE * len(arrays):
            if len(self.sections) > 1:
                arrays = [arrays[table_index] for table_index in self._table_order]
            np.concatenate(arrays, axis=None, out=flat_values)
            return all_finite(flat_values)
        flat_arrays = [array.ravel() for array in arrays]
        return all(
            copy_finite(flat_arrays[table_index][table_range], flat_values[flat_range], thread_pool)
            for table_index, table_range, flat_range in self._locations
        )

    def create_views(self, flat_values: np.ndarray) -> dict[DenseTable, np.ndarray]:
        """Return a view of each table that has one slice."""
        return {
            table: flat_values[indices] if shape is None else flat_values[indices].reshape(shape)
            for table, indices, shape in self._unsliced_tables
        }

    def extract_table(
        self, flat_values: np.ndarray, table: DenseTable, out: np.ndarray | None, allow_view: bool
    ) -> np.ndarray:
        """Return one table's values, in `out` if it is not None."""
        locations = self._locations_per_table[table]
        if len(locations) == 1:
            values = flat_values[locations[0].flat_range].reshape(table.shape)
            if out is None:
                is_large = table.size >= max(_MIN_LARGE_TENSOR_SIZE, self.size / _MAX_VIEW_OVERHEAD)
                return values if allow_view and is_large else values.copy()
        else:
            is_contiguous = out is not None and out.flags.c_contiguous
            values = out if out is not None and is_contiguous else np.empty(table.shape, np.float32)
            destination = values.reshape(-1)
            for _, table_range, flat_range in locations:
                destination[table_range] = flat_values[flat_range]
            if out is None or is_contiguous:
                return values
        out[...] = values
        return out

    def _add_section(self, indexed_slices: list[tuple[int, DenseSlice]]) -> None:
        section_start = self.size
        for table_index, (_, start, stop) in indexed_slices:
            flat_range = slice(self.size, self.size + stop - start)
            self._locations.append(_SliceLocation(table_index, slice(start, stop), flat_range))
            self.size = flat_range.stop
        tables = tuple(self.tables[table_index] for table_index, _ in indexed_slices)
        table_ids = tuple(table.table_id for table in tables)
        sizes = tuple(stop - start for _, (_, start, stop) in indexed_slices)
        self.sections.append(
            ShardSection(tables, table_ids, sizes, slice(section_start, self.size))
        )


class FlatLayoutCache:
    """Valid for one session, because a rejoin may change the tables' ids and slices."""

    def __init__(self, shard_count: int | None) -> None:
        self.shard_count = shard_count
        self._layout_per_tables: dict[tuple[DenseTable, ...], FlatLayout] = {}

    def get_layout(self, tables: tuple[DenseTable, ...]) -> FlatLayout:
        layout = self._layout_per_tables.get(tables)
        if layout is None:
            if len(self._layout_per_tables) >= _MAX_CACHED_LAYOUTS:
                self._layout_per_tables.clear()
            layout = self._layout_per_tables[tables] = FlatLayout(tables, self.shard_count)
        return layout
