"""One shard's part of a push, and weighted sums of several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from psstrategy.kernels.thread_pool import KernelThreadPool, run_in_parallel
from psstrategy.tables.deduplication import deduplicate_ids, sum_rows
from psstrategy.tables.flat_arrays import add_scaled, compute_squared_norm

Allocator = Callable[[int], np.ndarray]
"""Returns an uninitialized flat float32 array of the given length."""


class RowGradient(NamedTuple):
    """The gradient of a sparse table: one row of `values` for each of the unique `ids`."""

    ids: np.ndarray
    values: np.ndarray
    admission_counts: np.ndarray | None
    hyperparameters: bytes
    decay_exponent: float = 0.0
    """In geo, the decay of all rows that accompanies these deltas."""


@dataclass(slots=True)
class Gradient:
    """`dense_values` and `hyperparameters` are concatenated in the order of `dense_table_ids`."""

    dense_table_ids: tuple[int, ...] = ()
    dense_sizes: Sequence[int] = ()
    dense_values: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    hyperparameters: bytes = b""
    sparse: dict[int, RowGradient] = field(default_factory=dict)
    replaced_table_ids: tuple[int, ...] = ()
    """In geo, the dense tables for which `dense_values` has new values instead of a delta."""

    def split_dense_tables(self) -> dict[int, tuple[np.ndarray, bytes]]:
        """The values and hyperparameters of each dense table, by table id."""
        bytes_per_table = len(self.hyperparameters) // max(len(self.dense_table_ids), 1)
        stops = accumulate(self.dense_sizes)
        return {
            table_id: (
                self.dense_values[stop - size : stop],
                self.hyperparameters[i * bytes_per_table : (i + 1) * bytes_per_table],
            )
            for i, (table_id, size, stop) in enumerate(
                zip(self.dense_table_ids, self.dense_sizes, stops, strict=True)
            )
        }


def combine_gradients(
    gradients: Sequence[Gradient], scales: Sequence[float], leader_index: int, allocate: Allocator
) -> Gradient:
    """The sum of the scaled `gradients`, added in order. A missing table counts as zero.

    Each table's hyperparameters come from `gradients[leader_index]`, or else from the first
    gradient that has the table.
    """
    if len(gradients) == 1 and scales[0] == 1:
        return gradients[0]
    combined = combine_dense(gradients, scales, leader_index, allocate)
    combined.sparse = combine_sparse(gradients, scales, leader_index, allocate)
    return combined


def combine_dense(
    gradients: Sequence[Gradient], scales: Sequence[float], leader_index: int, allocate: Allocator
) -> Gradient:
    """The dense part of `combine_gradients`."""
    by_precedence = [gradients[leader_index], *gradients]
    terms = list(zip(gradients, scales, strict=True))
    template = next(
        (gradient for gradient in by_precedence if gradient.dense_table_ids), gradients[0]
    )
    table_ids = template.dense_table_ids
    if any(gradient.dense_table_ids not in (table_ids, ()) for gradient in gradients):
        return _combine_dense_per_table(terms, by_precedence, allocate)
    sums = allocate(len(template.dense_values))
    for index, (gradient, scale) in enumerate(term for term in terms if term[0].dense_table_ids):
        add_scaled(gradient.dense_values, scale, sums, index > 0)
    return Gradient(table_ids, template.dense_sizes, sums, template.hyperparameters)


def combine_sparse(
    gradients: Sequence[Gradient],
    scales: Sequence[float],
    leader_index: int,
    allocate: Allocator,
    thread_pool: KernelThreadPool | None = None,
) -> dict[int, RowGradient]:
    """The sparse part of `combine_gradients`."""
    combined: dict[int, RowGradient] = {}
    for template in gradients[leader_index], *gradients:
        for table_id, row_gradient in template.sparse.items():
            combined.setdefault(table_id, row_gradient)

    def combine_table(table_id: int, template: RowGradient) -> None:
        terms = [
            (gradient.sparse[table_id], scale)
            for gradient, scale in zip(gradients, scales, strict=True)
            if table_id in gradient.sparse
        ]
        combined[table_id] = _combine_rows(terms, template.hyperparameters, allocate)

    float_count = sum([rows.values.size for rows in combined.values()])
    run_in_parallel(thread_pool, combine_table, list(combined.items()), float_count)
    return combined


def _combine_dense_per_table(
    terms: list[tuple[Gradient, float]], by_precedence: list[Gradient], allocate: Allocator
) -> Gradient:
    """For gradients whose `dense_table_ids` differ."""
    all_tables: dict[int, tuple[np.ndarray, bytes]] = {}
    for gradient in by_precedence:
        all_tables = gradient.split_dense_tables() | all_tables
    sizes = [len(values) for values, _ in all_tables.values()]
    all_hyperparameters = b"".join(hyperparameters for _, hyperparameters in all_tables.values())
    combined = Gradient(tuple(all_tables), sizes, allocate(sum(sizes)), all_hyperparameters)
    combined.dense_values.fill(0)
    combined_tables = combined.split_dense_tables()
    for gradient, scale in terms:
        for table_id, (values, _) in gradient.split_dense_tables().items():
            add_scaled(values, scale, combined_tables[table_id][0], True)
    return combined


def _combine_rows(
    terms: list[tuple[RowGradient, float]], hyperparameters: bytes, allocate: Allocator
) -> RowGradient:
    unique_ids = deduplicate_ids(np.concatenate([gradient.ids for gradient, _ in terms]), 1)
    first_gradient = terms[0][0]
    row_count, dim = len(unique_ids.unique), first_gradient.values.shape[1]
    sums = allocate(row_count * dim).reshape(row_count, dim)
    has_counts = first_gradient.admission_counts is not None
    admission_counts = np.zeros(row_count, np.int32) if has_counts else None
    start = 0
    for index, (gradient, scale) in enumerate(terms):
        inverse = unique_ids.inverse[start : start + len(gradient.ids)]
        sum_rows(gradient.values, inverse, sums, scale, index > 0)
        if admission_counts is not None:
            admission_counts[inverse] += gradient.admission_counts
        start += len(gradient.ids)
    return RowGradient(unique_ids.unique, sums, admission_counts, hyperparameters)


def compute_squared_gradient_norm(gradient: Gradient) -> float:
    """The squared L2 norm over dense values and rows. Missing rows count as zero."""
    sparse_sum = sum(compute_squared_norm(rows.values) for rows in gradient.sparse.values())
    return sparse_sum + compute_squared_norm(gradient.dense_values)
