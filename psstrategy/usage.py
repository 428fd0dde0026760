"""The cores and memory that this process uses and may use.

This file imports only the standard library, because the launch agent runs it by path.
"""

import contextlib
import functools
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS_DIRECTORY = Path("/proc/self")
_MIN_UNLIMITED_BYTES = 2**62  # Cgroup v1 reports "no limit" as a number near 2**63.


class MemoryBudget(NamedTuple):
    limit_bytes: int
    used_bytes: int  # Anonymous and shared memory. The page cache is reclaimable.


def get_peak_memory_bytes() -> int:
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else max_rss * 1024


@functools.cache
def count_usable_cores() -> int:
    """The size of the affinity mask, capped by the CPU quota of every enclosing cgroup."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([core_count, *map(math.ceil, read_cgroup_cpu_quotas())])


def read_cgroup_cpu_quotas() -> list[float]:
    """The quota, in cores, of each enclosing cgroup that has one."""
    quotas = []
    for version, directory in _iter_cgroups("cpu"):
        file_names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError):  # The controller may be disabled at this level.
            quota, period = " ".join((directory / name).read_text() for name in file_names).split()
            if quota.isdecimal():  # No quota is "max" in v2 and -1 in v1.
                quotas.append(int(quota) / int(period))
    return quotas


def read_cgroup_memory_budgets() -> list[MemoryBudget]:
    """The limit and usage of each enclosing cgroup that has a memory limit, innermost first."""
    budgets = []
    for version, directory in _iter_cgroups("memory"):
        with contextlib.suppress(OSError):  # The controller may be disabled at this level.
            if budget := _read_memory_budget(version, directory):
                budgets.append(budget)
    return budgets


def _read_memory_budget(version: int, directory: Path) -> MemoryBudget | None:
    limit = (directory / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text()
    if limit.strip() == "max":
        return None
    lines = (directory / "memory.stat").read_text().splitlines()
    statistics = {key: int(value) for key, value in map(str.split, lines)}
    # In v1, this key also covers the ancestors that a container's mount does not show.
    limit_bytes = min(int(limit), statistics.get("hierarchical_memory_limit", int(limit)))
    if limit_bytes >= _MIN_UNLIMITED_BYTES:
        return None
    usage_keys = ("anon", "shmem") if version == 2 else ("total_rss", "total_shmem")
    return MemoryBudget(limit_bytes, sum(statistics.get(key, 0) for key in usage_keys))


def _iter_cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and directory of this process's cgroup, then of each visible ancestor."""
    for line in _read_process_file("cgroup"):
        _, controllers, cgroup_path = line.split(":", 2)
        version = 1 if controllers else 2
        if version == 1 and controller not in controllers.split(","):
            continue
        mounts = list(_iter_cgroup_mounts(version, controller))
        for mount_root, mount_point in mounts:
            path = PurePosixPath(cgroup_path)
            if path.is_relative_to(mount_root) and ".." not in path.parts:
                relative_path = path.relative_to(mount_root)
                for ancestor in (relative_path, *relative_path.parents):
                    yield version, mount_point / ancestor
                break
        else:
            # The paths do not match if the hierarchy was mounted in another cgroup namespace.
            yield from ((version, mount_point) for _, mount_point in mounts[:1])


def _iter_cgroup_mounts(version: int, controller: str) -> Iterator[tuple[str, Path]]:
    """Yield the root within the hierarchy and the mount point of each matching mount."""
    for line in _read_process_file("mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem_type, *_, options = filesystem_fields.split(" ")
        is_v1_match = filesystem_type == "cgroup" and controller in options.split(",")
        if is_v1_match if version == 1 else filesystem_type == "cgroup2":
            mount_root, mount_point = map(_unescape_octal, mount_fields.split(" ")[3:5])
            yield mount_root, Path(mount_point)


def _unescape_octal(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _read_process_file(name: str) -> list[str]:
    """The lines of a file in /proc/self. Only Linux has these files."""
    try:
        return [
            os.fsdecode(line)
            for line in (_PROCESS_DIRECTORY / name).read_bytes().split(b"\n")
            if line
        ]
    except OSError:
        return []
