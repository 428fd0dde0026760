"""Compiles a kernel to object code that Python can call without numba.

The generated entry point checks the arguments against the kernel's signature and releases the GIL.
Numba's own entry points would need numba's runtime.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from psstrategy.kernels.intrinsics import I32, I64
from psstrategy.kernels.runtime.loader import ENTRY_POINT_NAME, create_target_machine
from psstrategy.kernels.signatures import JIT_OPTIONS, KernelDefinition

_BYTE, _POINTER = ir.IntType(8), cgutils.voidptr_t
_OBJECT_HEADER = ir.ArrayType(_BYTE, object.__basicsize__)
# The leading fields of PyArray_Descr and PyArrayObject, which are the same in NumPy 1 and 2.
_DTYPE_STRUCT = ir.LiteralStructType([_OBJECT_HEADER, _POINTER, _BYTE, _BYTE, _BYTE])
_DTYPE_POINTER = _DTYPE_STRUCT.as_pointer()
_ARRAY_STRUCT = ir.LiteralStructType(
    [_OBJECT_HEADER, _POINTER, I32, I64.as_pointer(), _POINTER, _POINTER, _DTYPE_POINTER, I32]
)
_DTYPE_TYPECODE, _DTYPE_BYTE_ORDER = 3, 4
_ARRAY_DATA, _ARRAY_NDIM, _ARRAY_SHAPE, _ARRAY_DTYPE, _ARRAY_FLAGS = 1, 2, 3, 6, 7
_NPY_ARRAY_C_CONTIGUOUS, _NPY_ARRAY_WRITEABLE = 0x1, 0x400


def compile_kernel(definition: KernelDefinition) -> bytes:
    if vars(numba.config)["DISABLE_JIT"]:
        raise RuntimeError("psstrategy's kernels cannot be interpreted; unset NUMBA_DISABLE_JIT")
    function, parameter_types = definition
    options: dict[str, Any] = JIT_OPTIONS | {"no_cpython_wrapper": True}
    dispatcher: Any = numba.njit(parameter_types, **options)(function)
    module = binding.parse_assembly(dispatcher.inspect_llvm(parameter_types))
    entry_point = _EntryPointEmitter(dispatcher.overloads[parameter_types])
    module.link_in(binding.parse_assembly(str(entry_point.module)))
    return create_target_machine().emit_object(module)


class _EntryPointEmitter:
    """Emits the METH_FASTCALL function `entry((ndarray, TypeError), arguments, argument_count)`."""

    def __init__(self, compile_result: Any) -> None:
        context, descriptor = compile_result.target_context, compile_result.fndesc
        self._context, self.module = context, context.create_module(ENTRY_POINT_NAME)
        function_type = ir.FunctionType(_POINTER, [_POINTER, _POINTER.as_pointer(), I64])
        function = ir.Function(self.module, function_type, ENTRY_POINT_NAME)
        classes, arguments, argument_count = function.args
        builder = self._builder = ir.IRBuilder(function.append_basic_block())
        python_api = self._python_api = context.get_python_api(builder)
        self._ndarray, self._type_error = (python_api.tuple_getitem(classes, i) for i in range(2))

        name, parameter_types = descriptor.qualname, descriptor.argtypes
        self._emit_check(
            self._emit_equals_any(argument_count, len(parameter_types)),
            f"{name} takes {len(parameter_types)} arguments",
        )
        native_arguments = []
        for i, parameter_name in enumerate(descriptor.args):
            argument = builder.load(builder.gep(arguments, [I64(i)]))
            label = f"{name}: {parameter_name}"
            native_arguments.append(self._unbox_argument(argument, parameter_types[i], label))
        thread_state = python_api.save_thread()
        callee = context.declare_function(self.module, descriptor)
        # Kernels raise no exceptions, so the call status is ignored.
        _, result = context.call_conv.call_function(
            builder, callee, descriptor.restype, parameter_types, native_arguments
        )
        python_api.restore_thread(thread_state)
        builder.ret(python_api.from_native_value(descriptor.restype, result))

    def _unbox_argument(self, argument: Any, parameter_type: Any, label: str) -> Any:
        if isinstance(parameter_type, types.Array):
            return self._unbox_array(argument, parameter_type, label)
        builder, python_api = self._builder, self._python_api
        if parameter_type == types.int64:
            value = python_api.long_as_longlong(argument)
        else:
            value = python_api.float_as_double(argument)
            value = self._context.cast(builder, value, types.float64, parameter_type)
        with builder.if_then(python_api.c_api_error(), likely=False):
            builder.ret(_POINTER(None))
        return value

    def _unbox_array(self, argument: Any, array_type: Any, label: str) -> Any:
        builder, dtype = self._builder, np.dtype(array_type.dtype.name)
        self._emit_array_checks(argument, dtype, array_type.mutable, label)
        array = builder.bitcast(argument, _ARRAY_STRUCT.as_pointer())
        native_array = self._context.make_array(array_type)(self._context, builder)
        data = builder.bitcast(self._load_field(array, _ARRAY_DATA), native_array.data.type)
        length, itemsize = builder.load(self._load_field(array, _ARRAY_SHAPE)), I64(dtype.itemsize)
        self._context.populate_array(
            native_array,
            data=data,
            shape=[length],
            strides=[itemsize],
            itemsize=itemsize,
            meminfo=None,
        )
        return native_array._getvalue()

    def _emit_array_checks(self, argument: Any, dtype: Any, is_writable: bool, label: str) -> None:
        builder, equals_any = self._builder, self._emit_equals_any
        message = f"{label} must be a flat, contiguous{', writable' * is_writable} {dtype} array"
        is_instance = cgutils.get_or_insert_function(
            self.module, ir.FunctionType(I32, [_POINTER, _POINTER]), "PyObject_IsInstance"
        )
        is_ndarray = equals_any(builder.call(is_instance, [argument, self._ndarray]), 1)
        self._emit_check(is_ndarray, message)

        array = builder.bitcast(argument, _ARRAY_STRUCT.as_pointer())
        array_dtype = self._load_field(array, _ARRAY_DTYPE)
        flags = _NPY_ARRAY_C_CONTIGUOUS | _NPY_ARRAY_WRITEABLE * is_writable
        typecodes = [ord(code) for code in np.typecodes["All"] if np.dtype(code) == dtype]
        byte_order = self._load_field(array_dtype, _DTYPE_BYTE_ORDER)
        is_byte_swapped = equals_any(byte_order, ord(dtype.newbyteorder().str[0]))
        for condition in (
            equals_any(self._load_field(array, _ARRAY_NDIM), 1),
            equals_any(builder.and_(self._load_field(array, _ARRAY_FLAGS), I32(flags)), flags),
            equals_any(self._load_field(array_dtype, _DTYPE_TYPECODE), *typecodes),
            builder.not_(is_byte_swapped) if dtype.itemsize > 1 else cgutils.true_bit,
        ):
            self._emit_check(condition, message)

    def _load_field(self, struct: Any, index: int) -> Any:
        return self._builder.load(cgutils.gep_inbounds(self._builder, struct, 0, index))

    def _emit_equals_any(self, value: Any, *constants: int) -> Any:
        result = cgutils.false_bit
        for constant in constants:
            is_equal = self._builder.icmp_signed("==", value, value.type(constant))
            result = self._builder.or_(result, is_equal)
        return result

    def _emit_check(self, condition: Any, error_message: str) -> None:
        """Raise TypeError with `error_message` unless `condition` holds."""
        with self._builder.if_then(self._builder.not_(condition), likely=False):
            self._python_api.err_set_string(self._type_error, error_message)
            self._builder.ret(_POINTER(None))
