"""Writes of rows: staged in chunks by a worker, then applied or discarded by the coordinator."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from psstrategy.consistency.row_writes import RowWriteKind
from psstrategy.server.shard.memory_budget import RowMemoryBudget
from psstrategy.server.shard.row_write_notices import RowWriteNotices
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables import SparseShard
from psstrategy.transport.generated import psstrategy_pb2 as pb


@dataclass
class _StagedChunk:
    ids: np.ndarray
    values: np.ndarray
    growth_bytes: int | None = None


@dataclass
class _StagedWrite:
    table_id: int
    kind: RowWriteKind
    chunks: list[_StagedChunk] = field(default_factory=list)
    row_count: int = 0
    reserved_bytes: int = 0


class RowWriteStage:
    """The caller must flush the queued row updates before it stages or commits."""

    def __init__(self, store: TableStore, memory_budget: RowMemoryBudget) -> None:
        self.notices = RowWriteNotices()
        self._store, self._memory_budget = store, memory_budget
        self._write_per_key: dict[tuple[int, int], _StagedWrite] = {}
        """By incarnation and write number."""

    @property
    def reserved_bytes(self) -> int:
        return sum(write.reserved_bytes for write in self._write_per_key.values())

    def stage_chunk(
        self,
        incarnation: int,
        message: pb.RowWriteChunk,
        ids: np.ndarray,
        values: np.ndarray,
        push_reserved_bytes: int,
    ) -> str:
        """Return the reason if the chunk is rejected, or else an empty string."""
        key = incarnation, message.write_number
        write = self._write_per_key.setdefault(
            key, _StagedWrite(message.table_id, RowWriteKind(message.kind))
        )
        if message.chunk_index < len(write.chunks):  # It was resent on a new connection.
            return ""
        if (message.chunk_index, message.table_id) != (len(write.chunks), write.table_id):
            raise ValueError(f"malformed message: unexpected chunk {message.chunk_index} of rows")
        other_reserved_bytes = push_reserved_bytes + self.reserved_bytes - write.reserved_bytes
        write.chunks.append(chunk := _StagedChunk(ids, values))
        write.row_count += len(ids)
        if rejection_reason := self._reserve_memory(write, other_reserved_bytes):
            del self._write_per_key[key]
            return rejection_reason
        if message.is_initialization:
            self._apply_write(self._write_per_key.pop(key), inserts_only_missing_rows=False)
        else:  # The worker reuses its buffers after the response.
            chunk.ids, chunk.values = ids.copy(), values.copy()
        return ""

    def discard_write(self, incarnation: int, write_number: int) -> None:
        self._write_per_key.pop((incarnation, write_number), None)

    def commit_writes(self, commits: Iterable[pb.RowWriteCommit]) -> None:
        """Idempotent."""
        for commit in commits:
            write = self._write_per_key.pop((commit.incarnation, commit.write_number), None)
            if write and commit.is_applied:
                self._apply_write(write, commit.inserts_only_missing_rows)

    def retain_workers(self, incarnations: Collection[int]) -> None:
        """Discard what fenced workers have staged."""
        self._write_per_key = {
            key: write for key, write in self._write_per_key.items() if key[0] in incarnations
        }
        self.notices.retain_workers(incarnations)

    def _reserve_memory(self, write: _StagedWrite, other_reserved_bytes: int) -> str:
        if write.kind is RowWriteKind.DELETE:
            return ""
        table, budget = self._store.get_sparse_shard(write.table_id), self._memory_budget
        copy_bytes = write.chunks[-1].ids.nbytes + write.chunks[-1].values.nbytes
        write.reserved_bytes = table.bound_growth_bytes(write.row_count)
        if not budget.has_capacity(write.reserved_bytes + copy_bytes + other_reserved_bytes):
            for chunk in write.chunks:
                if chunk.growth_bytes is None:
                    chunk.growth_bytes = table.compute_growth_bytes(chunk.ids)
            growth_bytes = sum(chunk.growth_bytes or 0 for chunk in write.chunks)
            write.reserved_bytes = min(write.reserved_bytes, growth_bytes)
            # Like a push, a small write to stored rows succeeds at the limit.
            needs_memory = write.reserved_bytes or len(write.chunks) > 1
            required_bytes = write.reserved_bytes + copy_bytes + other_reserved_bytes
            if needs_memory and not budget.has_capacity(required_bytes):
                return budget.describe_rejection(table.spec.name, "write")
        budget.consume_bytes(copy_bytes)
        return ""

    def _apply_write(self, write: _StagedWrite, inserts_only_missing_rows: bool) -> None:
        table = self._store.get_sparse_shard(write.table_id)
        self._memory_budget.consume_bytes(write.reserved_bytes)
        if write.kind is RowWriteKind.REPLACE:
            table.clear()
            self.notices.record_write(write.table_id, None, resets_state=True)
        if inserts_only_missing_rows:  # Decided for all chunks first, since they may share ids.
            for chunk in write.chunks:
                is_missing = ~table.contains(chunk.ids)
                chunk.ids, chunk.values = chunk.ids[is_missing], chunk.values[is_missing]
        write.chunks.reverse()
        while write.chunks:  # Each chunk's memory is freed as the table grows.
            chunk = write.chunks.pop()
            _apply_chunk(table, write.kind, chunk)
            self._store.row_averager.drop_rows(write.table_id, chunk.ids)
            resets_state = write.kind is not RowWriteKind.OVERWRITE
            self.notices.record_write(write.table_id, chunk.ids, resets_state)


def _apply_chunk(table: SparseShard, kind: RowWriteKind, chunk: _StagedChunk) -> None:
    if kind is RowWriteKind.DELETE:
        table.delete_rows(chunk.ids)
    elif kind is RowWriteKind.OVERWRITE:
        table.write_rows(chunk.ids, chunk.values)
    else:
        table.assign_rows(chunk.ids, chunk.values)
