"""Defining functions in LLVM IR, and the scalar ones: raw pointers, prefetch and select."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 16

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
F32_VECTOR, I32_VECTOR = ir.VectorType(F32, LANE_COUNT), ir.VectorType(I32, LANE_COUNT)


class _FloatVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("psstrategy.float_vector")


@register_model(_FloatVectorType)
class _FloatVectorModel(models.PrimitiveModel):
    def __init__(self, model_manager: Any, numba_type: Any) -> None:
        super().__init__(model_manager, numba_type, F32_VECTOR)


float_vector = _FloatVectorType()
"""The numba type of `LANE_COUNT` float32 values."""


def emit_broadcast(builder: Any, value: Any, lane_count: int = LANE_COUNT) -> Any:
    """Emit a vector with `value` in every lane."""
    undefined = ir.Constant(ir.VectorType(value.type, lane_count), ir.Undefined)
    first_lane = builder.insert_element(undefined, value, I32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(I32, lane_count)(None))


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Numba's cast, extended to broadcast a number to a vector and to take an array's address."""
    if source_type == target_type:
        return value
    if target_type == float_vector:
        return emit_broadcast(builder, context.cast(builder, value, source_type, types.float32))
    if isinstance(source_type, types.Array):
        return builder.ptrtoint(context.make_array(source_type)(context, builder, value).data, I64)
    return context.cast(builder, value, source_type, target_type)


def intrinsic(return_type: Any, *parameter_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)` into a function that compiled code can call.

    It takes at most four arguments, which `emit_cast` converts to `parameter_types`.
    """

    def register_intrinsic(emit: Callable[..., Any]) -> Any:
        @type_callable(emit)
        def create_typer(_context: Any) -> Any:
            return lambda first=None, second=None, third=None, fourth=None: return_type

        @lower_builtin(emit, types.VarArg(types.Any))
        def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            casts = zip(arguments, signature.args, parameter_types, strict=True)
            result = emit(builder, *(emit_cast(context, builder, *cast) for cast in casts))
            return context.get_dummy_value() if result is None else result

        return emit

    return register_intrinsic


def _define_pointer_cast(numba_type: Any, llvm_type: Any) -> Any:
    return intrinsic(types.CPointer(numba_type), types.int64)(
        lambda builder, address: builder.inttoptr(address, llvm_type.as_pointer())
    )


# Each takes an address or an array. Unlike an array, a pointer has no negative-index check.
int64_pointer = _define_pointer_cast(types.int64, I64)
int32_pointer = _define_pointer_cast(types.int32, I32)
float32_pointer = _define_pointer_cast(types.float32, F32)

get_address = intrinsic(types.int64, types.int64)(lambda builder, array: array)
to_float32 = intrinsic(types.float32, types.float32)(lambda builder, value: value)


@intrinsic(types.int64, types.int64, types.int64)
def shift_right_logical(builder: Any, value: Any, bit_count: Any) -> Any:
    return builder.lshr(value, bit_count)


@intrinsic(types.int64, types.int64)
def bit_length(builder: Any, value: Any) -> Any:
    return builder.sub(I64(64), builder.ctlz(value, cgutils.false_bit))


@intrinsic(types.int64, types.boolean, types.int64, types.int64)
def select(builder: Any, condition: Any, true_value: Any, false_value: Any) -> Any:
    """A conditional expression without a branch."""
    return builder.select(condition, true_value, false_value)


@intrinsic(types.none, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@intrinsic(types.none, types.int64, types.int64, types.int64)
def copy_bytes(builder: Any, target_address: Any, source_address: Any, size_bytes: Any) -> None:
    target = builder.inttoptr(target_address, cgutils.voidptr_t)
    source = builder.inttoptr(source_address, cgutils.voidptr_t)
    cgutils.raw_memmove(builder, target, source, size_bytes, 1)
