"""CSV files as a data source."""

import codecs
import contextlib
import functools
import io
import logging
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec.compression
import pyarrow as pa

from psstrategy.data.chunks import skip_rows
from psstrategy.data.csv import column_types as types
from psstrategy.data.csv.layout import CsvOptions, detect_layout, get_column_key
from psstrategy.data.csv.parser import CsvParser
from psstrategy.data.csv.records import find_last_record_end, find_record_start
from psstrategy.data.files.data_file import DataFile, DataFileReader
from psstrategy.data.files.schema import SourceSchema
from psstrategy.data.files.source import FileSource, Paths
from psstrategy.data.segment import Segment
from psstrategy.data.source import DataError
from psstrategy.validation import validate_number

_logger = logging.getLogger("psstrategy")

SEGMENT_BYTES = 4 << 20
"""Checkpointed offsets depend on it, so it must never change."""

_HEAD_BYTES = 256 << 10
_TYPE_SAMPLE_BYTES = 8 << 20
_CONTENT_SAMPLE_BYTES = 16 << 10
_MAX_RECORD_BYTES = 64 << 20
_UNTERMINATED_SETTLE_FACTOR = 3
_ARROW_CODECS = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_COMPRESSED_SUFFIXES = (*_ARROW_CODECS, "xz", "zip")


