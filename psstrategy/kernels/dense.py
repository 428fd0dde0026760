"""Kernels over the slices of a dense selection, which they treat as one flat array.

Slice `i` is stored at `addresses[i]` and covers `offsets[i]:offsets[i + 1]` of that array. Each
call processes the range `start:stop`, so that threads can divide the work.
"""

from psstrategy.kernels.intrinsics import copy_bytes, get_address, select
from psstrategy.kernels.optimizer_layout import COEFFICIENT_COUNT
from psstrategy.kernels.optimizers import apply_update_rule
from psstrategy.kernels.signatures import (
    Float32Array,
    Int64,
    Int64Array,
    MutableFloat32Array,
    kernel,
)


@kernel
def copy_slices(
    addresses: Int64Array,
    offsets: Int64Array,
    buffer: Float32Array,
    is_write: Int64,
    start: Int64,
    stop: Int64,
) -> None:
    """Copy `buffer` to the slices if `is_write`, else the slices to `buffer`."""
    for i in range(len(addresses)):
        overlap_start = select(offsets[i] > start, offsets[i], start)
        overlap_size = select(offsets[i + 1] < stop, offsets[i + 1], stop) - overlap_start
        if overlap_size > 0:
            slice_address = addresses[i] + 4 * (overlap_start - offsets[i])
            buffer_address = get_address(buffer) + 4 * overlap_start
            if is_write:
                copy_bytes(slice_address, buffer_address, 4 * overlap_size)
            else:
                copy_bytes(buffer_address, slice_address, 4 * overlap_size)


@kernel
def step_slices(
    addresses: Int64Array,
    offsets: Int64Array,
    state_strides: Int64Array,
    rules: Int64Array,
    coefficients: Float32Array,
    gradient: Float32Array,
    out: MutableFloat32Array,
    start: Int64,
    stop: Int64,
) -> None:
    """Apply each slice's update rule, and copy the new values to `out` unless it is empty."""
    for i in range(len(addresses)):
        overlap_start = select(offsets[i] > start, offsets[i], start)
        apply_update_rule(
            rules[i],
            get_address(coefficients) + 4 * COEFFICIENT_COUNT * i,
            addresses[i] + 4 * (overlap_start - offsets[i]),
            state_strides[i],
            get_address(gradient) + 4 * overlap_start,
            select(offsets[i + 1] < stop, offsets[i + 1], stop) - overlap_start,
            select(len(out) > 0, get_address(out) + 4 * overlap_start, 0),
        )
