"""Expands files, directories and globs to the data files that they name."""

import logging
import posixpath
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from fsspec.utils import glob_translate

from psstrategy.data.files.data_file import DataFile
from psstrategy.data.files.storage import DataStorage, FileStatus

_logger = logging.getLogger("psstrategy")

_WILDCARD_PATTERN = re.compile(r"[*?\[]")
# What Spark, Hive, Flink, rsync, browsers and editors leave beside data or write before a rename.
_IGNORED_PATTERN = re.compile(
    r"/(\.|~\$|_(?![^/]*=[^/]*/))"
    r"|(\.(tmp|temp|crc|inprogress|part|partial|crdownload|swp|_COPYING_)|~|_\$folder\$)(/|$)",
    re.IGNORECASE,
)
_DIGITS_PATTERN = re.compile(r"[0-9]+")
_LISTING_THREAD_COUNT = 16


class FileLister:
    """`name_pattern` matches the paths that have one of the format's usual extensions."""

    def __init__(self, urls: list[str], name_pattern: re.Pattern[str], may_be_empty: bool) -> None:
        self._storages = [DataStorage(url) for url in urls]
        self._name_pattern, self._may_be_empty = name_pattern, may_be_empty
        self._has_warned = False

    def list_files(self) -> list[DataFile]:
        """Return each file once: in the order of the URLs, and within one in natural order."""
        if all(storage.is_local for storage in self._storages):
            listings = list(map(self._expand_pattern, self._storages))
        else:
            with ThreadPoolExecutor(_LISTING_THREAD_COUNT) as executor:
                listings = list(executor.map(self._expand_pattern, self._storages))
        return list({file.url: file for files in listings for file in files}.values())

    def _expand_pattern(self, storage: DataStorage) -> list[DataFile]:
        pattern = storage.pattern
        try:  # An existing path is literal, even if its name has brackets.
            status = None if "*" in pattern else storage.get_file_status(pattern)
            is_glob = "*" in pattern
        except FileNotFoundError:
            status, is_glob = None, True
        if status:
            return [DataFile(storage, pattern, status, len(posixpath.dirname(pattern)))]
        wildcard = _WILDCARD_PATTERN.search(pattern) if is_glob else None
        root = posixpath.dirname(pattern[: wildcard.start()]) if wildcard else pattern
        root_length = len(root.rstrip("/"))
        matches = _find_matches(storage, root, pattern[root_length:] if wildcard else "/**")
        statuses = self._select_format(storage, dict(matches))
        if not statuses and not self._may_be_empty:
            raise FileNotFoundError(f"no data file matches {storage.format_path(pattern)}")
        paths = sorted(statuses, key=_get_natural_sort_key)
        return [DataFile(storage, path, statuses[path], root_length) for path in paths]

    def _select_format(
        self, storage: DataStorage, statuses: dict[str, FileStatus]
    ) -> dict[str, FileStatus]:
        """If any file has one of the format's extensions, drop the others, such as a README."""
        selected = {path: s for path, s in statuses.items() if self._name_pattern.search(path)}
        if selected and len(selected) < len(statuses) and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "%d file(s) in %s have another extension than the data files and are not read, "
                "such as %s",
                len(statuses) - len(selected),
                storage.format_path(storage.pattern),
                storage.format_path(min(statuses.keys() - selected.keys())),
            )
        return selected or statuses


def _find_matches(
    storage: DataStorage, root: str, relative_pattern: str
) -> Iterator[tuple[str, FileStatus]]:
    """Yield the visible files that match, or that are in a matching directory."""
    root_length = len(root.rstrip("/"))
    parts = relative_pattern.strip("/").split("/")
    matchers = [_compile_glob(parts[: depth + 1]) for depth in range(len(parts))]
    fixed_depth = parts.index("**") if "**" in parts else len(parts)
    has_literal_ignored_name = _IGNORED_PATTERN.search(relative_pattern) is not None

    def is_visible(path: str) -> bool:
        return has_literal_ignored_name or not _IGNORED_PATTERN.search(path, root_length)

    def should_visit(directory: str) -> bool:
        relative_path = directory[root_length + 1 :]
        depth = relative_path.count("/")
        is_candidate = depth >= fixed_depth or matchers[depth](relative_path)
        return bool(is_candidate) and is_visible(f"{directory}/")

    for path, status in storage.find_files(root, should_visit):
        relative_path = path[root_length + 1 :] if root else path
        while relative_path and not matchers[-1](relative_path):
            relative_path = posixpath.dirname(relative_path)
        if relative_path and is_visible(path if root else f"/{path}"):
            yield path, status


def _compile_glob(parts: list[str]) -> Callable[[str], object]:
    return re.compile(glob_translate("/".join(parts))).match


def _get_natural_sort_key(path: str) -> tuple[str, str]:
    """Sort day=9 before day=10."""
    return _DIGITS_PATTERN.sub(lambda digits: digits[0].zfill(20), path), path
