"""Pooling of bags from unique rows, and its gradients. No row is copied per occurrence.

Bag `b` has the occurrences `offsets[b] - offsets[0]` to `offsets[b + 1] - offsets[0]`, and
occurrence `i` has the row `inverse[i]`. The bag's pooled row starts at `b * stride + column`.
`weights` has a factor per occurrence, or is empty. Each kernel returns -1 if an offset or an index
is out of range.
"""

from psstrategy.kernels.deduplication import PREFETCH_DISTANCE
from psstrategy.kernels.intrinsics import (
    LANE_COUNT,
    float32_pointer,
    get_address,
    int32_pointer,
    int64_pointer,
    prefetch,
    select,
    to_float32,
)
from psstrategy.kernels.signatures import (
    Float32Array,
    Int32Array,
    Int64,
    Int64Array,
    MutableFloat32Array,
    inline,
    kernel,
)
from psstrategy.kernels.simd import broadcast, flag_non_finite, load_vector, store_vector, sum_lanes


@inline
def _are_bags_valid(offsets: Int64Array, inverse: Int32Array, row_count: int) -> bool:
    bounds, indices, bag_count = int64_pointer(offsets), int32_pointer(inverse), len(offsets) - 1
    is_valid = bounds[bag_count] - bounds[0] == len(inverse)
    for bag in range(bag_count):
        is_valid &= bounds[bag] <= bounds[bag + 1]
    for i in range(len(inverse)):
        is_valid &= (indices[i] >= 0) & (indices[i] < row_count)
    return is_valid


@kernel
def pool_rows(
    rows: Float32Array,
    inverse: Int32Array,
    offsets: Int64Array,
    weights: Float32Array,
    is_mean: Int64,
    pooled: MutableFloat32Array,
    stride: Int64,
    column: Int64,
    dim: Int64,
) -> int:
    """Write each bag's weighted sum or mean. An empty bag gets zeros."""
    if not _are_bags_valid(offsets, inverse, len(rows) // dim):
        return -1
    bounds, indices, last = int64_pointer(offsets), int32_pointer(inverse), len(inverse) - 1
    for bag in range(len(offsets) - 1):
        start, stop = bounds[bag] - bounds[0], bounds[bag + 1] - bounds[0]
        divisor = to_float32(select((is_mean != 0) & (stop > start), stop - start, 1))
        j = 0
        while j < dim:
            sums = broadcast(0.0)
            for i in range(start, stop):
                upcoming_index = indices[min(i + PREFETCH_DISTANCE, last)]
                prefetch(get_address(rows) + 4 * (dim * upcoming_index + j))
                row = load_vector(get_address(rows) + 4 * dim * indices[i], j, dim)
                if len(weights):
                    row = row * float32_pointer(weights)[i]
                sums = sums + row
            store_vector(get_address(pooled) + 4 * (bag * stride + column), j, dim, sums / divisor)
            j += LANE_COUNT
    return 1


@kernel
def add_pooled_gradient(
    sums: MutableFloat32Array,
    inverse: Int32Array,
    offsets: Int64Array,
    weights: Float32Array,
    is_mean: Int64,
    gradient: Float32Array,
    stride: Int64,
    column: Int64,
    dim: Int64,
) -> int:
    """Add the gradient of `pool_rows` to the rows of `sums`. Returns 1 if all are finite, or 0."""
    if not _are_bags_valid(offsets, inverse, len(sums) // dim):
        return -1
    bounds, indices, last = int64_pointer(offsets), int32_pointer(inverse), len(inverse) - 1
    non_finite_flags = broadcast(0.0)
    for bag in range(len(offsets) - 1):
        start, stop = bounds[bag] - bounds[0], bounds[bag + 1] - bounds[0]
        divisor = to_float32(select(is_mean != 0, stop - start, 1))
        bag_address = get_address(gradient) + 4 * (bag * stride + column)
        j = 0
        while j < dim:
            prefetch(bag_address + 4 * (4 * stride + j))
            bag_gradient = load_vector(bag_address, j, dim) / divisor
            for i in range(start, stop):
                upcoming_index = indices[min(i + PREFETCH_DISTANCE, last)]
                prefetch(get_address(sums) + 4 * (dim * upcoming_index + j))
                term = bag_gradient
                if len(weights):
                    term = term * float32_pointer(weights)[i]
                row_address = get_address(sums) + 4 * dim * indices[i]
                row = load_vector(row_address, j, dim) + term
                non_finite_flags = flag_non_finite(non_finite_flags, row)
                store_vector(row_address, j, dim, row)
            j += LANE_COUNT
    return select(sum_lanes(non_finite_flags) == 0, 1, 0)


@kernel
def compute_weight_gradient(
    rows: Float32Array,
    inverse: Int32Array,
    offsets: Int64Array,
    out: MutableFloat32Array,
    gradient: Float32Array,
    stride: Int64,
    column: Int64,
    dim: Int64,
) -> int:
    """Write the gradient of a weighted sum with respect to each occurrence's weight."""
    if not _are_bags_valid(offsets, inverse, len(rows) // dim):
        return -1
    bounds, indices = int64_pointer(offsets), int32_pointer(inverse)
    for bag in range(len(offsets) - 1):
        bag_address = get_address(gradient) + 4 * (bag * stride + column)
        for i in range(bounds[bag] - bounds[0], bounds[bag + 1] - bounds[0]):
            row_address, products = get_address(rows) + 4 * dim * indices[i], broadcast(0.0)
            j = 0
            while j < dim:
                row = load_vector(row_address, j, dim)
                products = products + row * load_vector(bag_address, j, dim)
                j += LANE_COUNT
            float32_pointer(out)[i] = sum_lanes(products)
    return 1
