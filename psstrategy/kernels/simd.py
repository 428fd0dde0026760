"""Operations on vectors of `LANE_COUNT` float32 values.

LLVM's loop vectorizer pays off from about 32 elements, and most rows are narrower. Explicit
vectors are fast at any width and compile faster. They use only exactly rounded operations and
never fuse them, so results are bit-identical on every processor.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from psstrategy.kernels.intrinsics import (
    F32,
    F32_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    LANE_COUNT,
    emit_broadcast,
    emit_call,
    emit_cast,
    float_vector,
    intrinsic,
)

broadcast = intrinsic(float_vector, float_vector)(lambda builder, value: value)


def _emit_access(
    builder: Any, base_address: Any, start: Any, stop: Any, emit_unmasked: Any, emit_masked: Any
) -> None:
    """Emit `emit_unmasked(pointer, width)` for powers of two, else `emit_masked(pointer, mask)`.

    A masked access waits for every cache line that its inactive lanes span.
    """
    address = builder.add(base_address, builder.mul(start, I64(4)))
    remaining_count = builder.sub(stop, start)
    is_full = builder.icmp_signed(">=", remaining_count, I64(LANE_COUNT))
    with builder.if_else(is_full, likely=True) as (full_vector, partial_vector):
        with full_vector:
            emit_unmasked(builder.inttoptr(address, F32_VECTOR.as_pointer()), LANE_COUNT)
        with partial_vector:
            masked_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
            switch = builder.switch(remaining_count, masked_block)
            for width in (1, 2, 4, 8):
                switch.add_case(I64(width), block := builder.append_basic_block())
                builder.position_at_end(block)
                pointer_type = ir.VectorType(F32, width).as_pointer()
                emit_unmasked(builder.inttoptr(address, pointer_type), width)
                builder.branch(exit_block)
            builder.position_at_end(masked_block)
            active_count = emit_broadcast(builder, builder.trunc(remaining_count, I32))
            mask = builder.icmp_signed("<", I32_VECTOR(list(range(LANE_COUNT))), active_count)
            emit_masked(builder.inttoptr(address, F32_VECTOR.as_pointer()), mask)
            builder.branch(exit_block)
            builder.position_at_end(exit_block)


def _emit_resize(builder: Any, vector: Any, width: int) -> Any:
    """Emit `vector`, truncated or zero-padded to `width` lanes."""
    indices = [min(lane, vector.type.count) for lane in range(width)]
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(I32, width)(indices))


@intrinsic(float_vector, types.int64, types.int64, types.int64)
def load_vector(builder: Any, base_address: Any, start: Any, stop: Any) -> Any:
    """The floats from index `start`. Lanes from `stop` on are 0, and their memory is not read."""
    result = cgutils.alloca_once(builder, F32_VECTOR)

    def emit_unmasked(pointer: Any, _width: int) -> None:
        builder.store(_emit_resize(builder, builder.load(pointer, align=1), LANE_COUNT), result)

    def emit_masked(pointer: Any, mask: Any) -> None:
        name = f"llvm.masked.load.v{LANE_COUNT}f32.p0"
        vector = emit_call(builder, name, F32_VECTOR, pointer, I32(1), mask, F32_VECTOR(None))
        builder.store(vector, result)

    _emit_access(builder, base_address, start, stop, emit_unmasked, emit_masked)
    return builder.load(result)


@intrinsic(types.none, types.int64, types.int64, types.int64, float_vector)
def store_vector(builder: Any, base_address: Any, start: Any, stop: Any, vector: Any) -> None:
    """Write `vector` from index `start`, except for its lanes from `stop` on."""

    def emit_unmasked(pointer: Any, width: int) -> None:
        builder.store(_emit_resize(builder, vector, width), pointer, align=1)

    def emit_masked(pointer: Any, mask: Any) -> None:
        name = f"llvm.masked.store.v{LANE_COUNT}f32.p0"
        emit_call(builder, name, ir.VoidType(), vector, pointer, I32(1), mask)

    _emit_access(builder, base_address, start, stop, emit_unmasked, emit_masked)


@intrinsic(float_vector, float_vector)
def sqrt(builder: Any, vector: Any) -> Any:
    return emit_call(builder, f"llvm.sqrt.v{LANE_COUNT}f32", F32_VECTOR, vector)


@intrinsic(float_vector, float_vector, float_vector)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic(float_vector, float_vector, float_vector)
def minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@intrinsic(types.float32, float_vector)
def sum_lanes(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, in a fixed order."""
    for distance in (1 << bit for bit in range(LANE_COUNT.bit_length() - 1)):
        permutation = I32_VECTOR([lane ^ distance for lane in range(LANE_COUNT)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, permutation))
    return builder.extract_element(vector, I32(0))


@intrinsic(float_vector, float_vector, float_vector)
def flag_non_finite(builder: Any, flags: Any, vector: Any) -> Any:
    """`flags`, with NaN in each lane where `vector` is not finite. There, x - x is NaN."""
    operands = (flags, builder.fsub(vector, vector))
    bits = (builder.bitcast(operand, I32_VECTOR) for operand in operands)
    return builder.bitcast(builder.or_(*bits), F32_VECTOR)


def _define_operator(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def create_typer(_context: Any) -> Any:
        return lambda left, right: float_vector if float_vector in (left, right) else None

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = (
            emit_cast(context, builder, argument, argument_type, float_vector)
            for argument, argument_type in zip(arguments, signature.args, strict=True)
        )
        return getattr(builder, instruction)(*operands)

    lower_builtin(operation, float_vector, float_vector)(lower_call)
    lower_builtin(operation, float_vector, types.Float)(lower_call)
    lower_builtin(operation, types.Float, float_vector)(lower_call)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
