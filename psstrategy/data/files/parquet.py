"""Parquet files as a data source."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from psstrategy.data.chunks import skip_rows
from psstrategy.data.files.data_file import DataFile, DataFileReader
from psstrategy.data.files.schema import SourceSchema, merge_types
from psstrategy.data.files.source import FileSource
from psstrategy.data.segment import Segment, get_block_row_bits
from psstrategy.data.source import DataError

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # The length of the footer, and the magic number.
_FOOTER_SAMPLE_BYTES = 16 << 10
_SMALL_FILE_BYTES = 1 << 20
_COLUMN_BUFFER_BYTES = 256 << 10
# Arrow's cost per column and call makes a read of one block a third slower per row.
_BLOCKS_PER_READ = 4
_MAX_UPLOAD_SECONDS = 24 * 3600


class ParquetSource(FileSource):
    """Parquet files, directories or globs, on any fsspec path.

    `columns` selects and orders the columns, and may name Hive partitions. With `follow`, new files
    are trained as they appear. `column_types` overrides the types that the files have. A file that
    lacks a column is an error, unless `fill_missing` asks for nulls.
    """

    _NAME_PATTERN = re.compile(r"\.(parquet|parq|pq)(\.\w+)?$", re.IGNORECASE)
    _SAMPLE_FILE_COUNT = 8

    def _list_segments(self, file: DataFile, source_schema: SourceSchema) -> list[Segment]:
        reader = _ParquetReader(file)
        metadata, stored_names = reader.metadata, reader.arrow_schema.names
        if metadata.num_rows:
            source_schema.check_columns(file, stored_names)
        stored_name_set = set(stored_names)
        columns = [name for name in source_schema.names if name in stored_name_set]
        segments = []
        for index in range(metadata.num_row_groups):
            row_group = metadata.row_group(index)
            row_count = row_group.num_rows
            # Encoded values may be far smaller than decoded ones.
            size_bytes = max(row_group.total_byte_size, 8 * row_count * metadata.num_columns)
            block_row_count = 1 << get_block_row_bits(size_bytes, row_count)
            batch_size = _BLOCKS_PER_READ * block_row_count
            read_rows = functools.partial(reader.read_row_group, index, columns, batch_size)
            segments.append(Segment(read_rows, row_count, row_count, block_row_count))
        return segments

    def _sample_columns(self, file: DataFile, file_count: int) -> dict[str, Any]:
        reader = _ParquetReader(file, is_footer_only=True)
        if not reader.metadata.num_rows:
            return {}
        names = reader.arrow_schema.names
        if len(set(names)) < len(names):
            raise DataError(f"{file} has two columns with the same name: {names}")
        return {f.name: f.type for f in reader.arrow_schema if f.name != "__index_level_0__"}

    def _merge_samples(self, name: str, samples: dict[DataFile, Any]) -> pa.DataType:
        return merge_types(name, samples)

    def _read_content_sample(self, file: DataFile) -> bytes:
        """Only the footer, so that a file whose corrupt page has been restored is the same file."""
        tail = file.read_range(file.size_bytes - _FOOTER_SAMPLE_BYTES, file.size_bytes)
        return tail[-_TRAILER_BYTES - int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") :]

    def _is_complete(self, file: DataFile, unchanged_seconds: float) -> bool:
        if not file.storage.is_local and unchanged_seconds > _MAX_UPLOAD_SECONDS:
            return True  # This saves a request for each old file.
        trailer = file.read_range(file.size_bytes - _TRAILER_BYTES, file.size_bytes)
        return file.size_bytes > _TRAILER_BYTES and trailer.endswith(_MAGIC)


class _ParquetReader:
    """Holds the footer, and no open file."""

    def __init__(self, file: DataFile, is_footer_only: bool = False) -> None:
        self._file = file
        self._is_small = file.size_bytes <= _SMALL_FILE_BYTES
        is_cached = self._is_small and not is_footer_only
        self._content = file.read_range(0, file.size_bytes) if is_cached else None
        self.metadata: pq.FileMetaData = None
        parquet_file = self._open()
        self.metadata, self.arrow_schema = parquet_file.metadata, parquet_file.schema_arrow
        # Opening costs as much as decoding a small file, so its first read reuses this reader.
        self._unused_files = (
            [parquet_file] if is_cached and self.metadata.num_row_groups == 1 else []
        )

    def read_row_group(
        self, index: int, columns: list[str], batch_size: int, start_row: int
    ) -> Iterator[pa.RecordBatch]:
        parquet_file = self._unused_files.pop() if self._unused_files else self._open()
        batches = parquet_file.iter_batches(
            batch_size, [index], columns, use_threads=not self._is_small
        )
        missing_count = max(0, self.metadata.row_group(index).num_rows - start_row)
        for batch in skip_rows(batches, start_row):
            missing_count -= batch.num_rows
            yield batch
        if missing_count:
            raise EOFError(f"row group {index} has {missing_count:,} rows fewer than its footer")

    def _open(self) -> pq.ParquetFile:
        is_remote = self._content is None and not self._file.storage.is_local
        if self._content is not None:
            source: Any = pa.BufferReader(self._content)
        else:
            source = DataFileReader(self._file) if is_remote else pa.OSFile(self._file.path)
        # A local row group is streamed. A remote one is downloaded whole, in few requests.
        return pq.ParquetFile(
            source,
            metadata=self.metadata,
            buffer_size=0 if is_remote or self._is_small else _COLUMN_BUFFER_BYTES,
            pre_buffer=is_remote,
            page_checksum_verification=True,
        )
