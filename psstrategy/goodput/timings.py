"""Validated arrays of configurations and of their measured step times."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]


class Timings(NamedTuple):
    """Mean seconds per step, one entry per configuration, in the order that the fits take."""

    num_nodes: FloatArray
    num_replicas: FloatArray
    atomic_bsz: FloatArray
    accum_step_time: FloatArray
    optim_step_time: FloatArray


def validate_float_array(
    name: str, values: ArrayLike, *, minimum: float | None = None
) -> FloatArray:
    """Return `values` as finite floats that are at least `minimum`, or positive if it is None."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    is_valid = np.isfinite(array) & (array > 0 if minimum is None else array >= minimum)
    if not is_valid.all():
        invalid_index = int(np.argmin(is_valid))
        location = f" at index {invalid_index}" if array.ndim else ""
        bound = "positive" if minimum is None else f"at least {minimum:g}"
        raise ValueError(
            f"{name} must be finite and {bound}, got {array.flat[invalid_index]:g}{location}"
        )
    return array


def validate_integer_array(name: str, values: ArrayLike, *, minimum: int) -> NDArray[np.int64]:
    """Return `values` as integers that are at least `minimum`."""
    array = validate_float_array(name, values, minimum=minimum)
    non_integers = array[array % 1 != 0]
    if non_integers.size:
        raise ValueError(f"{name} must be an integer, got {non_integers[0]:g}")
    return array.astype(np.int64)


def validate_configurations(
    num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
) -> tuple[FloatArray, ...]:
    """Return the three inputs of a step-time model, validated and broadcast to one shape."""
    return tuple(
        np.broadcast_arrays(
            validate_float_array("num_nodes", num_nodes, minimum=1),
            validate_float_array("num_replicas", num_replicas, minimum=1),
            validate_float_array("atomic_bsz", atomic_bsz),
        )
    )


def validate_timings(*raw_columns: ArrayLike) -> Timings:
    """Return the five columns as `Timings`, or raise a `ValueError` that names the bad one."""
    columns = {
        name: np.atleast_1d(
            validate_float_array(name, values, minimum=1 if name.startswith("num") else None)
        )
        for name, values in zip(Timings._fields, raw_columns, strict=True)
    }
    shapes = {column.shape for column in columns.values()}
    if len(shapes) > 1 or columns["num_nodes"].ndim > 1:
        description = ", ".join(f"{name} {column.shape}" for name, column in columns.items())
        raise ValueError(f"timings must be flat and of equal length, got shapes {description}")
    if shapes == {(0,)}:
        raise ValueError("the timings are empty: measure at least one configuration")
    return Timings(**columns)
