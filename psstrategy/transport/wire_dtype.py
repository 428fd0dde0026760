"""Sixteen-bit floats on the wire. Workers and servers compute in float32."""

import numpy as np

from psstrategy import kernels
from psstrategy.transport.generated import psstrategy_pb2 as pb

_WIRE_DTYPE_PER_NAME = {"float32": pb.FLOAT32, "bfloat16": pb.BFLOAT16, "float16": pb.FLOAT16}


def parse_wire_dtype(name: str) -> pb.WireDtype:
    """`name` is a value of the `wire_dtype` setting."""
    return _WIRE_DTYPE_PER_NAME[name]


def format_wire_dtype(dtype: pb.WireDtype) -> str:
    return next(name for name, value in _WIRE_DTYPE_PER_NAME.items() if value == dtype)


def get_storage_dtype(dtype: pb.WireDtype) -> type[np.generic]:
    """The NumPy dtype of an array on the wire. Sixteen-bit floats are sent as their bits."""
    if dtype not in (pb.FLOAT32, pb.BFLOAT16, pb.FLOAT16):
        raise ValueError(f"malformed message: unknown wire dtype {dtype}")
    return np.float32 if dtype == pb.FLOAT32 else np.uint16


def downcast(values: np.ndarray, dtype: pb.WireDtype, out: np.ndarray) -> bool:
    """Round `values` into the flat array `out`. Returns whether all are in range for `dtype`."""
    kernel = kernels.to_bfloat16 if dtype == pb.BFLOAT16 else kernels.to_float16
    return kernel(values.reshape(out.shape).view(np.int32), out)


def round_values(values: np.ndarray, dtype: pb.WireDtype) -> np.ndarray:
    """Return `values` as they would arrive. They are unchanged if one is out of range."""
    if dtype == pb.FLOAT32 or not downcast(values, dtype, bits := np.empty(values.size, np.uint16)):
        return values
    upcast(bits, dtype, rounded_values := np.empty(values.size, np.float32))
    return rounded_values.reshape(values.shape)


def upcast(bits: np.ndarray, dtype: pb.WireDtype, out: np.ndarray) -> None:
    kernel = kernels.from_bfloat16 if dtype == pb.BFLOAT16 else kernels.from_float16
    kernel(bits.reshape(out.shape), out.view(np.int32))
