"""The rows of a job's sparse table, as a `RowSource`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from psstrategy.errors import JobError
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.memory import require_row_memory
from psstrategy.torch.embedding.row_sources import LocalRows, RowSource
from psstrategy.torch.embedding.table_state import TableState
from psstrategy.worker import Job, SparseTable, UniqueRows

RowReader = Callable[[np.ndarray, Any], UniqueRows]
"""Returns the current rows, given the int64 ids and the object that the script passed as ids."""


class ServerRows(RowSource):
    """`zero_id` is a padding id that reads as zeros. Not being stored, it is never evicted."""

    def __init__(self, job: Job, table: SparseTable, reader: RowReader, zero_id: int | None):
        self.table, self.zero_id = table, zero_id
        self.initial_rows = InitialRows.from_initializer(
            table.dim, table.spec.resolve_initializer()
        )
        self.job, self._reader = job, reader

    def count_rows(self) -> int:
        with self._access_table():
            return len(self.table)

    def take_snapshot(self) -> LocalRows:
        snapshot = LocalRows.create_empty(self.initial_rows)
        with require_row_memory(self.count_rows(), self.table.dim):
            with self._access_table():
                chunks = [(snapshot.ids, snapshot.values), *self.table.iter_rows()]
            ids, values = map(np.concatenate, zip(*chunks, strict=True))
            del chunks
            snapshot = LocalRows(ids, values, self.initial_rows)
            if self.zero_id is None:
                return snapshot
            return snapshot.with_rows(np.array([self.zero_id]), np.zeros(1, np.float32))

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        with self._access_table():
            rows = self.table.pull(ids)
        if self.zero_id is not None:
            rows[ids == self.zero_id] = 0
        return rows

    def look_up_rows(self, ids: np.ndarray, raw_ids: Any) -> UniqueRows:
        return self.zero_padding(ids, self._reader(ids, raw_ids))

    def zero_padding(self, ids: np.ndarray, unique_rows: UniqueRows) -> UniqueRows:
        if self.zero_id is not None:
            unique_rows.rows[unique_rows.inverse[np.flatnonzero(ids == self.zero_id)[:1]]] = 0
        return unique_rows

    @contextlib.contextmanager
    def _access_table(self) -> Iterator[None]:
        """Flush first, so that a value which is read, changed and written loses no push."""
        try:
            self.job.flush()
            yield
        except JobError as error:
            raise type(error)(
                f"the rows of table {self.table.name!r} are on the servers, but {error}. While the "
                "job is open, call job.save(tag=...), or take a state_dict() or a deepcopy"
            ) from error


def look_up_tables(
    tables: Sequence[TableState], id_arrays: Sequence[np.ndarray]
) -> list[UniqueRows]:
    """Look up flat ids in each table. Those on one job's servers share a round trip."""
    job = None
    ids_per_table: dict[SparseTable, np.ndarray] = {}
    for table, ids in zip(tables, id_arrays, strict=True):
        source = table.source
        if isinstance(source, ServerRows) and source.job is (job := job or source.job):
            ids_per_table.setdefault(source.table, table.validate_ids(ids))
    rows_per_table = SparseTable.pull_unique_rows(ids_per_table)
    results = []
    for table, ids in zip(tables, id_arrays, strict=True):
        source = table.source
        if isinstance(source, ServerRows) and source.table in rows_per_table:
            results.append(source.zero_padding(ids, rows_per_table.pop(source.table)))
        else:  # Its rows are local or have staged writes, or it is tied to an earlier table.
            results.append(table.look_up_rows(ids, None))
    return results
