"""The assignment of dense slices and sparse ids to shards."""

import zlib
from typing import NamedTuple

import numpy as np

from psstrategy.kernels.table_layout import BUCKET_BITS, HASH_MULTIPLIERS, HASH_SHIFTS
from psstrategy.tables.spec import DenseSpec
from psstrategy.validation import validate_integer

MAX_SHARD_COUNT = 4096


class DenseSlice(NamedTuple):
    """The range `start:stop` of the flattened tensor, and the shard that stores it."""

    shard: int
    start: int
    stop: int


class DensePartitioner:
    """Partitions dense tables one at a time. The same sequence of tables gives the same slices.

    With `slice_up`, a tensor is split into as many equal slices of at least `min_block_size` values
    as possible, at most one per shard. "RoundRobin" assigns them to the least loaded shards, which
    is round-robin for tensors of equal size. "HashName" starts at a shard given by the name's hash.
    """

    def __init__(
        self,
        shard_count: int,
        *,
        slice_up: bool = True,
        split_method: str = "RoundRobin",
        min_block_size: int = 8192,
    ) -> None:
        if split_method not in ("RoundRobin", "HashName"):
            raise ValueError(f"split_method must be RoundRobin or HashName, not {split_method!r}")
        self._shard_loads = [0] * validate_integer("shard_count", shard_count, 1, MAX_SHARD_COUNT)
        self._max_slice_count = shard_count if slice_up else 1
        self._uses_name_hash = split_method == "HashName"
        self._min_block_size = validate_integer("min_block_size", min_block_size, 1)

    def partition_table(self, spec: DenseSpec) -> list[DenseSlice]:
        """The table's slices, ordered by `start`. An empty tensor has one empty slice."""
        size, shard_count = spec.size, len(self._shard_loads)
        # A typed table is not sliced, so that it is read and written atomically.
        max_slice_count = 1 if spec.dtype else self._max_slice_count
        slice_count = max(1, min(max_slice_count, size // self._min_block_size))
        if self._uses_name_hash:
            name_hash = np.array([zlib.crc32(spec.name.encode())], np.int64)
            first_shard = int(compute_shard_indices(name_hash, shard_count)[0])
            shard_indices = [(first_shard + i) % shard_count for i in range(slice_count)]
        else:
            shards_by_load = sorted(range(shard_count), key=self._shard_loads.__getitem__)
            shard_indices = sorted(shards_by_load[:slice_count])
        slices = [
            DenseSlice(shard_index, size * i // slice_count, size * (i + 1) // slice_count)
            for i, shard_index in enumerate(shard_indices)
        ]
        for shard_index, start, stop in slices:
            self._shard_loads[shard_index] += stop - start
        return slices


def compute_id_hashes(ids: np.ndarray) -> np.ndarray:
    """The kernels' `hash_id` of each id, as uint64."""
    hashes = ids.view(np.uint64)
    for shift, multiplier in zip(HASH_SHIFTS, (*HASH_MULTIPLIERS, 1), strict=True):
        hashes = hashes ^ (hashes >> np.uint64(shift))
        hashes *= np.uint64(multiplier)
    return hashes


def compute_shard_indices(ids: np.ndarray, shard_count: int) -> np.ndarray:
    """The shard of each int64 id. An id's bucket does not depend on `shard_count`."""
    buckets = (compute_id_hashes(ids) >> np.uint64(64 - BUCKET_BITS)).view(np.int64)
    return buckets * shard_count >> BUCKET_BITS
