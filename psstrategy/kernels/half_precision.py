"""Conversions between float32 and 16-bit floats, on their bit patterns.

A downcast rounds to nearest, ties to even, and returns whether all results are finite. LLVM's own
float16 conversions would call a missing runtime library on processors without those instructions.
"""

from typing import Any

from numba import types

from psstrategy.kernels.intrinsics import F32, I32, intrinsic, select
from psstrategy.kernels.signatures import (
    Int32Array,
    MutableInt32Array,
    MutableUInt16Array,
    UInt16Array,
    kernel,
)

# Float32 bit patterns. The unit in the last place of 0.5 equals float16's smallest subnormal.
_ONE_HALF_BITS = 0x3F000000
_MIN_NORMAL_FLOAT16_BITS = 0x38800000
_EXPONENT_BIAS_DIFFERENCE = 0x38000000


@intrinsic(types.int32, types.int32, types.float32)
def _add_as_float(builder: Any, bits: Any, addend: Any) -> Any:
    return builder.bitcast(builder.fadd(builder.bitcast(bits, F32), addend), I32)


@kernel
def to_bfloat16(source: Int32Array, out: MutableUInt16Array) -> bool:
    overflow = 0
    for i in range(len(source)):
        bits = source[i]
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        overflow |= ((bits >> 16 & 0x7F80) + 0x80) | ((rounded & 0x7F80) + 0x80)
        out[i] = rounded
    return not overflow & 0x8000


@kernel
def from_bfloat16(source: UInt16Array, out: MutableInt32Array) -> None:
    for i in range(len(source)):
        out[i] = source[i] << 16


@kernel
def to_float16(source: Int32Array, out: MutableUInt16Array) -> bool:
    overflow = 0
    for i in range(len(source)):
        magnitude = source[i] & 0x7FFFFFFF
        normal = (magnitude - _EXPONENT_BIAS_DIFFERENCE + 0xFFF + (magnitude >> 13 & 1)) >> 13
        overflow |= 0x7BFF - normal
        subnormal = _add_as_float(magnitude, 0.5) - _ONE_HALF_BITS
        sign = source[i] >> 16 & 0x8000
        out[i] = sign | select(magnitude < _MIN_NORMAL_FLOAT16_BITS, subnormal, normal)
    return overflow >= 0


@kernel
def from_float16(source: UInt16Array, out: MutableInt32Array) -> None:
    for i in range(len(source)):
        magnitude = source[i] & 0x7FFF
        subnormal = _add_as_float(_ONE_HALF_BITS + magnitude, -0.5)
        sign = (source[i] & 0x8000) << 16
        normal = (magnitude << 13) + _EXPONENT_BIAS_DIFFERENCE
        out[i] = sign | select(magnitude < 0x400, subnormal, normal)
