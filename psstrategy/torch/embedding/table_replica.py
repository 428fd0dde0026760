"""One embedding's table in a job: its declaration, and the writes that reach it."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from psstrategy.optim import Optimizer
from psstrategy.tables import derive_stream_key
from psstrategy.torch.embedding.row_sources import EditedRows, RowSource
from psstrategy.torch.embedding.server_rows import RowReader, ServerRows
from psstrategy.torch.embedding.table_module import TableModule
from psstrategy.worker import DeferredRows, Job, Rows, SparseTable

_CHUNK_VALUE_COUNT = 1 << 20


class TableReplica:
    """Declares the table. The module's rows become its initial rows, if the table is new."""

    def __init__(
        self,
        job: Job,
        name: str,
        module: TableModule,
        optimizer: Optimizer,
        make_reader: Callable[[SparseTable], RowReader],
    ) -> None:
        self.weight, self._job, self._state = module.weight, job, module.weight.table
        state, options = self._state, module.table_options
        if state.initial_rows.stream.key is None:
            state.initial_rows.stream.key = derive_stream_key(options["seed"], name)
        zero_id = _find_zero_id(module)
        self.table = job.sparse(
            name,
            state.dim,
            optimizer,
            initializer=state.initial_rows.to_initializer(),
            initial_rows=_make_row_iterator(state.source, zero_id, module.padding_idx),
            **options,
        )
        self._server_rows = ServerRows(job, self.table, make_reader(self.table), zero_id)
        state.attach_source(self._server_rows)

    def get_gradient(self) -> Rows | DeferredRows | None:
        keep_occurrences, zero_id = self.table.spec.admit_after > 1, self._server_rows.zero_id
        rows = self.weight.accumulator.get_pushed_rows(keep_occurrences)
        if rows and zero_id is not None and (np.asarray(rows.ids) == zero_id).any():
            raise ValueError(
                f"table {self.table.name!r}: padding_idx={zero_id} has a gradient, but cannot be "
                "trained: look it up through the module, or pass padding_idx to F.embedding"
            )
        return rows

    def find_changed_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and values of the staged writes that differ from the servers' rows."""
        state, server_rows = self._state, self._server_rows
        source = state.source
        if isinstance(source, EditedRows) and source.base is server_rows:
            ids = source.list_edited_ids()
        elif source.initial_rows.is_close(server_rows.initial_rows):
            ids = np.union1d(source.take_snapshot().ids, server_rows.take_snapshot().ids)
        elif state.num_embeddings is not None:
            ids = np.arange(state.num_embeddings)
        else:
            raise self.make_write_error("its initializer is fixed once it is declared")
        values = source.read_rows(ids)
        # Values that the script read in a lower precision come back rounded.
        new_rows, old_rows = map(self.weight.convert_rows, (values, server_rows.read_rows(ids)))
        is_changed = (new_rows != old_rows).any(dim=1).numpy(force=True)
        if server_rows.zero_id is not None and server_rows.zero_id in ids[is_changed]:
            raise self.make_write_error("its padding row is fixed once it is declared")
        return ids[is_changed], values[is_changed]

    def make_write_error(self, reason: str) -> ValueError:
        return ValueError(
            f"table {self.table.name!r} was changed outside the optimizer, but {reason}: load or "
            "initialize rows before creating the DistributedOptimizer, write them with "
            f"optimizer.tables[{self.table.name!r}].assign_rows, or call optimizer.pull() to "
            "discard the change"
        )


def _find_zero_id(module: TableModule) -> int | None:
    """Return the padding id, if its row is zero and is not to be stored.

    A bounded table stores it unless it could be evicted, since a tied output layer trains it.
    """
    state, options = module.weight.table, module.table_options
    may_evict = options["max_age"] is not None or options["max_rows"] is not None
    if module.padding_idx is None or (state.num_embeddings is not None and not may_evict):
        return None
    if isinstance(state.source, ServerRows):  # An earlier job's, which may be closed.
        return state.source.zero_id
    return None if state.read_rows(np.array([module.padding_idx])).any() else module.padding_idx


def _make_row_iterator(
    source: RowSource, zero_id: int | None, padding_id: int | None
) -> Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]] | None:
    """Return `Job.sparse`'s `initial_rows`, or None if no row needs to be stored."""

    @functools.cache
    def list_rows() -> tuple[RowSource, np.ndarray]:
        rows = source.take_snapshot()
        # A nonzero padding row is stored, so that an export has it.
        extra_ids = np.array([] if padding_id is None else [padding_id], np.int64)
        if not rows.initial_rows.is_constant:
            extra_ids = np.union1d(extra_ids, rows.initial_rows.stream.list_early_ids())
        ids = (
            np.concatenate([rows.ids, np.setdiff1d(extra_ids, rows.ids)])
            if len(extra_ids)
            else rows.ids
        )
        return rows, ids if zero_id is None else ids[ids != zero_id]

    def iter_rows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows, ids = list_rows()
        chunk_size = max(_CHUNK_VALUE_COUNT // source.initial_rows.dim, 1)
        for start in range(0, len(ids), chunk_size):
            chunk_ids = ids[start : start + chunk_size]
            yield chunk_ids, rows.read_rows(chunk_ids)

    # An earlier job's rows are read only if the table is new: a resume does not need them.
    return iter_rows if isinstance(source, ServerRows) or len(list_rows()[1]) else None
