"""Lists and reads the files under one fsspec URL, with the retries and redaction of checkpoints."""

import datetime
import os
from collections.abc import Callable, Iterator
from stat import S_ISDIR
from typing import Any, NamedTuple

from psstrategy.checkpoint.storage import Storage, StorageError

_TIMEOUT_SECONDS = 60.0


class FileStatus(NamedTuple):
    size_bytes: int
    modified_time: float | None
    etag: str = ""


class DataStorage(Storage):
    """Paths are complete paths of the file system. Failures are `OSError`s that name the path."""

    def __init__(self, url: str) -> None:
        super().__init__(url, _TIMEOUT_SECONDS)
        self.pattern: str = os.path.normpath(self._root) if self.is_local else self._root
        """The path in the URL, which may contain wildcards."""
        # The prefix that `_strip_protocol` has removed, and the outer layers of a chained URL.
        protocols = self._file_system.protocol
        protocol = protocols if isinstance(protocols, str) else protocols[0]
        self._url_prefix = "" if self.is_local or "://" in self._root else f"{protocol}://"
        self._url_suffix = "" if self.is_local else "".join(self._url.partition("::")[1:])

    @property
    def has_atomic_writes(self) -> bool:
        return self._is_object_store

    def get_full_path(self, path: str = "") -> str:
        return path

    def get_url(self, path: str) -> str:
        """Return the identity of `path`, which may contain secrets."""
        return f"{self._url_prefix}{path}{self._url_suffix}"

    def get_file_status(self, path: str) -> FileStatus | None:
        """Return None for a directory."""
        if self.is_local:
            status = self._run("read", path, lambda: os.stat(path))  # noqa: PTH116
            return None if S_ISDIR(status.st_mode) else FileStatus(status.st_size, status.st_mtime)
        info = self._call("read", "info", path)
        return None if info["type"] == "directory" else _parse_info(info)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if not self.is_local:
            return self._call(
                "read", "cat_file", path, size_hint=stop - start, start=start, end=stop
            )

        def read_local_range() -> bytes:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return os.pread(descriptor, stop - start, start)
            finally:
                os.close(descriptor)

        return self._run("read", path, read_local_range)

    def find_files(
        self, root: str, should_visit: Callable[[str], bool]
    ) -> Iterator[tuple[str, FileStatus]]:
        """Yield at least the files below `root` whose directories pass `should_visit`.

        fsspec's `glob` and `walk` treat a directory that cannot be listed as empty, and do not
        follow links. Either would silently omit rows.
        """
        if self._is_object_store:
            infos = self._call("list", "find", root, detail=True)
            for path, info in infos.items():
                if info["type"] == "file" and not path.endswith("/"):
                    yield path, _parse_info(info)
            return
        directories = [root]
        while directories:
            directory = directories.pop()
            try:
                children = self._list_children(directory)
            except FileNotFoundError:
                continue
            for path, status in children:
                if status:
                    yield path, status
                elif path != directory and should_visit(path):
                    directories.append(path)

    def _list_children(self, directory: str) -> list[tuple[str, FileStatus | None]]:
        if self.is_local:
            return self._run("list", directory, lambda: list(_scan_local_directory(directory)))
        return [
            (info["name"].rstrip("/"), None if info["type"] == "directory" else _parse_info(info))
            for info in self._call("list", "ls", directory, detail=True)
        ]

    def _call(self, verb: str, method_name: str, path: str, **kwargs: Any) -> Any:
        try:
            return self._call_file_system(verb, method_name, path, **kwargs)
        except StorageError as error:
            raise _to_os_error(error) from None

    def _run(self, verb: str, path: str, operation: Callable[[], Any]) -> Any:
        try:
            return self._run_operation(verb, path, operation)
        except StorageError as error:
            raise _to_os_error(error) from None


def _to_os_error(error: StorageError) -> OSError:
    return (FileNotFoundError if isinstance(error, FileNotFoundError) else OSError)(str(error))


def _scan_local_directory(directory: str) -> Iterator[tuple[str, FileStatus | None]]:
    with os.scandir(directory) as children:
        for child in children:
            if child.is_dir():
                # A link to an ancestor would list every file again, under another path.
                target = os.path.realpath(child.path) + "/" if child.is_symlink() else None
                if not (target and f"{os.path.realpath(directory)}/".startswith(target)):
                    yield child.path, None
                continue
            try:
                status = child.stat()
            except FileNotFoundError:
                if not child.is_symlink():
                    continue  # It was renamed or deleted during the scan.
                status = child.stat(follow_symlinks=False)  # Reading it will name it.
            yield child.path, FileStatus(status.st_size, status.st_mtime)


def _parse_info(info: dict[str, Any]) -> FileStatus:
    if info["size"] is None:
        raise OSError("a data file must have a known size, but its server reports none")
    modified_time = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
    if isinstance(modified_time, datetime.datetime):
        modified_time = modified_time.timestamp()
    return FileStatus(
        info["size"],
        modified_time if isinstance(modified_time, int | float) else None,
        str(info.get("ETag") or info.get("etag") or "").strip('"'),
    )
