"""A geo worker's replica of the dense tables that it uses."""

from collections.abc import Mapping

import numpy as np

from psstrategy.tables import DenseStore, KernelThreadPool
from psstrategy.tables.gradient import Gradient
from psstrategy.worker.client.flat_layout import FlatLayoutCache
from psstrategy.worker.client.optimizer_state import OptimizerStateClient
from psstrategy.worker.client.pull import PullResult
from psstrategy.worker.communicators.geo_rule import is_replaced_by_updates
from psstrategy.worker.table_handles import DenseTable


class GeoDenseReplica:
    """Holds each table's values and optimizer state, and also:

    base      its values when they were last loaded, unless the table is stale
    residual  what rounding to `wire_dtype` has left unsent; for a replaced table, its exact values
    """

    def __init__(self, state_client: OptimizerStateClient, thread_pool: KernelThreadPool) -> None:
        self._store, self._state_client, self._thread_pool = DenseStore(), state_client, thread_pool
        self._layouts = FlatLayoutCache(shard_count=None)
        self._base_per_table: dict[DenseTable, np.ndarray] = {}
        self._residual_per_table: dict[DenseTable, np.ndarray] = {}
        self._updated_table_ids: set[int] = set()
        self._trained_tables: set[DenseTable] = set()
        self._unsaved_tables: set[DenseTable] = set()

    def get_current_tables(self) -> tuple[DenseTable, ...]:
        return tuple(self._base_per_table)

    def get_residuals(self) -> Mapping[DenseTable, np.ndarray]:
        return self._residual_per_table

    def select_stale_tables(self, tables: tuple[DenseTable, ...]) -> tuple[DenseTable, ...]:
        return tuple([table for table in tables if table not in self._base_per_table])

    def read_tables(self, tables: tuple[DenseTable, ...]) -> PullResult:
        """Return a copy of the local values."""
        layout = self._layouts.get_layout(tables)
        result = PullResult(layout, {})
        result.dense_values = np.empty(layout.size, np.float32)
        self._store.select(layout.sections[0].table_ids).read(result.dense_values)
        return result

    def load_server_values(self, result: PullResult) -> None:
        for table in result.dense_tables:
            values = result.extract_table(table, None, allow_view=False)
            if table.table_id not in self._store:
                self._store.add_table(table.table_id, table.size, table.spec.optimizer)
            self._store.select((table.table_id,)).write(values.reshape(-1))
            self._base_per_table[table] = values

    def load_missing_state(self, tables: tuple[DenseTable, ...]) -> None:
        """Before a table's first local step, load the optimizer state that the servers have."""
        if self._trained_tables.issuperset(tables):
            return
        store, state_per_table = self._store, {}
        new_tables = [table for table in tables if table not in self._trained_tables]
        stateful_tables = [table for table in new_tables if self._has_state(table)]
        update_counts = self._state_client.fetch_update_counts(stateful_tables)
        count_per_table = dict(zip(stateful_tables, update_counts, strict=True))
        for table in stateful_tables:
            if count_per_table[table]:
                state_per_table[table] = store.get_optimizer_state(table.table_id)
        self._state_client.read_dense_states(state_per_table)
        for table, state in state_per_table.items():
            store.set_optimizer_state(table.table_id, state, count_per_table[table])
        self._trained_tables.update(new_tables)

    def save_state(self) -> bool:
        """Store the changed optimizer state on the servers. Returns whether there was any."""
        store = self._store
        states = {
            table: (
                store.get_optimizer_state(table.table_id),
                store.get_update_count(table.table_id),
            )
            for table in self._unsaved_tables
            if self._has_state(table)
        }
        self._state_client.write_dense_states(states)
        self._unsaved_tables.clear()
        return bool(states)

    def apply_gradient(self, gradient: Gradient) -> None:
        self._store.select(gradient.dense_table_ids).apply_gradient(
            gradient.dense_values, gradient.hyperparameters, None, self._thread_pool
        )
        self._updated_table_ids.update(gradient.dense_table_ids)

    def compute_deltas(self, scale: float) -> dict[DenseTable, np.ndarray]:
        """Return the scaled change plus the residual of each updated table, or its new values."""
        deltas = {}
        for table, base in self._base_per_table.items():
            if table.table_id in self._updated_table_ids:
                deltas[table] = delta = self.read_tables((table,)).dense_values.reshape(table.shape)
                if is_replaced_by_updates(table):
                    continue
                delta -= base
                delta *= np.float32(scale)
                if table in self._residual_per_table:
                    delta += self._residual_per_table[table]
        return deltas

    def complete_exchange(self, residual_per_table: Mapping[DenseTable, np.ndarray]) -> None:
        self._residual_per_table.update(residual_per_table)
        self._unsaved_tables.update(
            table for table in self._base_per_table if table.table_id in self._updated_table_ids
        )
        self._updated_table_ids.clear()

    def mark_stale(self) -> None:
        self._base_per_table.clear()

    def clear_residuals(self) -> None:
        self._residual_per_table = {}

    def _has_state(self, table: DenseTable) -> bool:
        return self._store.get_optimizer_state(table.table_id).size > 0
