"""Writes one shard's tables to a checkpoint, and restores them. File I/O is off the event loop."""

import asyncio
from typing import TYPE_CHECKING, Any

from psstrategy import checkpoint
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables import DenseState, RowChunk, SparseSnapshot
from psstrategy.transport.errors import SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory


def restore_tables(
    directory: "CheckpointDirectory", checkpoint_name: str, store: TableStore
) -> str:
    """Fill a store that is not in use yet. Blocks. Returns the reason if a file is corrupt."""
    name_per_table_id = {table_id: spec.name for table_id, spec in store.specs.items()}
    dense_ranges = {
        name_per_table_id[table_id]: dense_range
        for table_id, dense_range in store.dense_ranges.items()
    }
    row_sinks = {
        spec.name: store.get_sparse_shard(table_id) for table_id, spec in store.sparse_specs.items()
    }
    try:
        dense_states = directory.restore(
            directory.read_manifest(checkpoint_name),
            dense_ranges,
            row_sinks,
            shard_index=store.shard_index,
            shard_count=store.shard_count,
        )
    except checkpoint.CorruptCheckpointError as error:
        return str(error)
    for table_id in store.dense_ranges:
        store.dense.load_state(table_id, dense_states.pop(name_per_table_id[table_id]))
    return ""


class CheckpointPartWriter:
    """Snapshots the tables when it is created, and writes them while training continues."""

    def __init__(
        self, directory: "CheckpointDirectory", spec: pb.SnapshotSpec, store: TableStore
    ) -> None:
        self.checkpoint_name = spec.checkpoint_name
        loop = asyncio.get_running_loop()
        dense_states: dict[str, tuple[int, DenseState]] = {}
        self._row_sources: dict[str, _EventLoopRowSource] = {}
        for table_id in spec.table_ids:
            name = store.specs[table_id].name
            if table_id in store.dense_ranges:
                start, _ = store.dense_ranges[table_id]
                dense_states[name] = start, store.dense.export_state(table_id)
            elif table_id in store.sparse_specs:
                snapshot = store.get_sparse_shard(table_id).create_snapshot(spec.is_incremental)
                self._row_sources[name] = _EventLoopRowSource(snapshot, loop)
        self._part = loop.run_in_executor(
            None,
            (directory.open_tag(spec.tag) if spec.tag else directory).write_part,
            spec.checkpoint_name,
            store.shard_index,
            dense_states,
            self._row_sources,
        )
        self._part.add_done_callback(self._finish_write)

    async def wait_for_part(self) -> dict[str, Any]:
        """Return the part's record once its files are durable."""
        return await asyncio.shield(self._part)

    def close(self) -> None:
        """Release the snapshots, and so their tables. A write that still needs them fails."""
        for row_source in self._row_sources.values():
            row_source.close()

    def _finish_write(self, part: "asyncio.Future[dict[str, Any]]") -> None:
        self.close()
        if not part.cancelled():
            part.exception()  # After a rollback the result is not awaited, which asyncio would log.


class _EventLoopRowSource:
    """A `RowSource` for the writer thread. It reads rows on the event loop, which owns them."""

    def __init__(self, snapshot: SparseSnapshot, loop: asyncio.AbstractEventLoop) -> None:
        self.update_count, self.row_count = snapshot.update_count, snapshot.row_count
        self.is_full, self.removed_ids = snapshot.is_full, snapshot.removed_ids
        self.admission_counts, self.decay_clock = snapshot.admission_counts, snapshot.decay_clock
        self._snapshot: SparseSnapshot | None = snapshot
        self._loop = loop

    def pop_chunk(self, max_bytes: int) -> RowChunk | None:
        return asyncio.run_coroutine_threadsafe(self._pop_on_loop(max_bytes), self._loop).result()

    def close(self) -> None:
        if self._snapshot:
            self._snapshot.close()
            self._snapshot = None

    async def _pop_on_loop(self, max_bytes: int) -> RowChunk | None:
        if self._snapshot is None:
            raise SupersededError("the job has rolled back")
        return self._snapshot.pop_chunk(max_bytes)
