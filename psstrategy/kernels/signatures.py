"""The decorators that declare compiled functions, and the types of their parameters."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable


def _make_array_type(element_type: Any, *, readonly: bool) -> Any:
    return types.Array(element_type, 1, "C", readonly=readonly)


# The read-only types also accept writable arrays.
Float32Array = Annotated[np.ndarray, _make_array_type(types.float32, readonly=True)]
Float64Array = Annotated[np.ndarray, _make_array_type(types.float64, readonly=True)]
Int32Array = Annotated[np.ndarray, _make_array_type(types.int32, readonly=True)]
Int64Array = Annotated[np.ndarray, _make_array_type(types.int64, readonly=True)]
UInt8Array = Annotated[np.ndarray, _make_array_type(types.uint8, readonly=True)]
UInt16Array = Annotated[np.ndarray, _make_array_type(types.uint16, readonly=True)]
MutableFloat32Array = Annotated[np.ndarray, _make_array_type(types.float32, readonly=False)]
MutableInt32Array = Annotated[np.ndarray, _make_array_type(types.int32, readonly=False)]
MutableInt64Array = Annotated[np.ndarray, _make_array_type(types.int64, readonly=False)]
MutableUInt8Array = Annotated[np.ndarray, _make_array_type(types.uint8, readonly=False)]
MutableUInt16Array = Annotated[np.ndarray, _make_array_type(types.uint16, readonly=False)]
Float32 = Annotated[float, types.float32]
Int64 = Annotated[int, types.int64]

# Kernels allocate nothing, so they need no reference counting from numba's runtime.
JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inline = register_jitable(forceinline=True, **JIT_OPTIONS)
"""Declares a function that only compiled code calls."""


class KernelDefinition(NamedTuple):
    function: Callable[..., Any]
    parameter_types: tuple[Any, ...]


def kernel(function: Callable[..., Any]) -> KernelDefinition:
    """Declare `function` as `psstrategy.kernels.<name>`, with its annotations as its signature.

    `runtime.sources` finds kernels in the source text, so `@kernel` must directly precede `def`.
    """
    parameters = inspect.signature(function).parameters.values()
    parameter_types = tuple(parameter.annotation.__metadata__[0] for parameter in parameters)
    return KernelDefinition(function, parameter_types)
