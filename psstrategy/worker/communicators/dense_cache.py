"""Dense values that a pull can return without a round trip."""

import weakref
from collections.abc import Callable

import numpy as np

from psstrategy.worker.client.pull import PullResult
from psstrategy.worker.table_handles import DenseTable

# A view keeps its whole flat array alive, so a script that retains many views gets copies.
_MAX_LIVE_FLAT_ARRAYS = 4
# From this many tables, one copy of them all is faster than one copy of each.
_MIN_TABLES_FOR_BULK_COPY = 8


class DenseCache:
    """A communicator stores results, and pulls read them.

    Each table is served at most once per step: a second pull is a request for newer values. So the
    values of a single-use result go to the script without a copy. A reusable result serves later
    steps too, and is copied. Only `store_reusable`, `drop_results` and `get_requested_tables` may
    be called from another thread.
    """

    def __init__(self) -> None:
        self._views: dict[DenseTable, np.ndarray] = {}
        self.pop_view = self._views.pop
        """The fast path of `get_values`. It misses on the first pull of a step."""
        self._result_per_table: dict[DenseTable, PullResult] = {}
        self._is_last_use: Callable[[], bool] | None = None
        """None while the results are single-use."""
        self._requested_tables: dict[DenseTable, None] = {}
        self._served_tables: set[DenseTable] = set()
        self._viewed_tables: tuple[DenseTable, ...] = ()
        self._live_flat_arrays: list[weakref.ref[np.ndarray]] = []

    def get_values(self, table: DenseTable, out: np.ndarray | None) -> np.ndarray | None:
        """Return the values, in `out` or in an array that the caller owns, or None on a miss."""
        self._requested_tables[table] = None
        if table not in self._served_tables:
            result = self._result_per_table.get(table)
            if result and out is None and not self._viewed_tables:
                self._create_views(result)
            if table not in self._views:
                self._served_tables.add(table)
                return self._extract_table(result, table, out) if result else None
        values = self._views.pop(table, None)
        if values is None or out is None:
            return values
        out[...] = values
        return out

    def store_single_use(self, result: PullResult) -> None:
        """The cache must have been invalidated."""
        self._result_per_table, self._is_last_use = dict.fromkeys(result.dense_tables, result), None

    def store_reusable(self, result: PullResult, is_last_use: Callable[[], bool]) -> None:
        """`is_last_use` tells whether a newer result will arrive before the next step."""
        self._is_last_use = is_last_use
        self._result_per_table.update(dict.fromkeys(result.dense_tables, result))

    def get_requested_tables(self) -> tuple[DenseTable, ...]:
        """The tables that the script has pulled since `pop_requested_tables`."""
        return tuple(self._requested_tables)

    def pop_requested_tables(self) -> tuple[DenseTable, ...]:
        """Also invalidates the cache. These tables will probably be pulled in the next step too."""
        self.invalidate()
        tables, self._requested_tables = tuple(self._requested_tables), {}
        return tables

    def begin_step(self) -> None:
        """Allow every table to be served again."""
        if self._viewed_tables and not self._is_last_use:  # `pop_view` records nothing.
            popped_tables = [table for table in self._viewed_tables if table not in self._views]
            self._requested_tables = dict.fromkeys(popped_tables) | self._requested_tables
        self._viewed_tables = ()
        self._served_tables.clear()
        self._views.clear()

    def drop_results(self) -> None:
        self._result_per_table = {}

    def invalidate(self) -> None:
        self.begin_step()
        self._result_per_table = {}

    def reset(self) -> None:
        """At the end of a session."""
        self.pop_requested_tables()
        self._is_last_use = None

    def _create_views(self, result: PullResult) -> None:
        is_reusable = self._is_last_use is not None
        if len(result.dense_tables) < (_MIN_TABLES_FOR_BULK_COPY if is_reusable else 2):
            return
        live_arrays = [reference for reference in self._live_flat_arrays if reference() is not None]
        if len(live_arrays) >= _MAX_LIVE_FLAT_ARRAYS:
            return
        flat_values = result.dense_values.copy() if is_reusable else result.dense_values
        self._live_flat_arrays = [*live_arrays, weakref.ref(flat_values)]
        views = result.create_views(flat_values)
        for table in self._served_tables:
            views.pop(table, None)
        self._views.update(views)
        self._viewed_tables = tuple(views)
        self._served_tables.update(views)

    def _extract_table(
        self, result: PullResult, table: DenseTable, out: np.ndarray | None
    ) -> np.ndarray:
        if self._is_last_use is None:
            return result.extract_table(table, out, allow_view=True)
        # If `is_last_use` is wrong, each dropped table costs a round trip, so drop only a few.
        has_few_tables = len(result.dense_tables) < _MIN_TABLES_FOR_BULK_COPY
        is_last_use = has_few_tables and out is None and self._is_last_use()
        if is_last_use:
            self._result_per_table.pop(table, None)
        return result.extract_table(table, out, allow_view=is_last_use)
