"""Occurrence counts of the ids that have not been admitted yet.

A counter table is an open-addressing hash table of (id, count + 1) pairs, where a second element
of 0 marks an empty pair. The number of pairs is a power of two.
"""

from psstrategy.kernels.hashing import hash_id
from psstrategy.kernels.intrinsics import get_address, int64_pointer, prefetch, select
from psstrategy.kernels.signatures import (
    Int64,
    Int64Array,
    MutableInt64Array,
    MutableUInt8Array,
    inline,
    kernel,
)

PREFETCH_DISTANCE = 16


@inline
def _find_pair(table_address: int, mask: int, row_id: int) -> int:
    """The address of the pair of `row_id`, or of the empty pair where it would be inserted."""
    table = int64_pointer(table_address)
    index = 2 * hash_id(row_id) & mask
    while table[index + 1] and table[index] != row_id:
        index = index + 2 & mask
    return table_address + 8 * index


@kernel
def count_occurrences(
    current_table: MutableInt64Array,
    previous_table: Int64Array,
    free_capacity: MutableInt64Array,
    ids: Int64Array,
    increments: Int64Array,
    threshold: Int64,
    is_admitted: MutableUInt8Array,
) -> int:
    """Add `increments` to the counts of `ids`. Admit and reset those that reach `threshold`.

    Stops at the first new id once `free_capacity[0]` is 0. Returns the number of ids processed.
    """
    id_count, id_pointer = len(ids), int64_pointer(ids)
    current_address, current_mask = get_address(current_table), len(current_table) - 1
    previous_address, previous_mask = get_address(previous_table), len(previous_table) - 1
    for i in range(id_count):
        if i + PREFETCH_DISTANCE < id_count:
            prefetch_index = 2 * hash_id(id_pointer[i + PREFETCH_DISTANCE])
            prefetch(current_address + 8 * (prefetch_index & current_mask))
            prefetch(previous_address + 8 * (prefetch_index & previous_mask))
        pair = int64_pointer(_find_pair(current_address, current_mask, id_pointer[i]))
        count_plus_one = pair[1]
        if count_plus_one == 0:
            if free_capacity[0] == 0:
                return i
            free_capacity[0] -= 1
            pair[0] = id_pointer[i]
            previous_pair = _find_pair(previous_address, previous_mask, id_pointer[i])
            count_plus_one = int64_pointer(previous_pair)[1]
        count = select(count_plus_one > 0, count_plus_one - 1, 0)
        count += select(increments[i] > 0, increments[i], 0)
        is_admitted[i] = count >= threshold
        pair[1] = select(count >= threshold, 1, count + 1)
    return id_count


@kernel
def erase_counts(table: MutableInt64Array, ids: Int64Array) -> int:
    """Remove the pairs of `ids` by backward-shift deletion. Returns the number of pairs removed."""
    pairs, table_address, mask = int64_pointer(table), get_address(table), len(table) - 1
    erased_count = 0
    for i in range(len(ids)):
        hole = _find_pair(table_address, mask, int64_pointer(ids)[i]) - table_address >> 3
        if pairs[hole + 1] == 0:
            continue
        erased_count += 1
        index = hole + 2 & mask
        while pairs[index + 1]:
            probe_distance = index - 2 * hash_id(pairs[index]) & mask
            if probe_distance >= index - hole & mask:
                pairs[hole], pairs[hole + 1] = pairs[index], pairs[index + 1]
                hole = index
            index = index + 2 & mask
        pairs[hole], pairs[hole + 1] = 0, 0
    return erased_count
