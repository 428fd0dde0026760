"""The file operations that checkpoints need, with retries, on any fsspec URL.

An object store has no directories and no rename, and an upload is atomic. s3fs implements
`makedirs` and `rmdir` with bucket operations, and fsspec's `mv`, `rm` and `cat` expand globs, so
none of them is used on one.
"""

import copy
import functools
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from psstrategy.atomic_file import replace_atomically, sync_and_close, sync_path
from psstrategy.checkpoint.redaction import redact_secrets, redact_url
from psstrategy.checkpoint.transient_errors import is_transient_error
from psstrategy.errors import CheckpointError
from psstrategy.retry import RetryPolicy, call_with_retries

Url = str | os.PathLike[str]
Buffers = Sequence[bytes | memoryview]
T = TypeVar("T")

READER_TIMEOUT_SECONDS = 30.0
"""The timeout outside a job, where there is no `rpc_deadline`."""
CLEANUP_TIMEOUT_SECONDS = 5.0
"""The timeout of operations whose failure is ignored."""

_OBJECT_STORE_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az", "oss", "oci", "tos", "lakefs", "memory"}
# A local cache would return stale content for files that other processes write.
_CACHE_LAYER_PATTERN = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
_MIN_REQUEST_TIMEOUT_SECONDS = 1.0
_MIN_BYTES_PER_SECOND = 1 << 20  # A request's timeout grows with its size at this rate.
_READ_CHUNK_BYTES = 512 << 10  # Small enough to be hashed while it is in the CPU cache.


class StorageError(CheckpointError):
    """A file operation failed permanently or, if `is_transient`, until its timeout."""

    error_number: int | None = None
    is_transient = False


class MissingFileError(StorageError, FileNotFoundError):
    """A file, or its directory or bucket, does not exist."""


class Entry(NamedTuple):
    size_bytes: int
    is_regular_file: bool
    is_link: bool


