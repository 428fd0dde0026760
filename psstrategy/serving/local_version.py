"""A version whose rows are in this process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.ids import as_ids
from psstrategy.serving.interface import ModelVersion
from psstrategy.tables.sparse.versioned_rows import RowsVersion


@dataclass(frozen=True, eq=False)
class LocalVersion(ModelVersion):
    dense_tables: Mapping[str, np.ndarray] = field(repr=False)
    rows_per_table: Mapping[str, RowsVersion] = field(repr=False)

    @property
    def dense(self) -> Mapping[str, np.ndarray]:
        return self.dense_tables

    def lookup_many(self, ids_per_table: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        values_per_table = {}
        for name, raw_ids in ids_per_table.items():
            dim, ids = self.get_sparse_spec(name).dim, as_ids(raw_ids, name)
            values_per_table[name] = values = np.empty((*ids.shape, dim), np.float32)
            self.rows_per_table[name].read_rows(ids.ravel(), values.ravel())
        return values_per_table

    def list_ids(self, name: str) -> np.ndarray:
        return self.rows_per_table[self.get_sparse_spec(name).name].list_ids()

    def get_allocation_sizes(self) -> dict[int, int]:
        """The bytes of each object that this version keeps alive, by its `id`."""
        stores = [store for rows in self.rows_per_table.values() for store in rows.list_stores()]
        sizes = {id(values): values.nbytes for values in self.dense_tables.values()}
        return sizes | {id(store): store.nbytes for store in stores}
