"""One shard's tables."""

import numpy as np

from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.kernels.thread_pool import run_in_parallel
from psstrategy.server.shard.row_averaging import RowAverager
from psstrategy.server.shard.row_updates import RowUpdateQueue
from psstrategy.strategy import Settings
from psstrategy.tables import (
    DenseSpec,
    DenseStore,
    KernelThreadPool,
    SparseShard,
    SparseSpec,
)
from psstrategy.transport.arena import Arena
from psstrategy.transport.generated import psstrategy_pb2 as pb


class TableStore:
    """Tables by id, with the threads and the scratch memory of their kernels."""

    def __init__(self, settings: Settings, shard_index: int, shard_count: int) -> None:
        self.shard_index, self.shard_count = shard_index, shard_count
        self.specs: dict[int, DenseSpec | SparseSpec] = {}
        self.sparse_specs: dict[int, SparseSpec] = {}
        self.dense = DenseStore()
        self.dense_ranges: dict[int, tuple[int, int]] = {}
        """The start and stop of this shard's slice, for each dense table that has one here."""
        self._sparse_shards: dict[int, SparseShard] = {}
        self.update_pool = KernelThreadPool(settings.push_thread_count)
        adds_deltas = get_mode_policy(settings.mode).pushes_deltas
        self.row_updates = RowUpdateQueue(self._sparse_shards, adds_deltas, self.update_pool)
        self.row_averager = RowAverager(self._sparse_shards)
        self.scratch_arena = Arena(shareable=False)
        self._dense_read_pool = KernelThreadPool(settings.dense_read_thread_count)
        self._lookup_pool = KernelThreadPool(settings.lookup_thread_count)

    def add_table(
        self, table_id: int, spec: DenseSpec | SparseSpec, dense_range: tuple[int, int] | None
    ) -> None:
        """Idempotent. `dense_range` is None unless this shard stores a slice of a dense table."""
        if table_id in self.specs:
            return
        if isinstance(spec, SparseSpec):
            self.add_sparse_shard(table_id, self.create_sparse_shard(spec))
        elif dense_range:
            start, stop = dense_range
            self.dense.add_table(table_id, stop - start, spec.optimizer)
            self.dense_ranges[table_id] = dense_range
        self.specs[table_id] = spec

    def create_sparse_shard(self, spec: SparseSpec) -> SparseShard:
        return SparseShard(spec, self.shard_index, self.shard_count, self.update_pool)

    def add_sparse_shard(self, table_id: int, sparse_shard: SparseShard) -> None:
        self._sparse_shards[table_id] = sparse_shard
        self.specs[table_id] = self.sparse_specs[table_id] = sparse_shard.spec

    def get_sparse_shard(self, table_id: int) -> SparseShard:
        """The caller must have flushed `row_updates`, or it would see outdated rows."""
        if self.row_updates.leased_ranks:
            raise RuntimeError(f"sparse table {table_id} was accessed with row updates queued")
        return self._sparse_shards[table_id]

    def get_usage(self, table_id: int) -> pb.TableUsage:
        if table_id in self.sparse_specs:
            sparse_shard = self.get_sparse_shard(table_id)
            return pb.TableUsage(row_count=len(sparse_shard), size_bytes=sparse_shard.nbytes)
        size_bytes = self.dense.get_size_bytes(table_id) if table_id in self.dense_ranges else 0
        return pb.TableUsage(size_bytes=size_bytes)

    def read_dense(self, table_ids: tuple[int, ...], output: np.ndarray) -> None:
        self.dense.select(table_ids).read(output, self._dense_read_pool)

    def look_up_rows(self, table_id: int, ids: np.ndarray, output: np.ndarray) -> None:
        self.get_sparse_shard(table_id).lookup(ids, output, self._lookup_pool)

    def look_up_tables(self, lookups: list[tuple[int, np.ndarray, np.ndarray]]) -> None:
        """Call `look_up_rows` with each of `lookups`."""
        # A sparse shard is not thread-safe, so two lookups of one table must not overlap.
        has_distinct_tables = len({table_id for table_id, _, _ in lookups}) == len(lookups)
        thread_pool = self._lookup_pool if has_distinct_tables else None
        float_count = sum([output.size for _, _, output in lookups])
        run_in_parallel(thread_pool, self.look_up_rows, lookups, float_count)

    def close(self) -> None:
        """Free the tables now, even if a traceback or a cancelled task references the store."""
        self.row_updates.clear()
        self.row_averager.end_round()
        self._sparse_shards.clear()
        self.dense = DenseStore()
        del self.scratch_arena
        for thread_pool in (self.update_pool, self._dense_read_pool, self._lookup_pool):
            thread_pool.close()
