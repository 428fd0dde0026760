"""Arrays as payloads, and their reductions."""

import io
from typing import NamedTuple

import numpy as np

from psstrategy.errors import MismatchError

_UFUNC_PER_OPERATION: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
}
REDUCE_OPERATIONS = tuple(_UFUNC_PER_OPERATION)


class ArrayPayload(NamedTuple):
    array: np.ndarray
    is_tensor: bool
    """The script passed a PyTorch tensor."""


def encode_array(payload: ArrayPayload) -> bytes:
    buffer = io.BytesIO()
    buffer.write(bytes([payload.is_tensor]))
    np.lib.format.write_array(buffer, payload.array, allow_pickle=False)
    return buffer.getvalue()


def decode_array(data: bytes) -> ArrayPayload:
    """The array is writable and shares no memory with `data`."""
    buffer = io.BytesIO(data)
    is_tensor = buffer.read(1) == b"\x01"
    return ArrayPayload(np.lib.format.read_array(buffer, allow_pickle=False), is_tensor)


def reduce_payloads(operation: str, data_per_rank: dict[int, bytes]) -> bytes:
    """Combine in rank order, so that the result does not depend on the order of arrival."""
    payload_per_rank = {rank: decode_array(data) for rank, data in sorted(data_per_rank.items())}
    if operation == "sum":
        payload_per_rank = {
            rank: payload
            for rank, payload in payload_per_rank.items()
            if not _is_empty_sum(payload)
        } or payload_per_rank
    _require_equal_shapes(payload_per_rank)
    arrays = [payload.array for payload in payload_per_rank.values()]
    dtype = np.result_type(*{array.dtype for array in arrays})
    ufunc = _UFUNC_PER_OPERATION[operation]
    total = arrays[0].astype(_get_accumulator_dtype(operation, dtype))
    with np.errstate(all="ignore"):
        for array in arrays[1:]:
            ufunc(total, array, out=total)
        if operation == "mean":
            total /= len(arrays)
        if dtype.kind == "f":
            total = total.astype(dtype, copy=False)
    is_tensor = any(payload.is_tensor for payload in payload_per_rank.values())
    return encode_array(ArrayPayload(total, is_tensor))


def _is_empty_sum(payload: ArrayPayload) -> bool:
    """Whether it is the 0 of `sum(())`, from a worker that had no batch."""
    array = payload.array
    return not (array.ndim or payload.is_tensor or array)


def _get_accumulator_dtype(operation: str, dtype: np.dtype) -> np.dtype:
    if operation in ("min", "max"):
        return dtype
    if operation == "mean" or dtype.kind == "f":
        return np.promote_types(dtype, np.float64)
    return np.dtype(np.uint64 if dtype == np.uint64 else np.int64)


def _require_equal_shapes(payload_per_rank: dict[int, ArrayPayload]) -> None:
    (first_rank, first_payload), *other_items = payload_per_rank.items()
    for rank, payload in other_items:
        if payload.array.shape != first_payload.array.shape:
            raise MismatchError(
                f"worker {first_rank} passed shape {first_payload.array.shape} and worker {rank} "
                f"shape {payload.array.shape}; use job.all_gather for arrays of different shapes"
            )
