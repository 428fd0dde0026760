"""A worker's sparse kernels: deduplicate ids, gather their rows, and sum their gradients."""

from psstrategy.kernels.hashing import hash_id
from psstrategy.kernels.intrinsics import (
    LANE_COUNT,
    get_address,
    int32_pointer,
    int64_pointer,
    prefetch,
    select,
    shift_right_logical,
)
from psstrategy.kernels.signatures import (
    Float32,
    Float32Array,
    Int32Array,
    Int64,
    Int64Array,
    MutableFloat32Array,
    MutableInt32Array,
    MutableInt64Array,
    kernel,
)
from psstrategy.kernels.simd import broadcast, flag_non_finite, load_vector, store_vector, sum_lanes
from psstrategy.kernels.table_layout import BUCKET_BITS

PREFETCH_DISTANCE = 16
MIN_PREFETCHED_TABLE_SIZE = 1 << 16  # A smaller hash table stays in the CPU cache.


@kernel
def deduplicate_ids(
    ids: Int64Array,
    scratch: MutableInt32Array,
    unpartitioned_ids: MutableInt64Array,
    unique_ids: MutableInt64Array,
    inverse: MutableInt32Array,
    shard_offsets: MutableInt64Array,
    counts: MutableInt32Array,
) -> int:
    """Fill the last four arrays and return the number of unique ids.

    `scratch` and `shard_offsets` must be zeroed, and `len(scratch)` must be a power of two above
    `len(ids)`. `unpartitioned_ids` receives the unique ids in order of first occurrence; with one
    shard, it must be the same array as `unique_ids`.
    """
    id_count, mask, shard_count = len(ids), len(scratch) - 1, len(shard_offsets) - 1
    hash_table, seen_ids = int32_pointer(scratch), int64_pointer(unpartitioned_ids)
    id_pointer, inverse_pointer = int64_pointer(ids), int32_pointer(inverse)
    prefetch_stop = select(mask >= MIN_PREFETCHED_TABLE_SIZE, id_count - PREFETCH_DISTANCE, 0)
    unique_count = 0
    for i in range(id_count):
        if i < prefetch_stop:
            prefetch(get_address(scratch) + 4 * (hash_id(id_pointer[i + PREFETCH_DISTANCE]) & mask))
        row_id = id_pointer[i]
        # A branch on whether the id is new would be mispredicted. Appended speculatively as a
        # sentinel, the id matches itself at an empty entry, so only collisions branch.
        seen_ids[unique_count] = row_id
        position = hash_id(row_id) & mask
        index = select(hash_table[position] == 0, unique_count, hash_table[position] - 1)
        while seen_ids[index] != row_id:
            position = (position + 1) & mask
            index = select(hash_table[position] == 0, unique_count, hash_table[position] - 1)
        hash_table[position] = index + 1
        inverse_pointer[i] = index
        unique_count += index == unique_count
    offset_pointer, count_pointer = int64_pointer(shard_offsets), int32_pointer(counts)
    if shard_count == 1:
        offset_pointer[1] = unique_count
    else:
        # A counting sort by shard, in the memory of `counts` and `scratch`.
        shard_indices, sorted_indices = count_pointer, hash_table
        for i in range(unique_count):
            bucket = shift_right_logical(hash_id(seen_ids[i]), 64 - BUCKET_BITS)
            shard_index = bucket * shard_count >> BUCKET_BITS
            shard_indices[i] = shard_index
            sorted_indices[i] = offset_pointer[shard_index + 1]
            offset_pointer[shard_index + 1] += 1
        for i in range(shard_count):
            offset_pointer[i + 1] += offset_pointer[i]
        for i in range(unique_count):
            sorted_indices[i] += offset_pointer[shard_indices[i]]
            int64_pointer(unique_ids)[sorted_indices[i]] = seen_ids[i]
        for i in range(id_count):
            inverse_pointer[i] = sorted_indices[inverse_pointer[i]]
    for i in range(unique_count):
        count_pointer[i] = 0
    for i in range(id_count):
        count_pointer[inverse_pointer[i]] += 1
    return unique_count


@kernel
def gather_rows(
    rows: Float32Array, inverse: Int32Array, out: MutableFloat32Array, dim: Int64
) -> bool:
    """`out[i] = rows[inverse[i]]`. Returns False if an index is out of range."""
    index_count, row_count, indices = len(inverse), len(rows) // dim, int32_pointer(inverse)
    for i in range(index_count):
        if i + PREFETCH_DISTANCE < index_count:
            prefetch(get_address(rows) + 4 * dim * indices[i + PREFETCH_DISTANCE])
        if indices[i] < 0 or indices[i] >= row_count:
            return False
        source_address = get_address(rows) + 4 * dim * indices[i]
        target_address = get_address(out) + 4 * dim * i
        j = 0
        while j < dim:
            store_vector(target_address, j, dim, load_vector(source_address, j, dim))
            j += LANE_COUNT
    return True


@kernel
def sum_rows(
    values: Float32Array, inverse: Int32Array, out: MutableFloat32Array, dim: Int64, scale: Float32
) -> int:
    """`out[inverse[i]] += scale * values[i]`.

    Returns 1 if all sums are finite, 0 if not, and -1 if an index is out of range.
    """
    index_count, row_count, indices = len(inverse), len(out) // dim, int32_pointer(inverse)
    non_finite_flags = broadcast(0.0)
    for i in range(index_count):
        if i + PREFETCH_DISTANCE < index_count:
            prefetch(get_address(out) + 4 * dim * indices[i + PREFETCH_DISTANCE])
        if indices[i] < 0 or indices[i] >= row_count:
            return -1
        source_address = get_address(values) + 4 * dim * i
        target_address = get_address(out) + 4 * dim * indices[i]
        j = 0
        while j < dim:
            sums = load_vector(target_address, j, dim) + load_vector(source_address, j, dim) * scale
            non_finite_flags = flag_non_finite(non_finite_flags, sums)
            store_vector(target_address, j, dim, sums)
            j += LANE_COUNT
    return select(sum_lanes(non_finite_flags) == 0, 1, 0)
