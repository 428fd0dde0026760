"""The tables that a script has declared, which each new session declares again."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from psstrategy.errors import MismatchError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.tables import decode_dense_slice
from psstrategy.worker.rows.sender import send_initial_rows
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.warm_start_log import WarmStartLog
from psstrategy.worker.table_handles import DenseTable, SparseTable, Table

_RESTART_ADVICE = "to change the model, start a job with --init-from and a new checkpoint directory"
_MAX_LISTED_TABLES = 20


class TableRegistry:
    """Also checks that the script's model matches the checkpoint from which the job resumed."""

    def __init__(self, rank: int, prints_placement: bool) -> None:
        self._rank, self._prints_placement = rank, prints_placement and rank == 0
        self._tables: set[Table] = set()
        self._table_per_name: dict[str, Table] = {}
        self._table_per_id: dict[int, Table] = {}
        self._initial_values_per_table: dict[Table, np.ndarray] = {}
        self._restored_names: Sequence[str] = ()
        self._required_names: Sequence[str] = ()
        self._is_recoverable = self._has_begun_training = False
        self._warm_start_log = WarmStartLog(is_enabled=rank == 0)

    def record_first_join(self, response: pb.JoinResponse) -> None:
        self._is_recoverable = response.is_recoverable
        self._warm_start_log.report_source(response)
        self._restored_names = list(response.restored_table_names)
        self._required_names = list(response.initial_table_names) if self._rank == 0 else ()

    def get_table(self, table_id: int) -> Table:
        return self._table_per_id[table_id]

    def validate_table_keys(self, value_per_table: Any) -> None:
        if not isinstance(value_per_table, Mapping):
            raise TypeError(
                f"expected a dict keyed by tables, not {type(value_per_table).__name__}"
            )
        if not self._tables.issuperset(value_per_table):
            unknown_key = next(key for key in value_per_table if key not in self._tables)
            raise TypeError(
                f"{unknown_key!r} is not a table of this job: use a table that job.dense or "
                "job.sparse returned"
            )

    def declare_table(
        self, session: WorkerSession, table: Table, initial_values: np.ndarray | None
    ) -> None:
        """Safe to repeat in a new session if it is interrupted."""
        name, restored_names = table.name, self._restored_names
        if name in self._table_per_name:
            raise ValueError(f"table {name!r} is declared twice: keep and reuse the first")
        is_before_training = not (self._has_begun_training or table.is_optional)
        if restored_names and is_before_training and name not in restored_names:
            raise MismatchError(
                f"table {name!r} is not in the checkpoint, which has "
                f"{', '.join(map(repr, restored_names[:_MAX_LISTED_TABLES]))}; {_RESTART_ADVICE}"
            )
        response = self._send_declaration(session, table, initial_values, is_before_training)
        table.is_new = response.is_new
        if not table.is_optional:
            self._warm_start_log.report_table(name, response.warm_start_notes)
        self._tables.add(table)
        self._table_per_name[name] = table
        # They are needed again only if the job rolls back to before the table's first checkpoint.
        if initial_values is not None and self._is_recoverable and name not in restored_names:
            self._initial_values_per_table[table] = initial_values.copy()

    def redeclare_tables(self, session: WorkerSession) -> None:
        for table in self._table_per_name.values():
            self._send_declaration(session, table, self._initial_values_per_table.get(table), False)

    def begin_training(self) -> None:
        """Call before a push or a loop, by which time the model must be complete."""
        if self._has_begun_training:
            return
        for name in self._required_names:
            if name not in self._table_per_name:
                raise MismatchError(
                    f"the checkpoint has table {name!r}, which this script has not declared; "
                    + _RESTART_ADVICE
                )
        self._warm_start_log.report_unused_tables(self._table_per_name)
        self._has_begun_training = True

    def _send_declaration(
        self,
        session: WorkerSession,
        table: Table,
        initial_values: np.ndarray | None,
        is_before_training: bool,
    ) -> pb.DeclareTableResponse:
        initial_rows = table.initial_rows if isinstance(table, SparseTable) else None
        send_request = partial(
            session.coordinator.declare_table,
            table.spec,
            is_before_training,
            has_initial_rows=initial_rows is not None,
        )
        response = send_request()
        table.set_placement(response.table_id, list(map(decode_dense_slice, response.slices)))
        self._table_per_id[table.table_id] = table
        if response.must_initialize:
            if isinstance(table, SparseTable):
                send_initial_rows(session, table)
            else:
                assert isinstance(table, DenseTable) and initial_values is not None
                session.shard_client.initialize_table(table, initial_values)
            send_request(has_initialized=True)
        if self._prints_placement:
            placement = ", ".join(
                f"[{start}:{stop}] on server {shard_index}"
                for shard_index, start, stop in table.slices
            )
            placement = placement or f"rows partitioned by id over {len(session.channels)} servers"
            print(f"table {table.name!r}: {placement}", flush=True)
        return response
