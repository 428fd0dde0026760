"""One call's rows, validated and divided into chunks of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.row_writes import RowWriteKind
from psstrategy.tables import all_finite
from psstrategy.worker import validation
from psstrategy.worker.table_handles import SparseTable

CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class RowBatch:
    """Flat `ids`, and `values` of any real dtype. For a deletion, `values` has no columns."""

    table: SparseTable
    kind: RowWriteKind
    ids: np.ndarray
    values: np.ndarray

    @classmethod
    def create(cls, table: SparseTable, kind: RowWriteKind, ids: Any, values: Any) -> "RowBatch":
        """Validates all but the values' finiteness, which `iter_chunks` does."""
        id_array, max_rows = table.validate_ids(ids), table.spec.max_rows
        if kind is RowWriteKind.DELETE:
            return cls(table, kind, id_array.ravel(), np.empty((id_array.size, 0), np.float32))
        if not isinstance(values, np.ndarray):
            values = validation.to_float32(table.name, "values", values)
        expected_shape = (*id_array.shape, table.dim)
        if np.ma.is_masked(values):
            raise ValueError(f"table {table.name!r}: values has masked elements")
        if values.shape != expected_shape and (values.size or id_array.size):
            raise ValueError(
                f"table {table.name!r}: values must have shape {expected_shape}, which is "
                f"ids.shape + (dim,), not {values.shape}"
            )
        if max_rows and id_array.size > max_rows and len(np.unique(id_array)) > max_rows:
            raise ValueError(
                f"table {table.name!r}: one call cannot store {len(np.unique(id_array)):,} rows, "
                f"because max_rows is {max_rows:,}"
            )
        return cls(table, kind, id_array.ravel(), np.asarray(values).reshape(-1, table.dim))

    @property
    def size_bytes(self) -> int:
        """As int64 and float32."""
        return self.ids.nbytes + 4 * self.values.size

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield at least one chunk of contiguous ids and float32 values."""
        name, row_count = self.table.name, max(CHUNK_BYTES // (8 + 4 * self.values.shape[1]), 1)
        for start in range(0, max(len(self.ids), 1), row_count):
            ids = self.ids[start : start + row_count]
            values = validation.to_float32(name, "values", self.values[start : start + row_count])
            if not all_finite(values := np.ascontiguousarray(values)):
                row_id = ids[np.isfinite(values).all(axis=1).argmin()]
                raise ValueError(
                    f"table {name!r}: the row of id {row_id} has a NaN or infinite element"
                )
            yield ids, values


@dataclass(frozen=True)
class RowWriteHeader:
    """What the coordinator needs to apply a write once. See `consistency/row_writes.py`."""

    write_number: int
    next_loop_id: LoopId | None = None
    """None inside a loop."""
    id_digest: int = 0
    may_be_repeated: bool = False
    may_be_duplicated: bool = False
    """Other workers may make the same write."""
