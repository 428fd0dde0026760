"""Traversal of Arrow data, which reads its buffers and creates no Python object per value."""

from typing import Any

import numpy as np

from psstrategy.ids.encoder import (
    IdEncoder,
    RaggedIds,
    decode_dictionary,
    insert_null_ids,
    require_flat_ids,
    stack_columns,
)

try:
    import pyarrow as pa
    import pyarrow.compute as pc
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "ids from Arrow or polars data require pyarrow: pip install 'psstrategy[data]'",
        name="pyarrow",
    ) from None

_OFFSET_DTYPES = {
    pa.string(): np.int32,
    pa.binary(): np.int32,
    pa.large_string(): np.int64,
    pa.large_binary(): np.int64,
}
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


def encode_arrow_values(values: Any, encoder: IdEncoder) -> np.ndarray | RaggedIds:
    """`values` implements Arrow's PyCapsule interface. A table is exported as a struct column."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        is_stream = hasattr(values, "__arrow_c_stream__")
        values = pa.chunked_array(values) if is_stream else pa.array(values)
    if isinstance(values.type, pa.StructType):
        columns = [encode_arrow_values(field, encoder) for field in values.flatten()]
        return stack_columns(columns, [field.name for field in values.type], len(values))
    if isinstance(values.type, pa.FixedSizeListType):
        ids = require_flat_ids(encode_arrow_values(pc.list_flatten(values), encoder), "each list")
        rows = ids.reshape(len(values) - values.null_count, values.type.list_size)
        return insert_null_ids(rows, _get_validity(values), encoder)
    if isinstance(values.type, _LIST_TYPES) and not pa.types.is_map(values.type):
        ids = require_flat_ids(encode_arrow_values(pc.list_flatten(values), encoder), "each list")
        lengths = np.asarray(pc.list_value_length(values).fill_null(0), np.int64)
        return RaggedIds(ids, np.cumsum(lengths) - lengths)
    if isinstance(values, pa.Array):
        return _encode_scalars(values, encoder)
    parts = [_encode_scalars(chunk, encoder) for chunk in values.chunks]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])


def _encode_scalars(array: pa.Array, encoder: IdEncoder) -> np.ndarray:
    data_type = array.type
    if not len(array):
        return np.empty(0, np.int64)
    if pa.types.is_null(data_type):
        return np.full(len(array), encoder.get_null_id(), np.int64)
    if data_type in _OFFSET_DTYPES:
        return _encode_byte_strings(array, encoder)
    if data_type in _VIEW_TYPES or pa.types.is_fixed_size_binary(data_type):
        return _encode_byte_strings(array.cast(pa.large_binary()), encoder)
    if isinstance(array, pa.RunEndEncodedArray):
        return _encode_scalars(pc.run_end_decode(array), encoder)
    if isinstance(array, pa.UuidArray | pa.JsonArray):
        return _encode_scalars(array.storage, encoder)
    if isinstance(array, pa.DictionaryArray):
        return _encode_dictionary(array, encoder)
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    if not (is_number or pa.types.is_boolean(data_type)):
        raise encoder.make_type_error(data_type)
    if array.null_count:  # `to_numpy` would convert the integers to floats.
        ids = _encode_scalars(array.drop_null(), encoder)
        return insert_null_ids(ids, _get_validity(array), encoder)
    return encoder.encode_numbers(array.to_numpy(zero_copy_only=False))


def _encode_byte_strings(array: pa.Array, encoder: IdEncoder) -> np.ndarray:
    _, offsets_buffer, data_buffer = array.buffers()
    offset_count = array.offset + len(array) + 1
    offsets = np.frombuffer(offsets_buffer, _OFFSET_DTYPES[array.type], offset_count)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    # Arrow guarantees valid offsets for null slots too, so those are hashed and overwritten.
    ids = encoder.encode_byte_strings(data, offsets[array.offset :])
    if array.null_count:
        np.putmask(ids, ~_get_validity(array), encoder.get_null_id())
    return ids


def _encode_dictionary(array: pa.DictionaryArray, encoder: IdEncoder) -> np.ndarray:
    indices, dictionary = array.indices, array.dictionary
    if dictionary.type in _VIEW_TYPES:  # Arrow's `filter` does not support views.
        dictionary = dictionary.cast(pa.large_binary())
    ids = decode_dictionary(
        indices.drop_null().to_numpy(),
        len(dictionary),
        lambda is_used: _encode_scalars(dictionary.filter(is_used), encoder),
    )
    return insert_null_ids(ids, _get_validity(indices), encoder) if indices.null_count else ids


def _get_validity(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.asarray(values.is_valid(), bool)
