"""One version of a listed file."""

import io
from dataclasses import dataclass, field
from typing import Any

import xxhash

from psstrategy.consistency.splits.spec import FINGERPRINT_BITS
from psstrategy.data.files.storage import DataStorage, FileStatus
from psstrategy.data.source import DataError


def compute_fingerprint(size_bytes: int, content_sample: bytes = b"") -> int:
    """The modification time is left out, because copying a data set changes it."""
    return xxhash.xxh3_64_intdigest(content_sample, seed=size_bytes) >> (64 - FINGERPRINT_BITS)


@dataclass(slots=True, repr=False, unsafe_hash=True)
class DataFile:
    storage: DataStorage = field(compare=False)
    path: str
    status: FileStatus
    root_length: int = field(compare=False)
    """The length of the part of `path` that the user wrote without wildcards."""
    fingerprint: int = field(default=0, compare=False)

    def __repr__(self) -> str:
        return self.storage.format_path(self.path)

    @property
    def url(self) -> str:
        return self.storage.get_url(self.path)

    @property
    def size_bytes(self) -> int:
        return self.status.size_bytes

    def read_range(self, start: int, stop: int) -> bytes:
        start, stop = max(0, start), min(stop, self.size_bytes)
        content = self.storage.read_range(self.path, start, stop)
        if len(content) < stop - start:
            raise self.make_changed_error()
        return content

    def make_changed_error(self) -> DataError:
        return DataError(
            f"{self} changed while it was being read: write each file under a temporary name, "
            "such as NAME.tmp, and rename it when it is complete"
        )


class DataFileReader(io.RawIOBase):
    """A seekable file whose every read is a separate, retried request."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size_bytes)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size_bytes if size < 0 else self._offset + size
        content = self._file.read_range(self._offset, stop)
        self._offset += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
