"""The hash index from ids to slots: linear-probing segments that grow independently.

An entry is `slot << 32 | tag`, or 0 if empty. The tag alone determines an entry's home position, so
moving entries never reads a row. A matching tag is verified against the id stored in the row.
"""

from typing import Any

from llvmlite import ir
from numba import types

from psstrategy.kernels import table_layout as layout
from psstrategy.kernels.hashing import hash_id, write_initial_values
from psstrategy.kernels.intrinsics import (
    I64,
    LANE_COUNT,
    emit_broadcast,
    emit_call,
    get_address,
    int64_pointer,
    intrinsic,
    prefetch,
    select,
    shift_right_logical,
)
from psstrategy.kernels.rows import get_row_address, prefetch_range
from psstrategy.kernels.signatures import (
    Float32,
    Int64,
    Int64Array,
    MutableInt64Array,
    MutableUInt8Array,
    inline,
    kernel,
)
from psstrategy.kernels.simd import store_vector

PREFETCH_DISTANCE = 24
MAX_PREFETCHED_BYTES = 1_200_000  # More would be evicted from the CPU cache before it is used.
TAG_MASK = 0xFFFFFFFF


@intrinsic(types.int64, types.int64, types.int64)
def _scan_window(builder: Any, address: Any, id_hash: Any) -> Any:
    """The index of the first entry at `address` that is empty or has the tag, else PROBE_WINDOW.

    One vector comparison avoids the mispredicted branch that would end a loop over the entries.
    """
    window_size = layout.PROBE_WINDOW
    window_type, mask_type = ir.VectorType(I64, window_size), ir.IntType(window_size)
    entries = builder.load(builder.inttoptr(address, window_type.as_pointer()), align=8)
    differences = builder.xor(entries, emit_broadcast(builder, id_hash, window_size))
    tag_differences = builder.and_(differences, window_type([TAG_MASK] * window_size))
    is_empty = builder.icmp_unsigned("==", entries, window_type(None))
    has_tag = builder.icmp_unsigned("==", tag_differences, window_type(None))
    mask = builder.bitcast(builder.or_(is_empty, has_tag), mask_type)
    index = emit_call(builder, f"llvm.cttz.i{window_size}", mask_type, mask, ir.IntType(1)(0))
    return builder.zext(index, I64)


@inline
def _get_segment_offset(id_hash: int) -> int:
    """The descriptor index of the fields of the segment that holds `id_hash`."""
    segment_index = id_hash >> 32 & layout.SEGMENT_COUNT - 1
    return layout.SEGMENT_DIRECTORY + layout.SEGMENT_FIELD_COUNT * segment_index


@inline
def _get_home_position(id_hash: int, capacity: int) -> int:
    return (id_hash & TAG_MASK) * capacity >> 32


@inline
def _read_slot(entry_address: int) -> int:
    return shift_right_logical(int64_pointer(entry_address)[0], 32)


@inline
def _read_row_id(table: Any, slot: int) -> int:
    return int64_pointer(get_row_address(table, slot))[0]


@inline
def _prefetch_home_window(table: Any, row_id: int) -> None:
    id_hash = hash_id(row_id)
    segment_offset = _get_segment_offset(id_hash)
    position = _get_home_position(id_hash, table[segment_offset + layout.SEGMENT_CAPACITY])
    address = table[segment_offset + layout.SEGMENT_ADDRESS] + 8 * position
    prefetch(address)
    prefetch(address + 8 * (layout.PROBE_WINDOW - 1))


@inline
def _find_entry(table: Any, row_id: int, verify_id: bool) -> int:
    """The address of the entry of `row_id`, or of the empty entry where it would be inserted.

    Without `verify_id`, the first entry with a matching tag is accepted.
    """
    id_hash = hash_id(row_id)
    segment_offset = _get_segment_offset(id_hash)
    segment_address = table[segment_offset + layout.SEGMENT_ADDRESS]
    capacity = table[segment_offset + layout.SEGMENT_CAPACITY]
    address = segment_address + 8 * _get_home_position(id_hash, capacity)
    while True:
        skipped_count = _scan_window(address, id_hash)
        address += 8 * skipped_count
        if address >= segment_address + 8 * capacity:
            address = segment_address
        elif skipped_count < layout.PROBE_WINDOW:
            slot = _read_slot(address)
            if not verify_id or slot == 0 or _read_row_id(table, slot) == row_id:
                return address
            address += 8


@kernel
def find_slots(
    descriptor: Int64Array,
    ids: Int64Array,
    slots: MutableInt64Array,
    prefetch_bytes: Int64,
    start: Int64,
    stop: Int64,
) -> int:
    """Write the slot of each of `ids[start:stop]`, or 0, to `slots`. Returns the number of zeros.

    The loop is a three-stage software pipeline: prefetch the entry, prefetch the row, verify the
    id. It prefetches `prefetch_bytes` of each row for the caller, if they all fit in the CPU cache.
    """
    table = int64_pointer(descriptor)
    id_pointer, slot_pointer = int64_pointer(ids), int64_pointer(slots)
    fits_in_cache = (stop - start) * prefetch_bytes <= MAX_PREFETCHED_BYTES
    prefetch_bytes = select(fits_in_cache, prefetch_bytes, 8)
    missing_count = 0
    for i in range(start - 2 * PREFETCH_DISTANCE, stop):
        if i + 2 * PREFETCH_DISTANCE < stop:
            _prefetch_home_window(table, id_pointer[i + 2 * PREFETCH_DISTANCE])
        if start <= i + PREFETCH_DISTANCE < stop:
            entry_address = _find_entry(table, id_pointer[i + PREFETCH_DISTANCE], False)
            candidate_slot = _read_slot(entry_address)
            slot_pointer[i + PREFETCH_DISTANCE] = candidate_slot
            prefetch_range(get_row_address(table, candidate_slot), prefetch_bytes)
        if i >= start:
            if (slot_pointer[i] != 0) & (_read_row_id(table, slot_pointer[i]) != id_pointer[i]):
                slot_pointer[i] = _read_slot(_find_entry(table, id_pointer[i], True))
            missing_count += slot_pointer[i] == 0
    return missing_count


