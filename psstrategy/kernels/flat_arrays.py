"""Kernels over flat float32 arrays."""

from psstrategy.kernels.intrinsics import LANE_COUNT
from psstrategy.kernels.signatures import Float32, Float32Array, Int64, MutableFloat32Array, kernel
from psstrategy.kernels.simd import broadcast, flag_non_finite, load_vector, store_vector, sum_lanes


@kernel
def copy_finite(source: Float32Array, out: MutableFloat32Array, start: Int64, stop: Int64) -> bool:
    """Return whether `source[start:stop]` is finite, and copy it to `out` unless that is empty."""
    non_finite_flags = broadcast(0.0)
    j = start
    while j < stop:
        vector = load_vector(source, j, stop)
        non_finite_flags = flag_non_finite(non_finite_flags, vector)
        if len(out):
            store_vector(out, j, stop, vector)
        j += LANE_COUNT
    return sum_lanes(non_finite_flags) == 0


@kernel
def add_scaled(
    source: Float32Array, scale: Float32, out: MutableFloat32Array, accumulate: Int64
) -> None:
    size = len(source)
    j = 0
    while j < size:
        vector = load_vector(source, j, size) * scale
        if accumulate:
            vector = vector + load_vector(out, j, size)
        store_vector(out, j, size, vector)
        j += LANE_COUNT


@kernel
def compute_squared_norm(source: Float32Array) -> float:
    """Sums short blocks in float32, and the blocks' sums in float64."""
    size = len(source)
    squared_norm = 0.0
    j = 0
    while j < size:
        block_sums = broadcast(0.0)
        block_stop = j + 16 * LANE_COUNT
        while j < block_stop and j < size:
            vector = load_vector(source, j, size)
            block_sums = block_sums + vector * vector
            j += LANE_COUNT
        squared_norm += sum_lanes(block_sums)
    return squared_norm
