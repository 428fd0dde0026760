"""The disk cache of compiled kernels. The launcher queries it too, so this imports no NumPy.

The cache holds machine code, so it uses only directories and files that belong to this user or to
root and that no other user can modify. A failure to read or write it only causes a compilation.
"""

import contextlib
import functools
import os
import stat
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from psstrategy.atomic_file import replace_atomically
from psstrategy.kernels.runtime.cache_key import compute_cache_key, read_compiler_settings
from psstrategy.kernels.runtime.sources import find_kernel_modules


def find_cache_directory() -> Path | None:
    """The first trusted cache directory that is complete or writable, or None if there is none."""
    return _find_cache_directory(read_compiler_settings())


def read_kernel(name: str) -> bytes | None:
    """The kernel's object code, or None if its file is missing, untrusted or corrupt."""
    directory = find_cache_directory()
    return _read_kernel_file(directory, name) if directory else None


def write_kernel(name: str, object_code: bytes) -> None:
    if directory := find_cache_directory():
        with contextlib.suppress(OSError), replace_atomically(directory / f"{name}.z") as path:
            path.touch(mode=0o644, exist_ok=False)
            path.write_bytes(zlib.compress(object_code))


def is_compiled() -> bool:
    """Whether the cache holds valid object code for every kernel."""
    directory = find_cache_directory()
    return directory is not None and _is_complete(directory)


@functools.cache
def _find_cache_directory(compiler_settings: str) -> Path | None:
    name = f"kernels-{compute_cache_key(compiler_settings)}"
    for parent in _iter_parent_directories():
        with contextlib.suppress(OSError):
            directory = parent / name
            directory.mkdir(mode=0o755, exist_ok=True)
            if _is_trusted(directory.lstat()) and (
                _is_complete(directory) or _is_writable(directory)
            ):
                return directory
    return None


def _iter_parent_directories() -> Iterator[Path]:
    """Excludes the package directory: pip would leave it behind, and it would shadow an install."""
    base_directories = []
    if numba_cache_directory := os.environ.get("NUMBA_CACHE_DIR"):
        base_directories.append(Path(numba_cache_directory).absolute())
    with contextlib.suppress(RuntimeError):  # A container's user may have no home directory.
        user_cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        base_directories.append(Path(user_cache_directory).absolute())
    for base_directory in base_directories:
        if _create_parent(base_directory) and _create_parent(base_directory / "psstrategy"):
            yield base_directory / "psstrategy"
    with contextlib.suppress(OSError):  # There may be no writable temporary directory.
        directory = Path(tempfile.gettempdir()) / f"psstrategy-kernels-{os.geteuid()}"
        if _create_parent(directory):
            yield directory


def _create_parent(directory: Path) -> bool:
    """Create `directory` if it is missing, and return whether it may hold a cache directory.

    Group write access is allowed here, because a umask of 002 gives it to ~/.cache.
    """
    try:
        directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        link_status, status = directory.lstat(), directory.stat()
    except OSError:
        return False
    is_unprotected = status.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH
    return _has_trusted_owner(link_status) and _has_trusted_owner(status) and not is_unprotected


def _has_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0)


def _is_trusted(status: os.stat_result) -> bool:
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return _has_trusted_owner(status) and not is_shared and not stat.S_ISLNK(status.st_mode)


def _is_complete(directory: Path) -> bool:
    return all(_read_kernel_file(directory, name) for name in find_kernel_modules())


def _is_writable(directory: Path) -> bool:
    """Tries a write, because `os.access` does not detect a lack of inodes, blocks or quota."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(buffering=0, dir=directory) as file:
        return bool(file.write(b"\0"))
    return False


def _read_kernel_file(directory: Path, name: str) -> bytes | None:
    # Checking the open file, not its path, also covers a directory that was replaced meanwhile.
    with contextlib.suppress(OSError, zlib.error), (directory / f"{name}.z").open("rb") as file:
        if _is_trusted(os.fstat(file.fileno())):
            return zlib.decompress(file.read())
    return None
