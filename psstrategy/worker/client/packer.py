"""Validates a script's gradients, copies them, and partitions them by shard."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from psstrategy.tables import KernelThreadPool, UniqueIds, sum_rows
from psstrategy.tables.gradient import Allocator, Gradient, RowGradient
from psstrategy.worker.client.flat_layout import FlatLayoutCache
from psstrategy.worker.table_handles import DenseTable, Rows, SparseTable, Table
from psstrategy.worker.unique_rows import DeferredRows
from psstrategy.worker.validation import to_float32

_FLOAT32 = np.dtype(np.float32)


class GradientPacker:
    """With a `shard_count` of None, it packs one unsliced gradient for a local replica."""

    def __init__(
        self, shard_count: int | None, allocate: Allocator, thread_pool: KernelThreadPool
    ) -> None:
        self._shard_count, self._layouts = shard_count or 1, FlatLayoutCache(shard_count)
        self._allocate, self._thread_pool = allocate, thread_pool

    def pack_gradients(self, gradients: Mapping[Any, Any], worker_step: int) -> list[Gradient]:
        """Return a gradient per shard, which shares no memory with `gradients`.

        Raises TypeError or ValueError if any gradient is invalid.
        """
        dense_tables, dense_arrays, sparse_items = [], [], []
        for table, gradient in gradients.items():
            if type(table) is DenseTable:
                if type(gradient) is not np.ndarray or gradient.dtype is not _FLOAT32:
                    gradient = _convert_dense_gradient(table, gradient)
                if gradient.shape != table.shape:
                    raise ValueError(
                        f"table {table.name!r}: the gradient has shape {gradient.shape}, "
                        f"but the table has {table.shape}"
                    )
                dense_tables.append(table)
                dense_arrays.append(gradient)
            else:
                sparse_items.append((table, gradient))
        shard_gradients = self._pack_dense(tuple(dense_tables), dense_arrays, worker_step)
        for table, gradient in sparse_items:
            self._pack_rows(shard_gradients, table, gradient, worker_step)
        return shard_gradients

    def _pack_dense(
        self, tables: tuple[DenseTable, ...], arrays: list[np.ndarray], worker_step: int
    ) -> list[Gradient]:
        if not tables:
            return [Gradient() for _ in range(self._shard_count)]
        layout = self._layouts.get_layout(tables)
        flat_values = self._allocate(layout.size)
        if not layout.pack_arrays(arrays, flat_values, self._thread_pool):
            pairs = zip(tables, arrays, strict=True)
            table = next(table for table, array in pairs if not np.isfinite(array).all())
            raise make_non_finite_error(table)
        return [
            Gradient(
                section.table_ids,
                section.sizes,
                flat_values[section.flat_range],
                b"".join(
                    [table.optimizer.pack_hyperparameters(worker_step) for table in section.tables]
                ),
            )
            for section in layout.sections
        ]

    def _pack_rows(
        self, shard_gradients: list[Gradient], table: SparseTable, gradient: Any, worker_step: int
    ) -> None:
        if type(gradient) is not DeferredRows:
            gradient = _convert_sparse_gradient(table, gradient)
        ids = table.validate_ids(gradient.ids)
        unique_ids = table.deduplicate_ids(ids)
        row_count = len(unique_ids.unique)
        row_sums = self._allocate(row_count * table.dim).reshape(row_count, table.dim)
        row_sums.fill(0)
        if not gradient.add_rows(unique_ids.inverse, row_sums):
            raise make_non_finite_error(table)
        admission_counts = unique_ids.counts if table.spec.admit_after > 1 else None
        hyperparameters = table.optimizer.pack_hyperparameters(worker_step)
        rows = RowGradient(unique_ids.unique, row_sums, admission_counts, hyperparameters)
        add_rows_by_shard(shard_gradients, table, unique_ids, rows)


def add_rows_by_shard(
    shard_gradients: list[Gradient], table: SparseTable, unique_ids: UniqueIds, rows: RowGradient
) -> None:
    """A shard without rows gets an empty entry, because its update count must advance too."""
    if len(shard_gradients) == 1:
        shard_gradients[0].sparse[table.table_id] = rows
        return
    offsets, counts = unique_ids.shard_offsets.tolist(), rows.admission_counts
    for gradient, start, stop in zip(shard_gradients, offsets, offsets[1:], strict=False):
        gradient.sparse[table.table_id] = RowGradient(
            rows.ids[start:stop],
            rows.values[start:stop],
            None if counts is None else counts[start:stop],
            rows.hyperparameters,
            rows.decay_exponent,
        )


def _convert_sparse_gradient(table: SparseTable, gradient: Any) -> DeferredRows:
    if not isinstance(gradient, Rows):
        raise TypeError(
            f"table {table.name!r} is sparse, so its gradient must be Rows(ids, values), "
            f"not {type(gradient).__name__}"
        )
    ids, values = table.validate_ids(gradient.ids), gradient.values
    if type(values) is not np.ndarray or values.dtype is not _FLOAT32:
        values = to_float32(table.name, "the gradient", values)
    if values.shape != (*ids.shape, table.dim) and (ids.size or values.size):
        raise ValueError(
            f"table {table.name!r}: the gradient has shape {values.shape}, but ids of shape "
            f"{ids.shape} need {(*ids.shape, table.dim)}"
        )
    return DeferredRows(ids, partial(sum_rows, values, accumulate=True))


def _convert_dense_gradient(table: DenseTable, gradient: Any) -> np.ndarray:
    if isinstance(gradient, Rows):
        raise TypeError(f"table {table.name!r} is dense, so its gradient is an array and not Rows")
    return to_float32(table.name, "the gradient", gradient)


def make_non_finite_error(table: Table) -> ValueError:
    return ValueError(
        f"table {table.name!r}: the gradient has a NaN or infinite value (as float32), so nothing "
        "was pushed; lower the learning rate or check the inputs"
    )
