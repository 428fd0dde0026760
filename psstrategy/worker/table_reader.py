"""Pulls, for a job and its table handles."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from psstrategy.tables import UniqueIds, gather_rows
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.table_registry import TableRegistry
from psstrategy.worker.step_timer import StepTimer
from psstrategy.worker.table_handles import DenseTable, SparseTable, StorageUsage, Table, TypedTable
from psstrategy.worker.unique_rows import UniqueRows

_Result = TypeVar("_Result")
_Outputs = Mapping[Any, np.ndarray] | None


class TableReader:
    """The `TableBackend` of a job. Each public method is one call of the job."""

    def __init__(
        self,
        guard: CallGuard,
        manager: SessionManager,
        tables: TableRegistry,
        dense_cache: DenseCache,
        timer: StepTimer,
    ) -> None:
        self._guard, self._manager, self._tables = guard, manager, tables
        self._dense_cache, self._timer = dense_cache, timer

    def pull_tables(
        self, ids_per_table: Mapping[Any, Any], out: _Outputs
    ) -> dict[Table, np.ndarray]:
        """`ids_per_table` has the ids of each sparse table, and None for each dense table."""
        return self._guard.run_call(self._pull_with_rejoin, ids_per_table, out)

    def pull_dense(self, table: DenseTable, out: np.ndarray | None) -> np.ndarray:
        guard, timer = self._guard, self._timer
        if out is None and not guard.unusable_reason:  # With 200 tensors, every call counts.
            values = self._dense_cache.pop_view(table, None)
            if values is not None:
                return values
        guard.check_usable()
        with guard.lock:
            values = self._dense_cache.get_values(table, out)
            if values is None:
                return self.pull_tables({table: None}, None if out is None else {table: out})[table]
            if not timer.has_pulled:
                timer.begin_call()
                timer.end_call(is_pull=True)
            return values

    def pull_typed_tables(self, tables: tuple[TypedTable, ...]) -> list[np.ndarray]:
        """Bypasses the communicator, whose cache and 16-bit wire dtypes would alter the values."""

        def pull_in_session(session: WorkerSession) -> list[np.ndarray]:
            client = session.shard_client
            result = client.wait_for_pull(client.start_pull(tables, {}, as_float32=True))
            return [
                table.spec.decode_values(result.extract_table(table, None, allow_view=False))
                for table in tables
            ]

        return self._guard.run_call(self._manager.run_with_rejoin, pull_in_session)

    def prefetch_rows(self, ids_per_table: Mapping[SparseTable, Any]) -> None:
        def start_prefetch(session: WorkerSession) -> None:
            session.communicator.prefetch_rows(self._deduplicate_ids(ids_per_table))

        self._guard.run_call(self._manager.run_with_rejoin, start_prefetch)

    def pull_unique_rows(
        self, ids_per_table: Mapping[SparseTable, Any]
    ) -> dict[SparseTable, UniqueRows]:
        def pull_in_session(session: WorkerSession) -> dict[SparseTable, UniqueRows]:
            lookups = self._deduplicate_ids(ids_per_table)
            _, rows_per_table = session.communicator.pull({}, lookups)
            return {
                table: UniqueRows(rows_per_table[table], unique_ids.inverse)
                for table, unique_ids in lookups.items()
            }

        return self._guard.run_call(self._run_timed_pull, pull_in_session)

    def fetch_usage(self, table: Table) -> StorageUsage:
        def fetch_in_session(session: WorkerSession) -> StorageUsage:
            return session.communicator.fetch_usage(table)

        return self._guard.run_call(self._manager.run_with_rejoin, fetch_in_session)

    def _pull_with_rejoin(
        self, ids_per_table: Mapping[Any, Any], out: _Outputs
    ) -> dict[Table, np.ndarray]:
        self._tables.validate_table_keys(ids_per_table)
        return self._run_timed_pull(partial(self._pull_in_session, ids_per_table, out))

    def _run_timed_pull(self, pull: Callable[[WorkerSession], _Result]) -> _Result:
        self._timer.begin_call()
        result = self._manager.run_with_rejoin(pull)
        self._timer.end_call(is_pull=True)
        return result

    def _deduplicate_ids(
        self, ids_per_table: Mapping[SparseTable, Any]
    ) -> dict[SparseTable, UniqueIds]:
        self._tables.validate_table_keys(ids_per_table)
        lookups = {}
        for table, ids in ids_per_table.items():
            if not isinstance(table, SparseTable):
                raise TypeError(f"table {table.name!r} is dense, so it has no rows")
            lookups[table] = table.deduplicate_ids(table.validate_ids(ids))
        return lookups

    def _pull_in_session(
        self, ids_per_table: Mapping[Any, Any], out: _Outputs, session: WorkerSession
    ) -> dict[Table, np.ndarray]:
        values_per_table: dict[Any, Any] = {}
        dense_outputs, lookups = {}, {}
        for table, raw_ids in ids_per_table.items():
            output = out.get(table) if out else None
            if type(table) is DenseTable:
                if raw_ids is not None:
                    raise TypeError(f"table {table.name!r} is dense, so it is pulled without ids")
                if output is not None:
                    table.validate_output(output, table.shape)
                values_per_table[table] = values = self._dense_cache.get_values(table, output)
                if values is None:
                    dense_outputs[table] = output
            elif type(table) is TypedTable:
                values_per_table[table] = table.pull(output)
            else:
                ids = table.validate_ids(raw_ids)
                shape = (*ids.shape, table.dim)
                if output is not None:
                    table.validate_output(output, shape)
                values_per_table[table] = np.empty(shape, np.float32) if output is None else output
                lookups[table] = table.deduplicate_ids(ids)
        if dense_outputs or lookups:
            dense_values, unique_rows = session.communicator.pull(dense_outputs, lookups)
            values_per_table.update(dense_values)
            for table, rows in unique_rows.items():
                _expand_rows(rows, lookups[table].inverse, values_per_table[table])
        return values_per_table


def _expand_rows(unique_rows: np.ndarray, inverse: np.ndarray, out: np.ndarray) -> None:
    if out.flags.c_contiguous:
        gather_rows(unique_rows, inverse, out)
    else:
        out[...] = unique_rows[inverse].reshape(out.shape)