class CsvSource(FileSource):
    """CSV files, directories or globs, on any fsspec path. See `ParquetSource` for its arguments.

    The delimiter, the decimal point and the header are detected in each file, unless `delimiter`,
    `decimal_point` or `column_names` (for files without a header) is passed. Column names are
    compared without regard to case. Types are inferred once, from a sample of the files.

    With `follow`, a file counts as complete when it has not changed for `settle_seconds`.
    """

    _NAME_PATTERN = re.compile(rf"\.[ct]sv(\.({'|'.join(_COMPRESSED_SUFFIXES)}))?$", re.IGNORECASE)
    _SAMPLE_FILE_COUNT = 32

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        follow: bool = False,
        *,
        column_types: Mapping[str, pa.DataType | str] | None = None,
        fill_missing: bool = False,
        delimiter: str | None = None,
        decimal_point: str | None = None,
        column_names: Sequence[str] | None = None,
        encoding: str = "utf-8",
        settle_seconds: float = 5.0,
    ) -> None:
        super().__init__(
            paths, columns, follow, column_types=column_types, fill_missing=fill_missing
        )
        for name, value in (("delimiter", delimiter), ("decimal_point", decimal_point)):
            if value is not None and (len(value.encode()) != 1 or value in '"\r\n'):
                raise ValueError(f"CsvSource: {name} must be one ASCII character, not {value!r}")
        self._options = CsvOptions(delimiter, decimal_point, list(column_names or ()) or None)
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        self._settle_seconds = validate_number("CsvSource: settle_seconds", settle_seconds)

    def _is_divisible(self, file: DataFile) -> bool:
        return self._encoding == "utf-8" and _get_suffix(file) not in _COMPRESSED_SUFFIXES

    def _get_column_key(self, name: str) -> str:
        return get_column_key(name)

    def _list_segments(self, file: DataFile, source_schema: SourceSchema) -> list[Segment]:
        parser = self._make_parser(file)
        if parser is None:
            return []
        schema = pa.schema(f for f in source_schema.arrow_schema if parser.has_column(f.name))
        spellings = {get_column_key(name): name for name in schema.names}
        names = [spellings.get(get_column_key(name), name) for name in parser.layout.names if name]
        source_schema.check_columns(file, names)

        def read_stream(start_row: int) -> Iterator[pa.RecordBatch]:
            chunks = self._iter_stream_records(file, parser, SEGMENT_BYTES)
            return skip_rows((parser.parse_rows(data, schema) for data in chunks), start_row)

        def read_byte_range(start: int, start_row: int) -> Iterator[pa.RecordBatch]:
            data = _read_records(file, parser, start, start + SEGMENT_BYTES)
            return skip_rows([parser.parse_rows(data, schema)], start_row)

        if not self._is_divisible(file):
            return [Segment(read_stream)]
        return [
            Segment(
                functools.partial(read_byte_range, start),
                weight=min(SEGMENT_BYTES, file.size_bytes - start),
            )
            for start in range(0, file.size_bytes, SEGMENT_BYTES)
        ]

    def _sample_columns(self, file: DataFile, file_count: int) -> dict[str, Any]:
        parser = self._make_parser(file)
        if parser is None:
            return {}
        sample_bytes, size_bytes = _TYPE_SAMPLE_BYTES // file_count, file.size_bytes
        if not self._is_divisible(file):
            chunks = [next(self._iter_stream_records(file, parser, sample_bytes), b"")]
        else:
            head_stop = sample_bytes // 2
            ranges = (0, head_stop), (max(head_stop, size_bytes - head_stop), size_bytes)
            chunks = [_read_records(file, parser, start, stop) for start, stop in ranges]
        text = pa.concat_batches([parser.parse_text(data) for data in chunks])
        return {
            name: (column, parser.layout.decimal_point)
            for name, column in zip(parser.layout.names, text.columns, strict=True)
            if name and text.num_rows
        }

    def _merge_samples(self, name: str, samples: dict[DataFile, Any]) -> pa.DataType:
        numbers = [types.normalize_numbers(*sample) for sample in samples.values()]
        values = pa.concat_arrays(numbers)
        data_type = types.infer_type(values)
        if types.is_text_type(data_type) and (index := types.find_stray_text(values)) is not None:
            _logger.warning(
                "column %r of %s has numbers, but is read as strings because of values such as "
                "%.50r; column_types={%r: 'string'} confirms that",
                name,
                next(iter(samples)),
                pa.concat_arrays([column for column, _ in samples.values()])[index].as_py(),
                name,
            )
        return data_type

    def _read_content_sample(self, file: DataFile) -> bytes:
        tail_start = max(_CONTENT_SAMPLE_BYTES, file.size_bytes - _CONTENT_SAMPLE_BYTES)
        head = file.read_range(0, _CONTENT_SAMPLE_BYTES)
        return head + file.read_range(tail_start, file.size_bytes)

    def _is_complete(self, file: DataFile, unchanged_seconds: float) -> bool:
        """A CSV file has no end marker, so completion is inferred from `unchanged_seconds`."""
        if (
            file.storage.has_atomic_writes
            or unchanged_seconds >= _UNTERMINATED_SETTLE_FACTOR * self._settle_seconds
        ):
            return True
        return unchanged_seconds >= self._settle_seconds and (
            not self._is_divisible(file)
            or file.read_range(file.size_bytes - 1, file.size_bytes) in b"\r\n"
        )

    def _make_parser(self, file: DataFile) -> CsvParser | None:
        if self._is_divisible(file):
            head = file.read_range(0, _HEAD_BYTES)
        else:
            with self._open_stream(file, _HEAD_BYTES) as stream:
                head = stream.read(_HEAD_BYTES)
        layout = detect_layout(head, self._options, self.columns or (), str(file))
        return None if layout is None else CsvParser(layout, str(file))

    @contextlib.contextmanager
    def _open_stream(self, file: DataFile, buffer_bytes: int) -> Iterator[pa.NativeFile]:
        """Open the decompressed content as UTF-8."""
        suffix = _get_suffix(file)
        content: Any = io.BufferedReader(DataFileReader(file), buffer_bytes)
        if suffix == "zip":
            content = _open_zip_member(content, file)
        elif suffix == "xz":
            content = fsspec.compression.compr["xz"](content, "rb")
        stream = pa.input_stream(pa.PythonFile(content, "r"), _ARROW_CODECS.get(suffix))
        with pa.transcoding_input_stream(stream, self._encoding, "utf-8") as text:
            yield text

    def _iter_stream_records(
        self, file: DataFile, parser: CsvParser, chunk_bytes: int
    ) -> Iterator[bytes]:
        """Yield the data after the header, in chunks of whole records."""
        with self._open_stream(file, chunk_bytes) as stream:
            stream.read(parser.layout.data_start)
            data = remainder = b""
            while chunk := stream.read(chunk_bytes):
                data = remainder + chunk
                stop = find_last_record_end(data, parser.layout.delimiter.encode())
                remainder = data[stop:]
                if len(remainder) > _MAX_RECORD_BYTES:
                    raise DataError(f"{file} has a quoted field that is not closed")
                if stop:
                    yield data[:stop]
            parser.check_last_row(data)
            yield remainder


def _get_suffix(file: DataFile) -> str:
    return file.path.rpartition(".")[2].lower()


def _open_zip_member(content: Any, file: DataFile) -> Any:
    archive = zipfile.ZipFile(content)
    names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX/")]
    if len(names) != 1:
        raise DataError(f"{file} must contain one file, not {len(names)}: extract them")
    return archive.open(names[0])


def _read_records(file: DataFile, parser: CsvParser, start: int, stop: int) -> bytes:
    """Read the records between the first record boundaries after `start` and after `stop`."""
    layout = parser.layout
    start, stop = (
        find_record_start(
            file.read_range, offset, layout.data_start, file.size_bytes, layout.delimiter.encode()
        )
        for offset in (start, stop)
    )
    data = file.read_range(start, stop)
    if stop == file.size_bytes:
        parser.check_last_row(data)
    return data
