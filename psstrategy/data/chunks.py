"""Converts what `read_split` yields to record batches, and regroups their rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from psstrategy.data.source import DataError


def iter_record_batches(chunks: Any) -> Iterator[pa.RecordBatch]:
    """Yield the non-empty record batches in `chunks`, which may also be a single chunk."""
    is_row_list = isinstance(chunks, list) and all(map(_is_row, chunks))
    if isinstance(chunks, Mapping) or hasattr(chunks, "columns") or is_row_list:
        chunks = [chunks]
    for chunk in chunks:
        batches = [chunk] if isinstance(chunk, pa.RecordBatch) else _to_table(chunk).to_batches()
        yield from (batch for batch in batches if batch.num_rows)


def _is_row(chunk: Any) -> bool:
    return isinstance(chunk, Mapping) and any(
        isinstance(value, str | bytes) or not hasattr(value, "__len__") for value in chunk.values()
    )


def _to_table(chunk: Any) -> pa.Table:
    if _is_row(chunk):
        chunk = [chunk]
    if isinstance(chunk, Mapping):
        return pa.table({name: _to_array(values) for name, values in chunk.items()})
    if isinstance(chunk, list) and all(isinstance(row, Mapping) for row in chunk):
        return pa.Table.from_struct_array(pa.array(chunk)) if chunk else pa.table({})
    if hasattr(chunk, "iloc"):  # The index of a pandas frame would become a column.
        return pa.Table.from_pandas(chunk, preserve_index=False)
    if hasattr(chunk, "__arrow_c_stream__"):
        table = pa.table(chunk)
        return table.cast(pa.schema((f.name, normalize_type(f.type)) for f in table.schema))
    raise TypeError(
        "read_split() must yield Arrow record batches or tables, data frames, dicts of columns or "
        f"lists of row dicts, not {type(chunk).__name__}"
    )


def _to_array(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not hasattr(values, "__array__") or hasattr(values, "iloc") or np.ma.isMaskedArray(values):
        return pa.array(values)
    # A copy, because the source may refill its buffer while these rows are still being shuffled.
    values = np.asarray(values).copy()
    array = pa.array(values.reshape(-1))
    for length in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Replace the layouts that Arrow cannot reorder, or whose slices keep a whole dictionary."""
    if pa.types.is_dictionary(data_type):
        return normalize_type(data_type.value_type)
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    if pa.types.is_binary_view(data_type):
        return pa.large_binary()
    if pa.types.is_large_list(data_type):
        return pa.large_list(data_type.value_field.with_type(normalize_type(data_type.value_type)))
    return data_type


def concatenate_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate `batches`. Where types were inferred per chunk, the widest is taken."""
    if len(batches) == 1:
        return batches[0]
    try:
        return pa.concat_batches(batches)
    except pa.ArrowInvalid:
        names = batches[0].schema.names
    for batch in batches:
        if set(batch.schema.names) != set(names):
            raise DataError(
                f"read_split() yielded the columns {names} and also {batch.schema.names}"
            )
    try:
        tables = [pa.Table.from_batches([batch]) for batch in batches]
        table = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise DataError(f"read_split() yielded incompatible column types: {error}") from None
    return table.combine_chunks().to_batches()[0]


def regroup_rows(batches: Iterable[pa.RecordBatch], row_count: int) -> Iterator[pa.RecordBatch]:
    """Yield batches of exactly `row_count` rows, and then the remainder."""
    parts: list[pa.RecordBatch] = []
    missing_count = row_count
    for batch in batches:
        while batch.num_rows >= missing_count:
            group = concatenate_batches([*parts, batch.slice(0, missing_count)])
            batch, parts, missing_count = batch.slice(missing_count), [], row_count
            yield group
        if batch.num_rows:
            parts.append(batch)
            missing_count -= batch.num_rows
    if parts:
        yield concatenate_batches(parts)


def skip_rows(batches: Iterable[pa.RecordBatch], row_count: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if batch.num_rows > row_count:
            yield batch.slice(row_count) if row_count else batch
        row_count = max(0, row_count - batch.num_rows)
