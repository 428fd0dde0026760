"""The id hash, and the counter-based generator of rows' initial values."""

from typing import Any

from llvmlite import ir
from numba import types

from psstrategy.kernels import table_layout as layout
from psstrategy.kernels.intrinsics import (
    F32_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    LANE_COUNT,
    emit_broadcast,
    float32_pointer,
    float_vector,
    int64_pointer,
    intrinsic,
)
from psstrategy.kernels.signatures import inline
from psstrategy.kernels.simd import maximum, minimum, sqrt, store_vector


@intrinsic(types.int64, types.int64)
def hash_id(builder: Any, bits: Any) -> Any:
    for shift, multiplier in zip(layout.HASH_SHIFTS, (*layout.HASH_MULTIPLIERS, 1), strict=True):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(shift))), I64(multiplier))
    return bits


def _make_constant(value: float, vector_type: Any = I32_VECTOR) -> Any:
    return ir.Constant(vector_type, [value] * LANE_COUNT)


def _emit_xorshift(builder: Any, bits: Any, shift: int) -> Any:
    return builder.xor(bits, builder.lshr(bits, _make_constant(shift)))


@intrinsic(float_vector, types.int64, types.int64)
def _generate_uniform(builder: Any, seed: Any, start: Any) -> Any:
    """The numbers from index `start` of the stream `seed`: odd multiples of 2**-24 in (-1, 1)."""
    seed_low, seed_high, first_column = (
        emit_broadcast(builder, builder.trunc(value, I32))
        for value in (seed, builder.lshr(seed, I64(32)), start)
    )
    columns = builder.add(first_column, I32_VECTOR(list(range(LANE_COUNT))))
    bits = builder.add(seed_low, builder.mul(columns, _make_constant(layout.COLUMN_MULTIPLIER)))
    # The MurmurHash3 finalizer, with the high half of the seed added between its rounds.
    bits = builder.mul(
        _emit_xorshift(builder, bits, 16), _make_constant(layout.MIXING_MULTIPLIERS[0])
    )
    bits = builder.add(bits, seed_high)
    bits = builder.mul(
        _emit_xorshift(builder, bits, 13), _make_constant(layout.MIXING_MULTIPLIERS[1])
    )
    odd_integers = builder.or_(builder.ashr(bits, _make_constant(7)), _make_constant(1))
    scale = _make_constant(2.0**-24, F32_VECTOR)
    return builder.fmul(builder.sitofp(odd_integers, F32_VECTOR), scale)


@intrinsic(float_vector, float_vector)
def _extract_exponent(builder: Any, vector: Any) -> Any:
    biased_exponent = builder.lshr(builder.bitcast(vector, I32_VECTOR), _make_constant(23))
    return builder.sitofp(builder.sub(biased_exponent, _make_constant(127)), F32_VECTOR)


@intrinsic(float_vector, float_vector)
def _extract_mantissa(builder: Any, vector: Any) -> Any:
    fraction = builder.and_(builder.bitcast(vector, I32_VECTOR), _make_constant(0x7FFFFF))
    return builder.bitcast(builder.or_(fraction, _make_constant(0x3F800000)), F32_VECTOR)


@inline
def _compute_quantile_ratio(uniform: Any) -> Any:
    """The standard normal quantile of a uniform x in (-1, 1), divided by x.

    That is sqrt(q(-log2(1 - x**2))), where q is nearly linear. Least-squares polynomials
    approximate log2 and q, with a combined error below 0.3%.
    """
    complement = (1.0 - uniform) * (1.0 + uniform)
    fraction = _extract_mantissa(complement) - 1.0
    _, l1, l2, l3 = layout.NEG_LOG2_COEFFICIENTS
    q0, q1, q2, q3, q4, q5 = layout.QUANTILE_COEFFICIENTS
    neg_log = fraction * (fraction * (l2 + fraction * l3) + l1)
    neg_log = neg_log - _extract_exponent(complement)
    neg_log_squared = neg_log * neg_log
    high_order_terms = (q2 + neg_log * q3) + neg_log_squared * (q4 + neg_log * q5)
    return sqrt((q0 + neg_log * q1) + neg_log_squared * high_order_terms)


@inline
def write_initial_values(out_address: int, descriptor_address: int, row_id: int) -> None:
    """Write a row's initial values, by inverse transform sampling."""
    table = int64_pointer(descriptor_address)
    fields = float32_pointer(descriptor_address + 8 * layout.INITIALIZER)
    dim, row_seed = table[layout.DIM], hash_id(row_id ^ table[layout.INIT_SEED])
    j = 0
    while j < dim:
        uniform = _generate_uniform(row_seed, j) * fields[layout.INIT_RADIUS]
        uniform = uniform + fields[layout.INIT_CENTER]
        values = uniform * fields[layout.INIT_SCALE]
        if fields[layout.INIT_IS_NORMAL]:
            values = values * _compute_quantile_ratio(uniform)
        # Adding the offset also converts the -0.0 that a scale of 0 can produce to +0.0.
        values = maximum(values + fields[layout.INIT_OFFSET], fields[layout.INIT_MIN])
        store_vector(out_address, j, dim, minimum(values, fields[layout.INIT_MAX]))
        j += LANE_COUNT
