"""The listing of a source as entries with hashed ids, and the way back from an id to its rows."""

import itertools
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import xxhash

from psstrategy.consistency.splits.spec import MAX_ENTRY_COUNT, ListingEntry
from psstrategy.data.chunks import iter_record_batches
from psstrategy.data.files.data_file import DataFile, compute_fingerprint
from psstrategy.data.files.source import FileSource, FileSplit
from psstrategy.data.segment import Segment
from psstrategy.data.source import DataError, DataSource
from psstrategy.data.split_identity import serialize_split
from psstrategy.errors import MismatchError

_MAX_NAMED_ENTRY_COUNT = 5
_FOLLOW_TIMEOUT_SECONDS = 120.0
_RETRY_DELAY_SECONDS = 0.5


class SourceCatalog:
    def __init__(self, source: DataSource) -> None:
        if isinstance(source, type) or not isinstance(source, DataSource):
            raise TypeError(
                "job.read_batches: source must be a ps.data.ParquetSource, a ps.data.CsvSource or "
                f"an object with list_splits() and read_split(split, start_row), not {source!r:.80}"
            )
        self.follow = bool(getattr(source, "follow", False))
        self._source = source
        self._file_source = source if _has_builtin_methods(source) else None
        self._splits: dict[int, Any] = {}

    @property
    def is_thread_safe(self) -> bool:
        return self._file_source is not None

    def list_entries(self) -> list[ListingEntry]:
        """List the source. Entries of earlier listings can still be opened afterwards."""
        if isinstance(self._file_source, FileSource):
            splits: list[Any] = self._file_source.list_files()
            entries = [self._file_source.make_entry(file) for file in splits]
        else:
            splits = list(self._source.list_splits())
            entries = [self._make_entry(split) for split in splits]
        if len(entries) > MAX_ENTRY_COUNT:
            raise DataError(
                f"the source has {len(entries):,} files or splits, and the limit is "
                f"{MAX_ENTRY_COUNT:,}: merge them, or read a part in each loop"
            )
        listed: dict[int, Any] = {}
        for entry, split in zip(entries, splits, strict=True):
            if entry.entry_id in listed:
                raise DataError(f"list_splits() returned {_describe_split(split)} twice")
            listed[entry.entry_id] = split
        self._splits |= listed
        return entries

    def compute_digest(self, entries: Sequence[ListingEntry]) -> int:
        """Return a hash that is equal for the same source in every worker, even while it grows."""
        if isinstance(self._source, FileSource):
            identity = repr(self._source.urls)
        else:
            identity = repr([] if self.follow else sorted(entry.entry_id for entry in entries))
        return xxhash.xxh3_64_intdigest(f"{type(self._source).__name__} {identity}".encode())

    def require_entries(self, entries: list[ListingEntry]) -> None:
        """List the source again if `entries`, which other workers listed, has unknown ones."""
        # Hosts can disagree for a while on whether a followed file exists or is complete.
        deadline = time.monotonic() + (_FOLLOW_TIMEOUT_SECONDS if self.follow else 0)
        for attempt_index in itertools.count():
            if all(entry.entry_id in self._splits for entry in entries):
                return
            if attempt_index and time.monotonic() > deadline:
                raise MismatchError(
                    "job.read_batches: another worker's source has a file or split that this "
                    "worker's lacks. All workers need the same source, at the same paths"
                )
            time.sleep(min(attempt_index, 1) * _RETRY_DELAY_SECONDS)
            self.list_entries()

    def open_entry(self, entry: ListingEntry) -> list[Segment]:
        split = self._splits[entry.entry_id]
        if isinstance(self._file_source, FileSource):
            if split.fingerprint != entry.fingerprint:
                raise self.make_changed_error([entry.entry_id])
            return self._file_source.open_file(split)
        return [Segment(lambda start_row: self._read_split(split, start_row))]

    def describe_entries(self, entry_ids: list[int]) -> str:
        names = [_describe_split(self._splits[key]) for key in entry_ids[:_MAX_NAMED_ENTRY_COUNT]]
        omitted_count = len(entry_ids) - len(names)
        return ", ".join(names) + (f" and {omitted_count:,} more" if omitted_count else "")

    def make_changed_error(self, entry_ids: list[int]) -> MismatchError:
        return MismatchError(
            f"job.read_batches: the size or content of {self.describe_entries(entry_ids)} has "
            "changed since this job started to train it. Restore it, remove it, or rename it to "
            "train it as a new file; --init-from starts a job with a new data position"
        )

    def _make_entry(self, split: Any) -> ListingEntry:
        fingerprint, size_bytes = 0, 1
        if isinstance(split, FileSplit):
            identity, fingerprint = f"{split.file.url} {split.index}", split.file.fingerprint
        else:
            # Two classes may both number their splits from 0.
            identity = f"{type(self._source).__name__} {serialize_split(split)}"
            if (file_size := _get_local_file_size(split)) is not None:
                fingerprint, size_bytes = compute_fingerprint(file_size), max(1, file_size)
        entry_id = xxhash.xxh3_64_intdigest(os.fsencode(identity))
        return ListingEntry(entry_id, fingerprint, size_bytes, is_divisible=False)

    def _read_split(self, split: Any, start_row: int) -> Iterator[pa.RecordBatch]:
        try:
            yield from iter_record_batches(self._source.read_split(split, start_row))
        except Exception as error:
            error.add_note(f"in read_split({_describe_split(split)}, start_row={start_row})")
            raise


def _has_builtin_methods(source: DataSource) -> bool:
    """Whether whole files may be leased. Otherwise the overriding methods must be called."""
    return isinstance(source, FileSource) and all(
        getattr(getattr(source, name), "__func__", None) is getattr(FileSource, name)
        for name in ("list_splits", "read_split")
    )


def _get_local_file_size(split: Any) -> int | None:
    if not isinstance(split, str | os.PathLike):
        return None
    try:
        status = os.stat(split)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _describe_split(split: Any) -> str:
    return (
        str(split) if isinstance(split, DataFile | FileSplit | os.PathLike) else f"{split!r:.300}"
    )
