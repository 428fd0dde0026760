"""The base of the sources that read files."""

import abc
import contextlib
import functools
import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import xxhash

from psstrategy.consistency.splits.spec import ListingEntry
from psstrategy.data.files import schema
from psstrategy.data.files.data_file import DataFile, compute_fingerprint
from psstrategy.data.files.listing import FileLister
from psstrategy.data.segment import Segment
from psstrategy.data.source import DataError
from psstrategy.validation import validate_integer

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_logger = logging.getLogger("psstrategy")

_INCOMPLETE_WARNING_SECONDS = 60.0
_THREAD_COUNT = 8


class FileSplit(NamedTuple):
    file: DataFile
    index: int  # type: ignore[assignment]
    """Of the row group or byte range."""

    def __str__(self) -> str:
        return f"{self.file} (split {self.index})"


class FileSource(abc.ABC):
    """A job leases whole files, so it opens none that is already trained."""

    _NAME_PATTERN: ClassVar[re.Pattern[str]]
    _SAMPLE_FILE_COUNT: ClassVar[int]

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        follow: bool = False,
        *,
        column_types: Mapping[str, pa.DataType | str] | None = None,
        fill_missing: bool = False,
    ) -> None:
        label = type(self).__name__
        path_list = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        self.urls = urls = [os.fspath(path) for path in path_list]
        if not urls or not all(url.strip() for url in urls):
            raise ValueError(f"{label}: paths must name at least one file, directory or glob")
        self.columns = None if columns is None else _validate_columns(label, columns)
        self.follow = bool(follow)
        self._column_types = {
            name: data_type if isinstance(data_type, pa.DataType) else pa.type_for_alias(data_type)
            for name, data_type in (column_types or {}).items()
        }
        self._fill_missing = fill_missing
        self._lister = FileLister(urls, self._NAME_PATTERN, may_be_empty=self.follow)
        self._files: dict[DataFile, DataFile] = {}
        self._first_seen_times: dict[DataFile, float] = {}
        self._reported_files: set[DataFile] = set()
        self._schema: schema.SourceSchema | None = None
        self._schema_lock = threading.Lock()
        self._open_recent_file = functools.lru_cache(_THREAD_COUNT)(self.open_file)

    def list_splits(self) -> list[FileSplit]:
        """Return the row groups of Parquet files, or the byte ranges of CSV files."""
        files = self.list_files()
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            counts = list(executor.map(lambda file: len(self.open_file(file)), files))
        pairs = zip(files, counts, strict=True)
        return [FileSplit(file, index) for file, count in pairs for index in range(count)]

    def read_split(self, split: FileSplit, start_row: int = 0) -> Iterator[pa.RecordBatch]:
        start_row = validate_integer("read_split: start_row", start_row, 0)
        return self._open_recent_file(split.file)[split.index].read_rows(start_row)

    def list_files(self) -> list[DataFile]:
        """Return the files that have content. With `follow`, only the completely written ones."""
        files, first_seen_times, now = {}, {}, time.monotonic()
        for file in self._lister.list_files():
            if known_file := self._files.get(file):
                files[known_file] = known_file
                continue
            first_seen_time = self._first_seen_times.get(file, now)
            if self._inspect_new_file(file, now - first_seen_time):
                files[file] = file
            else:
                first_seen_times[file] = first_seen_time
        self._files, self._first_seen_times = files, first_seen_times
        return list(files)

    def make_entry(self, file: DataFile) -> ListingEntry:
        entry_id = xxhash.xxh3_64_intdigest(os.fsencode(file.url))
        return ListingEntry(entry_id, file.fingerprint, file.size_bytes, self._is_divisible(file))

    def open_file(self, file: DataFile) -> list[Segment]:
        """Thread-safe, as is reading different segments."""
        source_schema = self._get_schema()
        with self._translate_errors(file):
            segments = self._list_segments(file, source_schema)
        return [
            segment._replace(read_rows=functools.partial(self._read_segment, file, segment))
            for segment in segments
        ]

    @abc.abstractmethod
    def _list_segments(self, file: DataFile, source_schema: schema.SourceSchema) -> list[Segment]:
        """The segments yield the stored ones among the columns of `source_schema`."""

    @abc.abstractmethod
    def _sample_columns(self, file: DataFile, file_count: int) -> dict[str, Any]:
        """Return input for `_merge_samples` for each column, or nothing if the file has no rows."""

    @abc.abstractmethod
    def _merge_samples(self, name: str, samples: dict[DataFile, Any]) -> pa.DataType:
        """Return the type of the column."""

    @abc.abstractmethod
    def _read_content_sample(self, file: DataFile) -> bytes:
        """Return the bytes of a local file that its fingerprint depends on."""

    @abc.abstractmethod
    def _is_complete(self, file: DataFile, unchanged_seconds: float) -> bool:
        """Whether the writer has finished."""

    def _is_divisible(self, file: DataFile) -> bool:
        return True

    def _get_column_key(self, name: str) -> str:
        """Names with equal keys are the same column."""
        return name

    def _inspect_new_file(self, file: DataFile, observed_seconds: float) -> bool:
        """Set the fingerprint, and return whether the file can be trained."""
        if not file.size_bytes:
            if not self.follow:
                self._report_once(file, "%s has 0 bytes and is skipped")
            return False
        modified_time = file.status.modified_time
        age_seconds = 0.0 if modified_time is None else time.time() - modified_time
        try:
            if not self.follow or self._is_complete(file, max(age_seconds, observed_seconds)):
                file.fingerprint = self._compute_fingerprint(file)
                return True
        except (FileNotFoundError, DataError):
            if not self.follow:
                raise
        if observed_seconds > _INCOMPLETE_WARNING_SECONDS:
            self._report_once(file, "%s is incomplete or corrupt, and is skipped until it changes")
        return False

    def _report_once(self, file: DataFile, message: str) -> None:
        if file not in self._reported_files:
            self._reported_files.add(file)
            _logger.warning(message, file)

    def _compute_fingerprint(self, file: DataFile) -> int:
        # For a remote file, a sample would cost every worker a request per file and launch.
        sample = self._read_content_sample(file) if file.storage.is_local else b""
        return compute_fingerprint(file.size_bytes, sample)

    def _check_unchanged(self, file: DataFile) -> None:
        status = file.storage.get_file_status(file.path)
        if status != file.status and (
            status is None
            or (status.size_bytes, status.etag)
            != (file.size_bytes, file.status.etag or status.etag)
            or self._compute_fingerprint(file) != file.fingerprint
        ):
            raise file.make_changed_error()

    def _read_segment(
        self, file: DataFile, segment: Segment, start_row: int
    ) -> Iterator[pa.RecordBatch]:
        source_schema = self._get_schema()
        with self._translate_errors(file):
            for batch in segment.read_rows(start_row):
                self._check_unchanged(file)
                yield source_schema.conform_batch(batch, file)

    @contextlib.contextmanager
    def _translate_errors(self, file: DataFile) -> Iterator[None]:
        try:
            yield
        except (DataError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has its own exception types.
            if str(file) in str(error) and isinstance(error, OSError):
                raise
            self._check_unchanged(file)
            raise DataError(f"{file} is corrupt or incompletely written: {error}") from error

    def _get_schema(self) -> schema.SourceSchema:
        with self._schema_lock:
            if self._schema is None or not self._schema.names:
                self._schema = self._infer_schema(list(self._files))
            return self._schema

    def _infer_schema(self, files: list[DataFile]) -> schema.SourceSchema:
        samples = self._sample_files(files)
        if not samples:  # No file has a row, so there is nothing to convert.
            return schema.SourceSchema(pa.schema([]), (), self._fill_missing)
        first_file, first_sample = next(iter(samples.items()))
        partition_names = schema.parse_partitions(first_file, first_file.root_length)
        named_samples = samples.values() if self._fill_missing else [first_sample]
        names = self.columns or [*(name for s in named_samples for name in s), *partition_names]
        name_per_key: dict[str, str] = {}
        for name in names:
            name_per_key.setdefault(self._get_column_key(name), name)
        explicit_types = {self._get_column_key(n): t for n, t in self._column_types.items()}
        if unknown_keys := explicit_types.keys() - name_per_key.keys():
            raise ValueError(
                f"column_types names {sorted(unknown_keys)}, but the source has the columns "
                f"{list(name_per_key.values())}"
            )
        samples_per_key: dict[str, dict[DataFile, Any]] = {}
        for file, sample in samples.items():
            for name, column in sample.items():
                samples_per_key.setdefault(self._get_column_key(name), {})[file] = column
        fields = []
        for key, name in name_per_key.items():
            if key in explicit_types:
                data_type = explicit_types[key]
            elif key in samples_per_key:
                data_type = self._merge_samples(name, samples_per_key[key])
            elif name in schema.parse_partitions(first_file):
                data_type = schema.infer_partition_type(name, files)
            else:
                raise schema.make_missing_column_error(first_file, name, list(first_sample))
            fields.append((name, data_type))
        explicit_names = [name_per_key[key] for key in explicit_types]
        return schema.SourceSchema(pa.schema(fields), explicit_names, self._fill_missing)

    def _sample_files(self, files: list[DataFile]) -> dict[DataFile, dict[str, Any]]:
        """Sample evenly spaced files, the first and the last among them, that have rows."""
        count = min(len(files), self._SAMPLE_FILE_COUNT)
        selected = [files[index * (len(files) - 1) // max(1, count - 1)] for index in range(count)]

        def sample_file(file: DataFile) -> dict[str, Any]:
            with self._translate_errors(file):
                return self._sample_columns(file, count)

        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            pairs = zip(selected, executor.map(sample_file, selected), strict=True)
            if samples := {file: sample for file, sample in pairs if sample}:
                return samples
        return next(({file: s} for file in files if (s := sample_file(file))), {})


def _validate_columns(label: str, columns: Sequence[str]) -> list[str]:
    names = [] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{label}: columns must be a non-empty list of names, not {columns!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"{label}: columns has a duplicate name: {names}")
    return names
