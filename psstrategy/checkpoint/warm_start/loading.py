"""Converts a source table's values, state and timestamps to the layout of a declared table."""

from typing import NoReturn

import numpy as np

from psstrategy.checkpoint.non_finite import describe_non_finite_tables, has_non_finite_value
from psstrategy.checkpoint.tensor_file import Tensors
from psstrategy.errors import CheckpointError
from psstrategy.optim.update_rules import parse_update_rule
from psstrategy.tables import DecayClock, DenseSpec, DenseState, RowChunk, SparseShard, SparseSpec
from psstrategy.tables.sparse.decay import compute_decayed_values
from psstrategy.tables.sparse.lru import compute_first_timestamp, rebase_timestamps
from psstrategy.tables.sparse.row_store import append_initial_state
from psstrategy.tables.typed_values import encode_words


class RowConverter:
    """A `RowSink` that fills an empty shard of the declared table."""

    def __init__(self, table: SparseShard, source_spec: SparseSpec, keeps_state: bool) -> None:
        self._table, self._source_spec, self._keeps_state = table, source_spec, keeps_state
        self._rule = parse_update_rule(table.spec.optimizer)
        source_decay_kind = parse_update_rule(source_spec.optimizer).decay_kind
        self._keeps_layout = keeps_state and source_decay_kind is self._rule.decay_kind
        self._source_decay_clock = DecayClock()
        self._source_update_count = 0

    @property
    def update_count(self) -> int:
        return self._source_update_count

    @update_count.setter
    def update_count(self, update_count: int) -> None:
        self._source_update_count = update_count
        # Bias correction and `lr_decay` must restart together with the optimizer state.
        self._table.update_count = update_count if self._keeps_state else 0

    def reserve_rows(self, row_count: int) -> None:
        self._table.reserve_rows(row_count)

    def load_rows(self, chunk: RowChunk) -> None:
        spec = self._table.spec
        ids, rows, timestamps = self._table.select_owned_rows(chunk)
        if not self._keeps_layout:
            values = compute_decayed_values(self._source_spec, rows, self._source_decay_clock)
            source_rows, rows = rows, append_initial_state(values, self._rule)
            if self._keeps_state:
                state_columns = slice(spec.dim, spec.dim + self._table.state_width)
                rows[:, state_columns] = source_rows[:, state_columns]
        if has_non_finite_value([rows]):
            _raise_non_finite_error(spec.name)
        if timestamps is None:  # Without eviction in the source, every row starts at age 0.
            timestamps = np.full(len(ids), compute_first_timestamp(self._table.update_count))
        elif not self._keeps_state:
            timestamps = rebase_timestamps(timestamps, self._source_update_count)
        self._table.load_rows(RowChunk(ids, rows, timestamps))

    def load_decay_clock(self, clock: DecayClock) -> None:
        self._source_decay_clock = clock
        if self._keeps_layout:
            self._table.load_decay_clock(clock)

    def remove(self, ids: np.ndarray) -> None:
        self._table.remove(ids)

    def load_admission_counts(self, admission_counts: Tensors) -> None:
        self._table.load_admission_counts(admission_counts)


def convert_dense_state(
    spec: DenseSpec, values: np.ndarray, source_state: DenseState | None
) -> DenseState:
    """Return `source_state` if there is one, or else `values` with new optimizer state."""
    if source_state is None:
        rule = parse_update_rule(spec.optimizer)
        state = np.zeros((rule.state_array_count, len(values)), np.float32)
        state[:1] = rule.initial_accumulator
        source_state = DenseState(values, state, 0)
    if has_non_finite_value([source_state.values, source_state.state]):
        _raise_non_finite_error(spec.name)
    return source_state


def convert_dense_dtype(spec: DenseSpec, values: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
    """Return the range `bounds` of what `spec` stores for all of a source table's `values`."""
    if spec.dtype and np.dtype(spec.dtype).kind != "f" and values.dtype.kind == "f":
        values = values.round()
    typed_values = values.astype(spec.dtype or np.float32).reshape(-1)
    return (encode_words(typed_values) if spec.dtype else typed_values)[slice(*bounds)]


def _raise_non_finite_error(table_name: str) -> NoReturn:
    raise CheckpointError(
        f"the source of --init-from has {describe_non_finite_tables([table_name])}: pass an "
        "earlier checkpoint, or name the table in --init-exclude"
    )
