"""One schema for all files of a source, including the columns of Hive partitions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from psstrategy.data.chunks import normalize_type
from psstrategy.data.files.data_file import DataFile
from psstrategy.data.source import DataError

_PARTITION_PATTERN = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")
_MAX_NAMED_COLUMN_COUNT = 50


def parse_partitions(file: DataFile, start: int = 0) -> dict[str, str | None]:
    """Return the `name=value` directories of the file's path, from the index `start`."""
    return {
        unquote(name): None if value == _NULL_PARTITION else unquote(value)
        for name, value in _PARTITION_PATTERN.findall(file.path, start)
    }


def infer_partition_type(name: str, files: Iterable[DataFile]) -> pa.DataType:
    values = {parse_partitions(file).get(name) for file in files}
    is_integer = all(value is None or _INTEGER_PATTERN.fullmatch(value) for value in values)
    return pa.int64() if is_integer else pa.string()


def merge_types(name: str, types_per_file: Mapping[DataFile, pa.DataType]) -> pa.DataType:
    """Return the narrowest type that can hold the column of every file."""
    merged = pa.null()
    for file, data_type in types_per_file.items():
        try:
            merged = _promote_types(merged, data_type)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            raise _make_type_error(file, name, data_type, merged) from None
    return merged


def make_missing_column_error(file: DataFile, name: str, names: Sequence[str]) -> DataError:
    return DataError(
        f"{file} has no column {name!r}, only {list(names[:_MAX_NAMED_COLUMN_COUNT])}: pass "
        "columns=[...] with the columns that every file has, or fill_missing=True for nulls"
    )


class SourceSchema:
    """Converts each file's columns to `arrow_schema`, or raises if a value would change."""

    def __init__(
        self, arrow_schema: pa.Schema, explicit_names: Iterable[str], fill_missing: bool
    ) -> None:
        self.arrow_schema = arrow_schema
        self.names: list[str] = arrow_schema.names
        self._explicit_names, self._fill_missing = set(explicit_names), fill_missing

    def check_columns(self, file: DataFile, stored_names: Sequence[str]) -> None:
        missing_names = set(self.names).difference(stored_names)
        if missing_names and not self._fill_missing:
            for name in sorted(missing_names.difference(parse_partitions(file))):
                raise make_missing_column_error(file, name, stored_names)

    def conform_batch(self, batch: pa.RecordBatch, file: DataFile) -> pa.RecordBatch:
        if batch.schema.equals(self.arrow_schema):
            return batch.replace_schema_metadata()
        stored_columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = []
        for name, data_type in zip(self.names, self.arrow_schema.types, strict=True):
            if name in stored_columns:
                column = self._cast_column(stored_columns[name], data_type, name, file)
            else:
                column = pa.repeat(_get_partition_value(file, name, data_type), batch.num_rows)
            columns.append(column)
        return pa.RecordBatch.from_arrays(columns, schema=self.arrow_schema)

    def _cast_column(
        self, column: pa.Array, data_type: pa.DataType, name: str, file: DataFile
    ) -> pa.Array:
        if column.type == data_type:
            return column
        if column.null_count == len(column):
            return pa.nulls(len(column), data_type)
        try:
            if name in self._explicit_names:
                return column.cast(data_type)
            # It raises for a number and a string, which would have different hashed ids.
            promoted_type = _promote_types(data_type, column.type)
            converted = column.cast(data_type)
            # Arrow checks the range of integers, but rounds floats silently.
            if promoted_type == data_type or not _is_rounded(column, converted):
                return converted
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
            pass
        raise _make_type_error(file, name, column.type, data_type)


def _promote_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("value", normalize_type(t))]) for t in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _is_rounded(original: pa.Array, converted: pa.Array) -> bool:
    restored = converted.cast(original.type)
    if not pa.types.is_floating(original.type):
        return not restored.equals(original)
    is_rounded = pc.and_not(pc.not_equal(restored, original), pc.is_nan(original))
    return bool(pc.any(is_rounded).as_py())


def _get_partition_value(file: DataFile, name: str, data_type: pa.DataType) -> pa.Scalar:
    text = parse_partitions(file).get(name)
    try:
        return pa.scalar(None, data_type) if text is None else pa.scalar(text).cast(data_type)
    except pa.ArrowException:
        raise _make_type_error(file, name, pa.string(), data_type) from None


def _make_type_error(
    file: DataFile, name: str, actual: pa.DataType, expected: pa.DataType
) -> DataError:
    return DataError(
        f"{file}: column {name!r} is {actual}, and cannot be converted without loss to {expected}, "
        f"its type in the source: pass column_types={{{name!r}: ...}} with a type for all files"
    )
