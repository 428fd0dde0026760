"""Deduplication of ids, and moving rows between unique ids and occurrences. All thread-safe."""

from typing import NamedTuple

import numpy as np

from psstrategy import kernels
from psstrategy.tables.flat_arrays import flatten_ids, flatten_input, flatten_output
from psstrategy.tables.partitioning import MAX_SHARD_COUNT

MAX_ID_COUNT = 2**30


class UniqueIds(NamedTuple):
    unique: np.ndarray  # Ordered by shard, then by first occurrence.
    inverse: np.ndarray  # int32; `unique[inverse]` equals the input ids.
    shard_offsets: np.ndarray  # Shard `s` owns `unique[shard_offsets[s]:shard_offsets[s + 1]]`.
    counts: np.ndarray  # int32; the number of occurrences of each unique id.


def validate_id_count(ids: np.ndarray) -> np.ndarray:
    if ids.size > MAX_ID_COUNT:
        raise ValueError(f"one call takes at most {MAX_ID_COUNT:,} ids, not {ids.size:,}")
    return ids


def deduplicate_ids(ids: np.ndarray, shard_count: int) -> UniqueIds:
    ids = flatten_ids(validate_id_count(ids))
    id_count = len(ids)
    if not 1 <= shard_count <= MAX_SHARD_COUNT:
        raise ValueError(f"shard_count must be from 1 to {MAX_SHARD_COUNT}, not {shard_count}")
    # While the hash table fits in the CPU cache, zeroing a larger one costs less than collisions.
    min_capacity = id_count * (4 if id_count <= 32_768 else 2)
    scratch = np.zeros(1 << min_capacity.bit_length(), np.int32)
    unique_ids = np.empty(id_count, np.int64)
    unpartitioned_ids = unique_ids if shard_count == 1 else np.empty(id_count, np.int64)
    inverse, counts = np.empty(id_count, np.int32), np.empty(id_count, np.int32)
    shard_offsets = np.zeros(shard_count + 1, np.int64)
    unique_count = kernels.deduplicate_ids(
        ids, scratch, unpartitioned_ids, unique_ids, inverse, shard_offsets, counts
    )
    return UniqueIds(unique_ids[:unique_count], inverse, shard_offsets, counts[:unique_count])


def gather_rows(rows: np.ndarray, inverse: np.ndarray, out: np.ndarray) -> None:
    """`out[i] = rows[inverse[i]]`, for `rows` of shape [row_count, dim]."""
    dim = rows.shape[-1]
    out = flatten_output("out", out, inverse.size * dim)
    if not kernels.gather_rows(rows.ravel(), inverse.ravel(), out, dim):
        raise IndexError(f"inverse has an index that is out of range for {rows.size // dim} rows")


def sum_rows(
    values: np.ndarray,
    inverse: np.ndarray,
    out: np.ndarray,
    scale: float = 1.0,
    accumulate: bool = False,
) -> bool:
    """`out[inverse[i]] += scale * values[i]` in order. `out` is zeroed first unless `accumulate`.

    Returns whether all the sums are finite.
    """
    dim = out.shape[-1]
    values = flatten_input("values", values, inverse.size * dim)
    out = flatten_output("out", out, out.size)
    if not accumulate:
        out.fill(0)
    status = kernels.sum_rows(values, inverse.ravel(), out, dim, float(scale))
    if status < 0:
        raise IndexError(f"inverse has an index that is out of range for {out.size // dim} rows")
    return status == 1