@kernel
def insert_rows(
    descriptor: MutableInt64Array,
    flags: MutableUInt8Array,
    ids: Int64Array,
    slots: MutableInt64Array,
    indices: Int64Array,
    initialize: Int64,
    initial_accumulator: Float32,
    start: Int64,
) -> int:
    """Insert `ids[indices[start:]]` and write their slots to the same indices of `slots`.

    New rows are initialized only if `initialize`. Returns `len(indices)`, or the position
    in `indices` of the first id whose segment is full.
    """
    table, id_pointer = int64_pointer(descriptor), int64_pointer(ids)
    index_pointer, index_count = int64_pointer(indices), len(indices)
    dim, width = table[layout.DIM], table[layout.ROW_WIDTH]
    for position in range(start, index_count):
        if position + PREFETCH_DISTANCE < index_count:
            _prefetch_home_window(table, id_pointer[index_pointer[position + PREFETCH_DISTANCE]])
        i = index_pointer[position]
        entry = int64_pointer(_find_entry(table, id_pointer[i], True))
        if entry[0] == 0:
            id_hash = hash_id(id_pointer[i])
            free_capacity_index = _get_segment_offset(id_hash) + layout.SEGMENT_FREE_CAPACITY
            if table[free_capacity_index] == 0:
                return position
            table[free_capacity_index] -= 1
            table[layout.ROW_COUNT] += 1
            slot = table[layout.FREE_LIST_HEAD]
            if slot:
                table[layout.FREE_LIST_HEAD] = _read_row_id(table, slot)
            else:
                slot = table[layout.MAX_USED_SLOT] + 1
                table[layout.MAX_USED_SLOT] = slot
            entry[0] = slot << 32 | id_hash & TAG_MASK
            flags[slot] = layout.ROW_LIVE | layout.ROW_DIRTY
            row_address = get_row_address(table, slot)
            int64_pointer(row_address)[0] = id_pointer[i]
            if initialize:
                values_address = row_address + table[layout.ROW_HEADER_BYTES]
                write_initial_values(values_address, get_address(descriptor), id_pointer[i])
                j = dim
                while j < width:
                    store_vector(values_address, j, width, 0.0)
                    j += LANE_COUNT
                j, accumulator_stop = dim, select(width < 2 * dim, width, 2 * dim)
                while initial_accumulator != 0 and j < accumulator_stop:
                    store_vector(values_address, j, accumulator_stop, initial_accumulator)
                    j += LANE_COUNT
        int64_pointer(slots)[i] = shift_right_logical(entry[0], 32)
    return index_count


@kernel
def erase_rows(descriptor: MutableInt64Array, flags: MutableUInt8Array, ids: Int64Array) -> None:
    """Move the rows of `ids` to the free list, which is linked through the rows' id fields."""
    table, id_pointer, id_count = int64_pointer(descriptor), int64_pointer(ids), len(ids)
    for i in range(id_count):
        if i + PREFETCH_DISTANCE < id_count:
            _prefetch_home_window(table, id_pointer[i + PREFETCH_DISTANCE])
        entry_address = _find_entry(table, id_pointer[i], True)
        slot = _read_slot(entry_address)
        if slot == 0:
            continue
        row_header = int64_pointer(get_row_address(table, slot))
        row_header[0] = table[layout.FREE_LIST_HEAD]
        if table[layout.ROW_HEADER_BYTES] > layout.LRU_TIMESTAMP_OFFSET:
            row_header[1] = -1  # Makes the row's entries in the LRU log stale.
        flags[slot] = 0
        segment_offset = _get_segment_offset(hash_id(id_pointer[i]))
        table[layout.FREE_LIST_HEAD] = slot
        table[layout.ROW_COUNT] -= 1
        table[segment_offset + layout.SEGMENT_FREE_CAPACITY] += 1
        # Backward-shift deletion: tombstones would lengthen probes under continuous eviction.
        segment_address = table[segment_offset + layout.SEGMENT_ADDRESS]
        entries = int64_pointer(segment_address)
        capacity = table[segment_offset + layout.SEGMENT_CAPACITY]
        hole = entry_address - segment_address >> 3
        position = select(hole + 1 == capacity, 0, hole + 1)
        while entries[position]:
            home = _get_home_position(entries[position], capacity)
            is_home_after_hole = (hole < home) ^ (home <= position) ^ (hole < position)
            entries[hole] = entries[position]
            hole = select(is_home_after_hole, hole, position)
            position = select(position + 1 == capacity, 0, position + 1)
        entries[hole] = 0


@kernel
def rehash_segment(old_segment: MutableInt64Array, new_segment: MutableInt64Array) -> None:
    """Move the entries of `old_segment` to `new_segment`. Both are accessed nearly sequentially."""
    old_entries, new_entries = int64_pointer(old_segment), int64_pointer(new_segment)
    capacity = len(new_segment)
    entry_count = 0
    for i in range(len(old_segment)):  # Compacting first avoids an unpredictable branch.
        entry = old_entries[i]
        old_entries[entry_count] = entry
        entry_count += entry != 0
    for i in range(entry_count):
        entry = old_entries[i]
        position = _get_home_position(entry, capacity)
        while new_entries[position]:
            position = select(position + 1 == capacity, 0, position + 1)
        new_entries[position] = entry