class Storage:
    """A root directory. Paths are relative to it and use forward slashes. Thread-safe.

    Each operation retries transient errors for `timeout_seconds`, then raises `StorageError`.
    """

    def __init__(self, url: Url, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._url = _CACHE_LAYER_PATTERN.sub("", os.fspath(url))
        if not self._url.strip():
            raise ValueError("the checkpoint path is empty: pass a directory or a URL")
        try:
            self._file_system, self._root = fsspec.url_to_fs(self._url)
            protocols = self._file_system.protocol
            self._is_object_store = not _OBJECT_STORE_PROTOCOLS.isdisjoint(
                [protocols] if isinstance(protocols, str) else protocols
            )
            if self._is_object_store:  # Invalidation alone would race with other threads.
                self._file_system, _ = fsspec.url_to_fs(self._url, use_listings_cache=False)
        except Exception as error:
            error_type = ValueError if isinstance(error, ValueError) else StorageError
            message = f"cannot open {redact_url(self._url)}: {error}"
            raise error_type(redact_secrets(message, self._url)) from None
        self.is_local = isinstance(self._file_system, LocalFileSystem)

    def with_timeout(self, timeout_seconds: float) -> "Storage":
        """Return a view whose timeout is at most `timeout_seconds`."""
        view = copy.copy(self)
        view.timeout_seconds = min(self.timeout_seconds, timeout_seconds)
        return view

    def split_root(self) -> tuple["Storage", str]:
        """Return the parent directory, and the name of the root in it. Follows symbolic links."""
        parent = copy.copy(self)
        root = os.path.realpath(self._root) if self.is_local else self._root.rstrip("/")
        parent._root, name = posixpath.split(root)
        return parent, name

    def get_subdirectory(self, path: str) -> "Storage":
        subdirectory = copy.copy(self)
        subdirectory._root = self.get_full_path(path)
        return subdirectory

    def get_full_path(self, path: str = "") -> str:
        return posixpath.join(self._root, path) if path else self._root

    def format_path(self, path: str = "") -> str:
        """Return `path` for display, without the secrets of the URL."""
        full_path = self.get_full_path(path)
        if not self.is_local:
            full_path = self._file_system.unstrip_protocol(full_path)
        return redact_secrets(full_path, self._url)

    def list_directory(self, path: str = "") -> dict[str, Entry]:
        """Return the entries by name, or {} if `path` does not exist."""
        try:
            infos = self._call_file_system("list", "ls", path, detail=True)
        except MissingFileError:
            return {}
        entries = {}
        for info in infos:
            # Tools represent a directory in an object store by an empty object that ends in "/".
            is_regular_file = info["type"] == "file" and not info["name"].endswith("/")
            if info["name"].strip("/") != self.get_full_path(path).strip("/"):
                name = posixpath.basename(info["name"].rstrip("/"))
                entries[name] = Entry(info["size"], is_regular_file, info.get("islink", False))
            elif is_regular_file:
                raise StorageError(f"{self.format_path(path)} is a file, expected a directory")
        return entries

    def is_directory(self, path: str = "") -> bool:
        return self._call_file_system("list", "isdir", path)

    def get_size(self, path: str) -> int:
        return self._call_file_system("read", "size", path)

    def read_bytes(self, path: str, size_hint: int = 0) -> bytes:
        # Given `start`, s3fs reads with one request, so the result is one version of the object.
        return self._call_file_system("read", "cat_file", path, size_hint=size_hint, start=0)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        if start >= stop:  # An HTTP range cannot be empty.
            return b""
        return self._call_file_system(
            "read", "cat_file", path, size_hint=stop - start, start=start, end=stop
        )

    def read_with_checksum(self, path: str, buffer: memoryview) -> str:
        """Fill `buffer` from the file, and return the XXH3-64 of the bytes that were read."""
        if not self.is_local:
            content = memoryview(self.read_bytes(path, len(buffer)))[: len(buffer)]
            buffer[: len(content)] = content
            return xxhash.xxh3_64_hexdigest(content)

        def read_chunks() -> str:
            checksum = xxhash.xxh3_64()
            with Path(self.get_full_path(path)).open("rb") as file:
                for offset in range(0, len(buffer), _READ_CHUNK_BYTES):
                    chunk = buffer[offset : offset + _READ_CHUNK_BYTES]
                    checksum.update(chunk[: file.readinto(chunk)])
            return checksum.hexdigest()

        return self._run_operation("read", path, read_chunks)

    def create_directory(self, path: str = "") -> None:
        if not self._is_object_store:
            self._call_file_system("create", "makedirs", path, exist_ok=True)

    def sync_directory(self, path: str = "") -> None:
        """Make the directory's entries durable, which an fsync of its files does not."""
        if self.is_local:
            self._run_operation("sync", path, lambda: sync_path(Path(self.get_full_path(path))))

    def write_file(self, path: str, buffers: Buffers) -> Callable[[], None]:
        """Write the concatenated `buffers`. Call the result once to make the file durable."""
        if not self.is_local:
            self._upload_file(path, buffers)
            return lambda: None

        def write_buffers() -> int:
            with Path(self.get_full_path(path)).open("wb") as file:
                file.writelines(buffers)
                file.flush()
                return os.dup(file.fileno())

        sync_file = functools.partial(
            sync_and_close, self._run_operation("write", path, write_buffers)
        )
        # A failed fsync may drop the dirty pages, so a second one would prove nothing.
        return lambda: self._run_operation("write", path, sync_file, max_retries=0)

    def write_in_place(self, path: str, content: bytes) -> None:
        """Write a small file without fsync. An existing local file keeps its inode and blocks."""
        if not self.is_local:
            self._upload_file(path, [content])
            return

        def write_content() -> None:
            descriptor = os.open(self.get_full_path(path), os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.truncate()

        self._run_operation("write", path, write_content)

    def write_atomically(self, path: str, buffers: Buffers) -> None:
        """Write the concatenated `buffers` durably, so that no reader sees a partial file."""
        if self.is_local:
            self.stream_atomically(path, lambda: buffers)
        else:
            self._upload_atomically(path, lambda target: self._upload_file(target, buffers))

    def stream_atomically(
        self, path: str, iter_buffers: Callable[[], Iterable[bytes | memoryview]]
    ) -> None:
        """Like `write_atomically`, in bounded memory. A remote file is staged on the local disk."""

        def replace_local_file() -> None:
            with (
                replace_atomically(Path(self.get_full_path(path)), durable=True) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                file.writelines(iter_buffers())

        if self.is_local:
            self._run_operation("write", path, replace_local_file)
            return
        with tempfile.NamedTemporaryFile(prefix="psstrategy-") as file:
            file.writelines(iter_buffers())
            file.flush()
            self._upload_atomically(
                path,
                lambda target: self._call_file_system(
                    "write", "put_file", target, source=file.name, size_hint=file.tell()
                ),
            )

    def remove_file(self, path: str) -> None:
        with suppress(MissingFileError):
            self._call_file_system("remove", "rm_file", path)

    def remove_directory_if_empty(self, path: str) -> None:
        if not self._is_object_store:
            with suppress(StorageError):
                self._call_file_system("remove", "rmdir", path)

    def _upload_atomically(self, path: str, upload: Callable[[str], None]) -> None:
        if self._is_object_store or type(self._file_system).mv is fsspec.AbstractFileSystem.mv:
            upload(path)  # The default `mv` is a copy, not a rename.
            return
        partial_path = f"{path}.partial"
        try:
            upload(partial_path)
            self._call_file_system("rename", "mv", partial_path, self.get_full_path(path))
        except StorageError:
            with suppress(StorageError):
                self.with_timeout(CLEANUP_TIMEOUT_SECONDS).remove_file(partial_path)
            raise

    def _upload_file(self, path: str, buffers: Buffers) -> None:
        # A file from `open` would commit its partial content when an exception closes it.
        content = b"".join(buffers)
        self._call_file_system("write", "pipe_file", path, content, size_hint=len(content))

    def _call_file_system(
        self,
        verb: str,
        method_name: str,
        path: str,
        *args: Any,
        source: str | None = None,
        size_hint: int = 0,
        **kwargs: Any,
    ) -> Any:
        """`source` is a local path that precedes `path` in the method's arguments."""
        deadline = time.monotonic() + self.timeout_seconds

        def call_method() -> Any:
            if not self._is_object_store:
                self._file_system.invalidate_cache()
            elif self._file_system.async_impl:
                # Cancels the client's own retries, which can take minutes.
                remaining_seconds = max(deadline - time.monotonic(), _MIN_REQUEST_TIMEOUT_SECONDS)
                kwargs["timeout"] = remaining_seconds + size_hint / _MIN_BYTES_PER_SECOND
            method = getattr(self._file_system, method_name)
            return method(*filter(None, [source]), self.get_full_path(path), *args, **kwargs)

        return self._run_operation(verb, path, call_method)

    def _run_operation(
        self, verb: str, path: str, operation: Callable[[], T], max_retries: float = float("inf")
    ) -> T:
        policy = RetryPolicy(
            is_transient_error,
            delay_seconds=0.1,
            max_retries=max_retries,
            timeout_seconds=self.timeout_seconds,
            backoff_factor=2,
            max_delay_seconds=min(5.0, self.timeout_seconds / 10),
        )
        try:
            return call_with_retries(operation, policy)
        except CheckpointError:  # From a callback that reads another file.
            raise
        except Exception as error:  # Clients also raise their own types, such as for credentials.
            # The client's exception may quote the URL, so it is left out of tracebacks.
            raise self._translate_error(error, verb, path) from None

    def _translate_error(self, error: Exception, verb: str, path: str) -> StorageError:
        is_transient = is_transient_error(error)
        duration = f" within {self.timeout_seconds:g} s" if is_transient else ""
        reason = redact_secrets(f"{type(error).__name__}: {error}".removesuffix(": "), self._url)
        error_type = MissingFileError if isinstance(error, FileNotFoundError) else StorageError
        translated = error_type(f"cannot {verb} {self.format_path(path)}{duration}: {reason}")
        translated.error_number = getattr(error, "errno", None)
        translated.is_transient = is_transient
        return translated
