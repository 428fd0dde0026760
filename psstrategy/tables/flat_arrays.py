"""Flat arrays: validation before they reach a kernel, and thread-safe float32 operations."""

import math

import numpy as np

from psstrategy import kernels
from psstrategy.kernels.thread_pool import KernelThreadPool, parallel_for


def flatten_input(label: str, array: np.ndarray, expected_size: int) -> np.ndarray:
    if array.dtype != np.float32:
        raise TypeError(f"{label} must be float32, not {array.dtype}")
    if array.size != expected_size:
        raise ValueError(f"{label} must have {expected_size:,} values, not {array.size:,}")
    return array.ravel()


def flatten_output(label: str, array: np.ndarray, expected_size: int) -> np.ndarray:
    # Flattening a non-contiguous array makes a copy, and the kernel would write to the copy.
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable):
        raise ValueError(f"{label} must be writable and C-contiguous")
    return flatten_input(label, array, expected_size)


def flatten_ids(ids: np.ndarray) -> np.ndarray:
    if ids.dtype != np.int64:
        raise TypeError(f"ids must be int64, not {ids.dtype}")
    return ids.ravel()


def copy_finite(
    source: np.ndarray, out: np.ndarray, thread_pool: KernelThreadPool | None = None
) -> bool:
    """Copy `source` to `out`, and return whether all its values are finite."""
    size = source.size
    arguments = (flatten_input("source", source, size), flatten_output("out", out, size))
    return all(parallel_for(thread_pool, kernels.copy_finite, arguments, size))


def all_finite(values: np.ndarray) -> bool:
    return kernels.copy_finite(values.ravel(), np.empty(0, np.float32), 0, values.size)


def add_scaled(source: np.ndarray, scale: float, out: np.ndarray, accumulate: bool) -> None:
    """`out = scale * source`, or `out += scale * source` with `accumulate`."""
    out = flatten_output("out", out, source.size)
    kernels.add_scaled(source.ravel(), float(scale), out, int(accumulate))


def compute_squared_norm(values: np.ndarray) -> float:
    squared_norm = kernels.compute_squared_norm(values.ravel())
    # The squares of exploding or vanishing gradients overflow or underflow in float32.
    if squared_norm == math.inf or (squared_norm < 1e-30 and values.any()):
        return float(np.square(values, dtype=np.float64).sum())
    return squared_norm
