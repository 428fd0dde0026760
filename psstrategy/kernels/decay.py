"""Applies the weight decay that rows missed. `tables/sparse/decay.py` defines the clock."""

import math
from typing import Any

from psstrategy.kernels import table_layout as layout
from psstrategy.kernels.intrinsics import (
    LANE_COUNT,
    float32_pointer,
    get_address,
    int64_pointer,
    to_float32,
)
from psstrategy.kernels.optimizer_layout import DECAY_STAMP_WIDTH
from psstrategy.kernels.rows import get_row_address
from psstrategy.kernels.signatures import (
    Float32Array,
    Float64Array,
    Int64,
    Int64Array,
    MutableFloat32Array,
    inline,
    kernel,
)
from psstrategy.kernels.simd import broadcast, load_vector, maximum, minimum, sqrt, store_vector


@inline
def _decay_row(
    row_address: int, out_address: int, dim: int, width: int, clock: Any, accumulator_offset: int
) -> None:
    """An `accumulator_offset` of 0 selects uniform decay. `out_address` may be `row_address`."""
    stamp = float32_pointer(row_address + 4 * (width - DECAY_STAMP_WIDTH))
    exponent = clock[0] - stamp[0] - stamp[1]
    if exponent <= 0:
        return
    j = 0
    if not accumulator_offset:
        factor = to_float32(math.exp(-exponent))
        while j < dim:
            store_vector(out_address, j, dim, load_vector(row_address, j, dim) * factor)
            j += LANE_COUNT
        return
    distance = abs(clock[1] - stamp[2] - stamp[3])
    accumulator_address = row_address + 4 * accumulator_offset
    is_row_wise = width - DECAY_STAMP_WIDTH < 2 * dim
    while j < dim:
        accumulator = broadcast(float32_pointer(accumulator_address)[0])
        if not is_row_wise:
            accumulator = load_vector(accumulator_address, j, dim)
        x = exponent / (sqrt(accumulator) + clock[2])
        values = load_vector(row_address, j, dim)
        # The Taylor polynomial of exp(x) is monotonic, and needs no vector exponential.
        decayed = values / (1.0 + x * (1.0 + x * (0.5 + x * (1.0 / 6.0))))
        decayed = minimum(maximum(decayed, values - distance), values + distance)
        store_vector(out_address, j, dim, decayed)
        j += LANE_COUNT


@kernel
def decay_stored_rows(
    descriptor: Int64Array,
    slots: Int64Array,
    clock: Float64Array,
    accumulator_offset: Int64,
    out: MutableFloat32Array,
) -> None:
    """Decay the values of each nonzero slot: in its copy in `out`, or in place if that is empty."""
    table = int64_pointer(descriptor)
    dim, width = table[layout.DIM], table[layout.ROW_WIDTH]
    for i in range(len(slots)):
        if slots[i]:
            row_address = get_row_address(table, slots[i]) + table[layout.ROW_HEADER_BYTES]
            out_address = get_address(out) + 4 * dim * i if len(out) else row_address
            _decay_row(row_address, out_address, dim, width, clock, accumulator_offset)


@kernel
def decay_flat_rows(
    rows: MutableFloat32Array,
    dim: Int64,
    width: Int64,
    clock: Float64Array,
    accumulator_offset: Int64,
) -> None:
    """Decay the values of contiguous rows in place."""
    offset = 0
    while offset < len(rows):
        row_address = get_address(rows) + 4 * offset
        _decay_row(row_address, row_address, dim, width, clock, accumulator_offset)
        offset += width


@kernel
def write_decay_stamps(descriptor: Int64Array, slots: Int64Array, stamp: Float32Array) -> None:
    """Write `stamp` to the row in each nonzero slot."""
    table = int64_pointer(descriptor)
    offset = table[layout.ROW_HEADER_BYTES] + 4 * (table[layout.ROW_WIDTH] - DECAY_STAMP_WIDTH)
    vector = load_vector(stamp, 0, DECAY_STAMP_WIDTH)
    for i in range(len(slots)):
        if slots[i]:
            store_vector(get_row_address(table, slots[i]) + offset, 0, DECAY_STAMP_WIDTH, vector)
