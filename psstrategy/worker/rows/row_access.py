"""`assign_rows`, `delete_rows`, `replace_rows` and `iter_rows`, for a job's table handles."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from psstrategy.consistency.mode_policy import ModePolicy
from psstrategy.consistency.row_writes import RowWriteKind, RowWriteSite, RowWriteVerdict
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.rows.redo_log import RowWriteLog
from psstrategy.worker.rows.row_write import RowBatch, RowWriteHeader
from psstrategy.worker.rows.scanner import RowScanner
from psstrategy.worker.rows.sender import send_write
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.table_handles import SparseTable

_WARNING_PER_VERDICT = {
    RowWriteVerdict.REPEATED: "was skipped, because the job has applied it before",
    RowWriteVerdict.INSERT_MISSING: (
        "stored only the ids that had no row, because the job has trained since the script's "
        "earlier run wrote other ids there"
    ),
}
_METHOD_NAME_PER_KIND = {RowWriteKind.DELETE: "delete_rows", RowWriteKind.REPLACE: "replace_rows"}

_logger = logging.getLogger("psstrategy")


class RowAccess:
    """The `RowBackend` of a job. Each public method is one call of the job."""

    def __init__(
        self,
        guard: CallGuard,
        manager: SessionManager,
        state: WorkerState,
        log: RowWriteLog,
        policy: ModePolicy,
    ) -> None:
        self._guard, self._manager, self._state = guard, manager, state
        self._log, self._policy = log, policy
        join_response = manager.get_session().join_response
        self._has_joined_later = join_response.is_late_joiner or bool(
            join_response.restored_table_names
        )
        self._write_count = 0
        self._write_count_per_site: Counter[RowWriteSite] = Counter()
        self._warnings: set[str] = set()

    def write_rows(
        self,
        table: SparseTable,
        kind: RowWriteKind,
        ids: Any,
        values: Any,
        durable: bool,
        skip_on_replay: bool,
    ) -> None:
        batch = RowBatch.create(table, kind, ids, values)
        self._guard.run_call(self._write_batch, batch, durable, skip_on_replay)

    def iter_rows(
        self, table: SparseTable, chunk_size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        guard, run_with_rejoin, scanner = (
            self._guard,
            self._manager.run_with_rejoin,
            RowScanner(table),
        )
        guard.run_call(run_with_rejoin, self._apply_earlier_pushes)
        while not scanner.is_finished:
            ids, values = guard.run_call(run_with_rejoin, scanner.read_rows)
            for start in range(0, len(ids), chunk_size):
                yield ids[start : start + chunk_size], values[start : start + chunk_size]

    def _write_batch(self, batch: RowBatch, durable: bool, skip_on_replay: bool) -> None:
        if not len(batch.ids) and batch.kind is not RowWriteKind.REPLACE:
            return
        manager, state, header = (
            self._manager,
            self._state,
            self._create_header(batch, skip_on_replay),
        )
        attempt_count = 0

        def write_in_session(session: WorkerSession) -> None:
            nonlocal attempt_count
            if state.is_stale and not durable:  # The batch is repeated, and its write with it.
                return
            self._apply_earlier_pushes(session)
            attempt_count += 1
            verdict = send_write(session, batch, header, is_retry=attempt_count > 1)
            session.communicator.invalidate_values()
            self._warn_once(batch, verdict)
            if not (durable and manager.is_recoverable) or verdict is RowWriteVerdict.REPEATED:
                return
            # In a loop, a resent write would precede the pushes that the rollback repeats.
            if state.loop or not self._log.try_append(batch, header):
                manager.save_row_writes()

        manager.run_with_rejoin(write_in_session)

    def _apply_earlier_pushes(self, session: WorkerSession) -> None:
        """A blocking push is applied already, and a flush would end its step too early."""
        if not self._policy.push_waits_for_workers:
            session.communicator.flush()

    def _create_header(self, batch: RowBatch, skip_on_replay: bool) -> RowWriteHeader:
        state = self._state
        self._write_count += 1
        if state.loop or not skip_on_replay:
            return RowWriteHeader(self._write_count)
        site = RowWriteSite(state.next_loop_id, batch.table.name, batch.kind)
        self._write_count_per_site[site] += 1
        has_pushed = state.push_count > 0
        return RowWriteHeader(
            self._write_count,
            state.next_loop_id,
            xxhash.xxh3_64_intdigest(batch.ids.data, seed=self._write_count_per_site[site]),
            may_be_repeated=self._has_joined_later and not has_pushed,
            may_be_duplicated=self._manager.worker_count > 1 and not has_pushed,
        )

    def _warn_once(self, batch: RowBatch, verdict: RowWriteVerdict) -> None:
        if outcome := _WARNING_PER_VERDICT.get(verdict):
            method_name = _METHOD_NAME_PER_KIND.get(batch.kind, "assign_rows")
            warning = f"table {batch.table.name!r}: {method_name} {outcome}"
            if warning not in self._warnings:
                self._warnings.add(warning)
                _logger.warning("%s; pass skip_on_replay=False to write in any case", warning)
