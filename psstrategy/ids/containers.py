"""Traversal of lists, NumPy arrays, tensors and data frames.

`np.asarray` is not enough: it turns ["a", 1] into strings, rounds large integers next to a null or
a float column, drops masks, and, with `dtype=object`, hides that a float had low precision.
"""

import array
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from psstrategy.ids.encoder import (
    IdEncoder,
    RaggedIds,
    decode_dictionary,
    insert_null_ids,
    stack_columns,
)

# Bounds the Python objects that exist at once.
_BLOCK_LENGTH = 1 << 14
_BUFFER_TYPES = (array.array, bytearray, memoryview)
_MAX_NESTING_DEPTH = 32


def encode_values(values: Any, encoder: IdEncoder) -> np.ndarray | RaggedIds:
    """Return the ids of `values` in their shape, or `RaggedIds` for an Arrow list column."""
    if type(values) is np.ndarray:
        return _encode_array(values, encoder)
    # A value cannot come from a library that is not imported, so none is imported to check.
    modules = sys.modules
    if (torch := modules.get("torch")) and isinstance(values, torch.Tensor):
        return _encode_tensor(values, encoder)
    if isinstance(values, str | bytes | int | float):
        return encoder.encode_objects([values]).reshape(())
    if isinstance(values, Sequence) and not isinstance(values, _BUFFER_TYPES):
        return _encode_nested_lists(list(values), encoder)
    if (pandas := modules.get("pandas")) and isinstance(values, pandas.DataFrame):
        return _encode_pandas_frame(values, encoder)
    if pandas and isinstance(
        values, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    ):
        return _encode_pandas_column(values, encoder)
    if (polars := modules.get("polars")) and isinstance(values, polars.DataFrame):
        columns = [encode_values(column, encoder) for column in values.get_columns()]
        return stack_columns(columns, values.columns, values.height)
    # These types have no Arrow equivalent: polars would export the addresses of its objects.
    is_polars_series = polars and isinstance(values, polars.Series)
    if is_polars_series and str(values.dtype) in ("Object", "Int128", "UInt128"):
        return _encode_nested_lists(values.to_list(), encoder)
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        return _encode_arrow(values, encoder)
    if isinstance(values, np.ma.MaskedArray):
        is_valid = np.asarray(~np.ma.getmaskarray(values))
        ids = _encode_array(np.asarray(values)[is_valid], encoder)
        return insert_null_ids(ids, is_valid, encoder)
    return _encode_array(np.asarray(values), encoder)


def _encode_array(values: np.ndarray, encoder: IdEncoder) -> np.ndarray:
    flat = values.ravel()
    if not len(flat):
        return np.empty(values.shape, np.int64)
    if flat.dtype.kind not in "OUST":
        return encoder.encode_numbers(flat).reshape(values.shape)
    ids = np.empty(len(flat), np.int64)
    for start in range(0, len(flat), _BLOCK_LENGTH):
        items = flat[start : start + _BLOCK_LENGTH].tolist()
        ids[start : start + _BLOCK_LENGTH] = _encode_objects(items, set(map(type, items)), encoder)
    return ids.reshape(values.shape)


def _encode_objects(items: list[Any], item_types: set[type], encoder: IdEncoder) -> np.ndarray:
    if len(item_types) == 1:
        return encoder.encode_objects(items)
    ids = np.empty(len(items), np.int64)
    for item_type in sorted(item_types, key=str):  # Every run then raises the same error.
        indices = [index for index, item in enumerate(items) if type(item) is item_type]
        ids[indices] = encoder.encode_objects([items[index] for index in indices])
    return ids


def _encode_nested_lists(items: list[Any], encoder: IdEncoder) -> np.ndarray:
    shape = [len(items)]
    while (item_types := set(map(type, items))) and item_types <= {list, tuple}:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) == _MAX_NESTING_DEPTH:
            raise _make_shape_error()
        shape += lengths
        items = list(chain.from_iterable(items))
    if not any(map(_is_container_type, item_types)):
        return _encode_objects(items, item_types, encoder).reshape(shape)
    parts: list[Any] = [encode_values(item, encoder) for item in items]
    if RaggedIds in map(type, parts) or len({part.shape for part in parts}) > 1:
        raise _make_shape_error()
    return np.stack(parts).reshape(*shape, *parts[0].shape)


def _is_container_type(item_type: type) -> bool:
    return hasattr(item_type, "__len__") and not issubclass(item_type, str | bytes)


def _make_shape_error() -> TypeError:
    return TypeError(
        "nested lists must have a regular shape; for lists of different lengths, pass "
        "pyarrow.array(values) to psstrategy.hash_ids"
    )


def _encode_tensor(tensor: Any, encoder: IdEncoder) -> np.ndarray:
    if not tensor.is_floating_point():
        return _encode_array(tensor.numpy(force=True), encoder)
    if not tensor.numel():
        return np.empty(tensor.shape, np.int64)
    numbers = tensor.detach().cpu().double().numpy()  # NumPy has no bfloat16.
    epsilon = sys.modules["torch"].finfo(tensor.dtype).eps
    return encoder.encode_floats(numbers.ravel(), epsilon).reshape(numbers.shape)


def _encode_pandas_frame(frame: Any, encoder: IdEncoder) -> np.ndarray:
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
        return _encode_array(frame.to_numpy(), encoder)
    columns = [_encode_pandas_column(column, encoder) for _, column in frame.items()]
    return stack_columns(columns, frame.columns, len(frame))


def _encode_pandas_column(column: Any, encoder: IdEncoder) -> np.ndarray | RaggedIds:
    if isinstance(column.dtype, np.dtype):
        return _encode_array(np.asarray(column), encoder)
    values = getattr(column, "array", column)
    if isinstance(values, sys.modules["pandas"].arrays.ArrowExtensionArray):
        return _encode_arrow(values.__arrow_array__(), encoder)
    is_valid = ~np.asarray(values.isna())
    if isinstance(values, sys.modules["pandas"].Categorical):
        ids = decode_dictionary(
            values.codes[is_valid],
            len(values.categories),
            lambda is_used: _encode_pandas_column(values.categories[is_used], encoder),
        )
    else:  # Without its nulls, a nullable array converts to its values' own dtype.
        ids = _encode_array(np.asarray(values[is_valid]), encoder)
    return insert_null_ids(ids, is_valid, encoder)


def _encode_arrow(values: Any, encoder: IdEncoder) -> np.ndarray | RaggedIds:
    from psstrategy.ids.arrow import encode_arrow_values

    return encode_arrow_values(values, encoder)
