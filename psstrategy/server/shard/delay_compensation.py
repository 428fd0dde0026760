"""DC-ASGD: corrects a dense gradient for the change in the values since its worker pulled them."""

import numpy as np

from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables.gradient import Gradient


class DelayCompensator:
    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._pulled_values: dict[tuple[int, int], np.ndarray] = {}
        """By rank and table id."""

    def record_pull(self, rank: int, table_ids: tuple[int, ...], flat_values: np.ndarray) -> None:
        for table_id, values in self._split_tables(table_ids, flat_values).items():
            self._pulled_values[rank, table_id] = values.copy()

    def correct_gradient(self, rank: int, gradient: Gradient) -> None:
        """Modify `gradient` in place."""
        table_ids = gradient.dense_table_ids
        flat_values = self._store.scratch_arena.allocate_array(len(gradient.dense_values))
        self._store.dense.select(table_ids).read(flat_values)
        current_values = self._split_tables(table_ids, flat_values)
        for table_id, (table_gradient, _) in gradient.split_dense_tables().items():
            if (pulled_values := self._pulled_values.get((rank, table_id))) is not None:
                change = current_values[table_id] - pulled_values
                table_gradient += table_gradient * table_gradient * change

    def clear(self) -> None:
        self._pulled_values.clear()

    def _split_tables(
        self, table_ids: tuple[int, ...], flat_values: np.ndarray
    ) -> dict[int, np.ndarray]:
        sizes = self._store.dense.select(table_ids).sizes
        tables = Gradient(table_ids, sizes, flat_values).split_dense_tables()
        return {table_id: values for table_id, (values, _) in tables.items()}
