"""Writes one shard's part of a checkpoint as a sequence of size-limited safetensors files."""

import posixpath
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Protocol

import numpy as np
import xxhash

from psstrategy.checkpoint.layout import format_shard_file_name
from psstrategy.checkpoint.manifest import Record
from psstrategy.checkpoint.non_finite import has_non_finite_value
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.tensor_file import Tensors, encode_tensors
from psstrategy.executors import create_executor
from psstrategy.tables import DecayClock, DenseState, RowChunk

# A file's header lists its tensors, so a file is buffered in memory before it is written.
FILE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20
_MAX_PENDING_SYNC_COUNT = 16


class ChunkedSnapshot(Protocol):
    """A snapshot of a sparse table that is consumed in chunks."""

    @property
    def update_count(self) -> int: ...
    @property
    def row_count(self) -> int: ...
    @property
    def is_full(self) -> bool: ...
    @property
    def removed_ids(self) -> np.ndarray: ...
    @property
    def admission_counts(self) -> Mapping[str, np.ndarray]: ...
    @property
    def decay_clock(self) -> DecayClock | None: ...
    def pop_chunk(self, max_bytes: int) -> RowChunk | None: ...


class _BlockWriter:
    """Packs the blocks of all tables into files.

    Buffering, writing and fsync run on separate threads, as a pipeline over successive files.
    """

    def __init__(
        self,
        storage: Storage,
        checkpoint_name: str,
        shard_index: int,
        write_executor: Executor,
        sync_executor: Executor,
    ) -> None:
        self.non_finite_tables: set[str] = set()
        self._storage = storage
        self._checkpoint_name, self._shard_index = checkpoint_name, shard_index
        self._write_executor, self._sync_executor = write_executor, sync_executor
        self._file_writes: list[Future[Record]] = []
        self._pending_syncs: deque[Future[None]] = deque()
        self._blocks: list[Record] = []
        self._tensors: Tensors = {}
        self._buffered_bytes = 0

    def add_block(
        self, table_name: str, kind: str, tensors: Mapping[str, np.ndarray], **attributes: int
    ) -> None:
        if has_non_finite_value(tensors.values()):
            self.non_finite_tables.add(table_name)
        for field, tensor in tensors.items():
            self._tensors[f"{len(self._blocks)}.{field}"] = tensor
            self._buffered_bytes += tensor.nbytes
        self._blocks.append({"table": table_name, "kind": kind, **attributes})
        if self._buffered_bytes > FILE_BYTES - BLOCK_BYTES // 2:
            self._submit_file()

    def flush_files(self) -> list[Record]:
        """Wait until every block is durable, and return the record of each file."""
        if self._blocks:
            self._submit_file()
        files = [write.result() for write in self._file_writes]
        for sync in self._pending_syncs:
            sync.result()
        return files

    def _submit_file(self) -> None:
        if self._file_writes:
            self._file_writes[-1].result()  # Limits memory to two files.
        file_name = format_shard_file_name(self._shard_index, len(self._file_writes))
        self._file_writes.append(
            self._write_executor.submit(self._write_file, file_name, self._blocks, self._tensors)
        )
        self._blocks, self._tensors, self._buffered_bytes = [], {}, 0

    def _write_file(self, file_name: str, blocks: list[Record], tensors: Tensors) -> Record:
        path = f"{self._checkpoint_name}/{file_name}"
        record, sync_file = write_shard_file(self._storage, path, blocks, tensors)
        self._pending_syncs.append(self._sync_executor.submit(sync_file))
        if len(self._pending_syncs) > _MAX_PENDING_SYNC_COUNT:
            self._pending_syncs.popleft().result()
        return record


def write_shard_file(
    storage: Storage, path: str, blocks: list[Record], tensors: Tensors
) -> tuple[Record, Callable[[], None]]:
    """Return the file's record in the manifest, and a function that makes the file durable."""
    buffers, checksum = encode_tensors(tensors), xxhash.xxh3_64()
    for buffer in buffers:
        checksum.update(buffer)
    record = {
        "name": posixpath.basename(path),
        "bytes": sum(map(len, buffers)),
        "checksum": checksum.hexdigest(),
        "blocks": blocks,
    }
    return record, storage.write_file(path, buffers)


def _write_dense_table(
    writer: _BlockWriter, table_name: str, offset: int, dense_state: DenseState
) -> Record:
    values, optimizer_state = dense_state.values, dense_state.state
    slot_count = len(optimizer_state)
    values_per_block = max(1, BLOCK_BYTES // (values.itemsize * (1 + slot_count)))
    for start in range(0, len(values), values_per_block):
        stop = min(start + values_per_block, len(values))
        tensors = {"values": values[start:stop], "state": optimizer_state[:, start:stop]}
        writer.add_block(table_name, "dense", tensors, start=offset + start, stop=offset + stop)
    return {"updates": int(dense_state.update_count), "slots": slot_count}


def _write_sparse_table(writer: _BlockWriter, table_name: str, snapshot: ChunkedSnapshot) -> Record:
    removed_ids = np.asarray(() if snapshot.is_full else snapshot.removed_ids, np.int64)
    ids_per_block = BLOCK_BYTES // removed_ids.itemsize
    for start in range(0, len(removed_ids), ids_per_block):
        writer.add_block(table_name, "removed", {"ids": removed_ids[start : start + ids_per_block]})
    written_count = 0
    while (chunk := snapshot.pop_chunk(BLOCK_BYTES)) is not None:
        if len(chunk.ids):
            timestamps = {} if chunk.timestamps is None else {"stamps": chunk.timestamps}
            tensors = {"ids": chunk.ids, "rows": chunk.rows, **timestamps}
            writer.add_block(table_name, "rows", tensors)
            written_count += len(chunk.ids)
    if snapshot.admission_counts:
        writer.add_block(table_name, "sightings", snapshot.admission_counts)
    return {
        "updates": int(snapshot.update_count),
        "full": bool(snapshot.is_full),
        "rows": int(snapshot.row_count),
        "written": written_count,
        "removed": len(removed_ids),
    } | ({"decay_clock": list(snapshot.decay_clock)} if snapshot.decay_clock else {})


def write_part(
    storage: Storage,
    checkpoint_name: str,
    shard_index: int,
    dense_states: Mapping[str, tuple[int, DenseState]],
    snapshots: Mapping[str, ChunkedSnapshot],
) -> Record:
    storage.create_directory(checkpoint_name)
    with (
        create_executor(2, "checkpoint-sync") as sync_executor,
        create_executor(1, "checkpoint-write") as write_executor,
    ):
        writer = _BlockWriter(storage, checkpoint_name, shard_index, write_executor, sync_executor)
        # Sparse tables are first, because pushes copy on write until a snapshot is consumed.
        part = {
            "shard": shard_index,
            "sparse": {
                table_name: _write_sparse_table(writer, table_name, snapshot)
                for table_name, snapshot in snapshots.items()
            },
            "dense": {
                table_name: _write_dense_table(writer, table_name, int(offset), state)
                for table_name, (offset, state) in dense_states.items()
            },
            "files": writer.flush_files(),
        }
    if writer.non_finite_tables:  # The coordinator then refuses to publish the checkpoint.
        part["non_finite_tables"] = sorted(writer.non_finite_tables)
    storage.sync_directory(checkpoint_name)
    return part
