"""File operations on a run directory that tolerate a concurrent reader or a crash."""

import mmap
import os
from bisect import bisect_right
from pathlib import Path
from typing import Any

from psstrategy.atomic_file import replace_atomically
from psstrategy.runs import layout

_ARCHIVE_PREFIX = "previous-"


class RecordDirectory:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, name: str) -> Path:
        return layout.get_file_path(self._directory / layout.PREFIX, name)

    def create_empty_record(self) -> None:
        """Archive any existing record in the next unused `previous-N`, and write the headers."""
        self._directory.mkdir(parents=True, exist_ok=True)
        if any(self.get_path(name).exists() for name in layout.FILES):
            archive = (
                self._directory
                / f"{_ARCHIVE_PREFIX}{max(self._list_archive_numbers(), default=0) + 1}"
            )
            archive.mkdir()
            self._move_to(RecordDirectory(archive))
        for name in layout.FILES:
            if name != layout.PARAMETERS:
                self.replace(name, layout.format_header(name))

    def find_latest_archive(self) -> "RecordDirectory | None":
        """Return the latest archived record that has steps. A failed start has none."""
        for number in sorted(self._list_archive_numbers(), reverse=True):
            archive = RecordDirectory(self._directory / f"{_ARCHIVE_PREFIX}{number}")
            if (
                all(archive.get_path(name).exists() for name in layout.FILES)
                and archive.read_last_step()
            ):
                return archive
        return None

    def restore_archive(self, archive: "RecordDirectory") -> None:
        """Make `archive` the current record, without any line that a crash left incomplete."""
        events = self.get_path(layout.EVENTS).read_text(encoding="utf-8")
        archive._move_to(self)
        if not any(archive._directory.iterdir()):
            archive._directory.rmdir()
        for name in layout.FILES:
            if name != layout.PARAMETERS and self.get_path(name).stat().st_size:
                with self._map_file(name) as text:
                    end = text.rfind(b"\n") + 1
                os.truncate(self.get_path(name), end)
        self.append(layout.EVENTS, events)

    def append(self, name: str, text: str) -> None:
        if text:
            with self.get_path(name).open("a", encoding="utf-8") as file:
                file.write(text)

    def replace(self, name: str, text: str) -> None:
        with replace_atomically(self.get_path(name)) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def read_last_step(self) -> dict[str, float]:
        """Return the last complete row of the steps file, or an empty dict."""
        if self.get_path(layout.STEPS).stat().st_size <= len(layout.format_header(layout.STEPS)):
            return {}
        with self._map_file(layout.STEPS) as text:
            end = text.rfind(b"\n")
            start = text.rfind(b"\n", 0, end) + 1
            cells = text[start:end].split(b"\t") if start else []
        return dict(zip(layout.COLUMNS[layout.STEPS], map(float, cells), strict=False))

    def read_columns(self, name: str, *columns: str) -> dict[str, Any]:
        """Return numeric `columns` of a non-empty table as arrays, without importing pandas."""
        import numpy as np

        indices = [layout.COLUMNS[name].index(column) for column in columns]
        table = np.loadtxt(
            self.get_path(name), delimiter="\t", skiprows=1, usecols=indices, ndmin=2
        )
        return dict(zip(columns, table.T, strict=True))

    def truncate_after_step(self, step: int) -> None:
        for name in (layout.LOSS, layout.STEPS):
            os.truncate(self.get_path(name), self._find_step_end_offset(name, step))

    def _find_step_end_offset(self, name: str, step: int) -> int:
        """Bisect over byte offsets: a long job's file is too large to read during a recovery."""
        with self._map_file(name) as text:

            def get_step_at(offset: int) -> int:
                start = text.rfind(b"\n", 0, offset) + 1
                return int(text[start : text.find(b"\t", start)]) if start else -1

            return bisect_right(range(len(text)), step, key=get_step_at)

    def _map_file(self, name: str) -> mmap.mmap:
        with self.get_path(name).open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _list_archive_numbers(self) -> list[int]:
        suffixes = (
            path.name.removeprefix(_ARCHIVE_PREFIX)
            for path in self._directory.glob(f"{_ARCHIVE_PREFIX}*")
        )
        return [int(suffix) for suffix in suffixes if suffix.isdecimal()]

    def _move_to(self, destination: "RecordDirectory") -> None:
        for name in layout.FILES:
            if self.get_path(name).exists():
                self.get_path(name).replace(destination.get_path(name))
