"""Dense and sparse storage, partitioning over shards, and the array operations of workers.

Values are float32 and ids int64.
"""

from psstrategy.kernels import preload, warm_up
from psstrategy.kernels.thread_pool import KernelThreadPool
from psstrategy.tables.deduplication import UniqueIds, deduplicate_ids, gather_rows, sum_rows
from psstrategy.tables.dense import DenseSelection, DenseState, DenseStore
from psstrategy.tables.flat_arrays import add_scaled, all_finite, compute_squared_norm, copy_finite
from psstrategy.tables.initializer import Initializer, derive_stream_key
from psstrategy.tables.partitioning import DensePartitioner, DenseSlice, compute_shard_indices
from psstrategy.tables.sparse.decay import DecayClock
from psstrategy.tables.sparse.row_store import RowChunk
from psstrategy.tables.sparse.snapshot import SparseSnapshot
from psstrategy.tables.sparse.table import SparseShard
from psstrategy.tables.spec import DenseSpec, SparseSpec, spec_from_record

__all__ = [
    "DecayClock",
    "DensePartitioner",
    "DenseSelection",
    "DenseSlice",
    "DenseSpec",
    "DenseState",
    "DenseStore",
    "Initializer",
    "KernelThreadPool",
    "RowChunk",
    "SparseShard",
    "SparseSnapshot",
    "SparseSpec",
    "UniqueIds",
    "add_scaled",
    "all_finite",
    "compute_shard_indices",
    "compute_squared_norm",
    "copy_finite",
    "deduplicate_ids",
    "derive_stream_key",
    "gather_rows",
    "preload",
    "spec_from_record",
    "sum_rows",
    "warm_up",
]
