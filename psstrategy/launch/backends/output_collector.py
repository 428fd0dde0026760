"""Copies the files that workers write in a remote copy of the working directory to the original."""

import contextlib
import filecmp
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from psstrategy.atomic_file import replace_atomically

FileVersions = dict[str, tuple[int, int]]
"""The size and modification time of each file, by relative path."""


def list_file_versions(directory: Path) -> FileVersions:
    versions = {}
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        for path in (Path(parent, name) for name in file_names):
            with contextlib.suppress(FileNotFoundError):  # Another worker may have deleted it.
                if path.is_file():
                    stat = path.stat()
                    versions[str(path.relative_to(directory))] = stat.st_size, stat.st_mtime_ns
    return versions


class OutputCollector:
    """Thread-safe. The workers of one node share a copy, so each version is transferred once.

    A worker sees neither other nodes' outputs nor the files that were not shipped, and may have
    meant to append to them. So a file that an output replaces is kept in `backup_directory`.
    """

    def __init__(self, working_directory: Path, backup_directory: Path) -> None:
        self._working_directory, self._backup_directory = working_directory, backup_directory
        self._copied_versions: dict[tuple[str, str], tuple[int, int]] = {}  # By node and path.
        self._lock = threading.Lock()

    def collect_outputs(
        self,
        node: str,
        initial_versions: FileVersions,
        list_versions: Callable[[], FileVersions],
        read_chunks: Callable[[str], Iterable[bytes]],
    ) -> None:
        """Copy the files on `node` that differ from `initial_versions`."""
        with self._lock:
            for relative_path, version in list_versions().items():
                key = node, relative_path
                if version in (initial_versions.get(relative_path), self._copied_versions.get(key)):
                    continue
                # A worker that is still running may delete its temporary file after the listing.
                with contextlib.suppress(FileNotFoundError):
                    self._copy_file(relative_path, read_chunks(relative_path))
                    self._copied_versions[key] = version

    def _copy_file(self, relative_path: str, chunks: Iterable[bytes]) -> None:
        path = (self._working_directory / relative_path).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            with temporary_path.open("wb") as file:
                file.writelines(chunks)
            if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False):
                self._back_up_file(path, relative_path)

    def _back_up_file(self, path: Path, relative_path: str) -> None:
        directory = self._backup_directory
        candidates = (directory / f"{relative_path}.{number}" for number in itertools.count(1))
        backup_path = next(candidate for candidate in candidates if not candidate.exists())
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, backup_path)
