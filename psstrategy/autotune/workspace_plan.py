"""Decide which of the user's files are copied for the trials, and which are only linked."""

import contextlib
import os
import stat
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from psstrategy.launch.run_directory import DEFAULT_PARENT_DIRECTORY

MAX_COPY_BYTES = 32 << 30
MAX_PATH_COUNT = 200_000

# Large directories that belong to tools, by name or by a file that they contain.
_TOOL_DIRECTORY_NAMES = {".git", ".hg", "node_modules", DEFAULT_PARENT_DIRECTORY}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass
class WorkspacePlan:
    """Every path is an absolute path of the user's file system."""

    directories: set[Path] = field(default_factory=set)
    copied_files: set[Path] = field(default_factory=set)
    shared_paths: set[Path] = field(default_factory=set)
    """Each becomes a symbolic link to the original."""
    target_per_link: dict[Path, Path] = field(default_factory=dict)
    """The user's symbolic links. Each points to the copy of its target."""


def is_within(path: Path, directories: Collection[Path]) -> bool:
    return any(ancestor in directories for ancestor in (path, *path.parents))


def plan_workspace(
    roots: Collection[Path],
    shared_paths: Collection[Path],
    excluded_paths: Collection[Path],
    free_bytes: int,
) -> WorkspacePlan:
    """Plan a copy of everything reachable from `roots`, or raise ValueError if it is too large.

    The other entries of each root's ancestors are linked, so that `..` paths still resolve.
    """
    plan, entry_points = WorkspacePlan(), set(roots)
    budget = _CopyBudget(min(MAX_COPY_BYTES, free_bytes // 2))
    queue = deque((root, root) for root in roots)
    visited_paths = set()
    while queue:
        # `group` is the path that an error message names: a root or one of its entries.
        path, group = queue.popleft()
        if path in visited_paths or not os.path.lexists(path):
            continue
        visited_paths.add(path)
        status, is_root = path.lstat(), path in roots
        if is_within(path, shared_paths):
            plan.shared_paths.add(path)
        elif stat.S_ISLNK(status.st_mode):
            plan.target_per_link[path] = target = Path(os.path.realpath(path))
            entry_points.add(target)
            queue.append((target, group))
        elif stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK | os.W_OK):
            plan.copied_files.add(path)
        elif stat.S_ISDIR(status.st_mode) and _should_copy_directory(path, is_root):
            plan.directories.add(path)
            children = (child for child in path.iterdir() if child not in excluded_paths)
            queue.extend(
                (child, child if path == group and is_root else group) for child in children
            )
        else:
            plan.shared_paths.add(path)
        budget.add_path(group, status.st_size if path in plan.copied_files else 0)
    for ancestor in {
        ancestor for path in entry_points for ancestor in path.parents
    } - plan.directories:
        plan.directories.add(ancestor)
        with contextlib.suppress(OSError):  # It may be unreadable, or absent for a broken link.
            plan.shared_paths.update(set(ancestor.iterdir()) - visited_paths - {*excluded_paths})
    plan.shared_paths -= plan.directories
    return plan


def _should_copy_directory(path: Path, is_root: bool) -> bool:
    if not os.access(path, os.R_OK | os.X_OK):
        return False
    is_environment = any((path / marker).exists() for marker in _ENVIRONMENT_MARKERS)
    return is_root or not (is_environment or path.name in _TOOL_DIRECTORY_NAMES)


class _CopyBudget:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._total_bytes = self._total_count = 0
        self._bytes_per_group: Counter[Path] = Counter()
        self._count_per_group: Counter[Path] = Counter()

    def add_path(self, group: Path, size_bytes: int) -> None:
        self._total_bytes += size_bytes
        self._total_count += 1
        self._bytes_per_group[group] += size_bytes
        self._count_per_group[group] += 1
        if self._total_bytes > self._max_bytes:
            raise self._make_error(f"{self._max_bytes / 2**30:.3g} GiB", self._bytes_per_group)
        if self._total_count > MAX_PATH_COUNT:
            raise self._make_error(f"{MAX_PATH_COUNT:,} files", self._count_per_group)

    @staticmethod
    def _make_error(limit: str, usage_per_group: Counter[Path]) -> ValueError:
        [(largest_group, _)] = usage_per_group.most_common(1)
        return ValueError(
            f"trials run on a copy of the script's files, which would exceed {limit}. The largest "
            f"part is {largest_group}: if the script only reads it, add it to "
            '"shared_paths" under "autotuning" in the tuner\'s config'
        )
