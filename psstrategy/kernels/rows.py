"""Kernels over the rows in given slots. Slot 0 denotes an id that is not stored."""

from typing import Any

from psstrategy.kernels import table_layout as layout
from psstrategy.kernels.hashing import write_initial_values
from psstrategy.kernels.intrinsics import (
    LANE_COUNT,
    bit_length,
    get_address,
    int64_pointer,
    prefetch,
    select,
)
from psstrategy.kernels.optimizers import apply_update_rule
from psstrategy.kernels.signatures import (
    Float32Array,
    Int64,
    Int64Array,
    MutableFloat32Array,
    MutableUInt8Array,
    inline,
    kernel,
)
from psstrategy.kernels.simd import load_vector, store_vector

PREFETCH_DISTANCE = 16


@inline
def get_row_address(table: Any, slot: int) -> int:
    page_index = bit_length(slot) + (slot >> table[layout.PAGE_SHIFT])
    return table[layout.PAGE_TABLE + page_index] + slot * table[layout.ROW_STRIDE_BYTES]


@inline
def prefetch_range(address: int, size_bytes: int) -> None:
    """Prefetch at most the first 512 bytes. The hardware prefetcher covers the rest."""
    last_address = address + select(size_bytes < 512, size_bytes, 512) - 1
    while address < last_address:
        prefetch(address)
        address += 64
    prefetch(last_address)


@inline
def _compute_masked_bytes(float_count: int) -> int:
    """The bytes past `float_count` floats that the inactive lanes of a masked access span."""
    tail_count = float_count & LANE_COUNT - 1
    return select(tail_count & tail_count - 1 != 0, 4 * (LANE_COUNT - tail_count), 0)


@kernel
def read_row_values(
    descriptor: Int64Array,
    ids: Int64Array,
    slots: Int64Array,
    out: MutableFloat32Array,
    start: Int64,
    stop: Int64,
) -> None:
    """Copy the values of `slots[start:stop]` to `out`. Slot 0 gives the id's initial values."""
    table, slot_pointer = int64_pointer(descriptor), int64_pointer(slots)
    dim, header_bytes = table[layout.DIM], table[layout.ROW_HEADER_BYTES]
    for i in range(start, stop):
        if i + PREFETCH_DISTANCE < stop:
            prefetch_range(
                get_row_address(table, slot_pointer[i + PREFETCH_DISTANCE]) + header_bytes,
                4 * dim + _compute_masked_bytes(dim),
            )
        target_address = get_address(out) + 4 * dim * i
        if slot_pointer[i]:
            source_address = get_row_address(table, slot_pointer[i]) + header_bytes
            j = 0
            while j < dim:
                store_vector(target_address, j, dim, load_vector(source_address, j, dim))
                j += LANE_COUNT
        else:
            write_initial_values(target_address, get_address(descriptor), int64_pointer(ids)[i])


@kernel
def step_rows(
    descriptor: Int64Array,
    slots: Int64Array,
    rule: Int64,
    coefficients: Float32Array,
    gradients: Float32Array,
) -> None:
    """Apply the update rule to the row in each nonzero slot."""
    table, slot_pointer, slot_count = int64_pointer(descriptor), int64_pointer(slots), len(slots)
    dim, header_bytes = table[layout.DIM], table[layout.ROW_HEADER_BYTES]
    for i in range(slot_count):
        if i + PREFETCH_DISTANCE < slot_count:
            prefetch_range(
                get_row_address(table, slot_pointer[i + PREFETCH_DISTANCE]) + header_bytes,
                4 * table[layout.ROW_WIDTH] + _compute_masked_bytes(dim),
            )
        if slot_pointer[i]:
            values_address = get_row_address(table, slot_pointer[i]) + header_bytes
            gradient_address = get_address(gradients) + 4 * dim * i
            apply_update_rule(
                rule, get_address(coefficients), values_address, 4 * dim, gradient_address, dim, 0
            )


@kernel
def copy_row_fields(
    descriptor: Int64Array,
    slots: Int64Array,
    offset_bytes: Int64,
    word_count: Int64,
    buffer: Float32Array,
    is_write: Int64,
) -> None:
    """Copy `word_count` 4-byte words at `offset_bytes` of each row to `buffer`.

    With `is_write`, copy from `buffer` to the rows instead.
    """
    table, slot_pointer, slot_count = int64_pointer(descriptor), int64_pointer(slots), len(slots)
    for i in range(slot_count):
        if i + PREFETCH_DISTANCE < slot_count:
            prefetch_range(
                get_row_address(table, slot_pointer[i + PREFETCH_DISTANCE]) + offset_bytes,
                4 * word_count + _compute_masked_bytes(word_count),
            )
        if slot_pointer[i]:
            field_address = get_row_address(table, slot_pointer[i]) + offset_bytes
            buffer_address = get_address(buffer) + 4 * word_count * i
            source_address = select(is_write, buffer_address, field_address)
            target_address = select(is_write, field_address, buffer_address)
            j = 0
            while j < word_count:
                vector = load_vector(source_address, j, word_count)
                store_vector(target_address, j, word_count, vector)
                j += LANE_COUNT


@kernel
def prefault_pages(unused_memory: MutableUInt8Array, page_bytes: Int64) -> None:
    """Write a zero to each memory page. NumPy would hold the GIL for so few elements."""
    offset = 0
    while offset < len(unused_memory):
        unused_memory[offset] = 0
        offset += page_bytes
