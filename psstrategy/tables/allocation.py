"""Allocation of the memory that holds tables."""

import contextlib
import mmap
import resource
from typing import Any

import numpy as np

HUGE_PAGE_BYTES = 1 << 21
_CACHE_LINE_BYTES = 64
_MIN_MMAP_BYTES = 1 << 16


def allocate_zeros(length: int, dtype: Any, *, start_with_small_pages: bool = False) -> np.ndarray:
    """An aligned array. A large one becomes resident only as it is written, and is unmapped later.

    With `start_with_small_pages`, the first `HUGE_PAGE_BYTES` are excluded from huge pages, so that
    writing a few elements does not make all those bytes resident.
    """
    size_bytes = length * np.dtype(dtype).itemsize
    if size_bytes < _MIN_MMAP_BYTES:
        buffer = np.zeros(size_bytes + _CACHE_LINE_BYTES, np.uint8)
        return _slice_aligned(buffer, size_bytes, _CACHE_LINE_BYTES).view(dtype)
    alignment = _get_alignment(size_bytes)
    try:
        mapping = mmap.mmap(-1, size_bytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size_bytes:,} bytes for a table") from error
    buffer = np.frombuffer(mapping, np.uint8)
    small_page_bytes = HUGE_PAGE_BYTES * start_with_small_pages
    huge_page_bytes = size_bytes - small_page_bytes
    if huge_page_bytes >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without transparent huge pages.
            offset = -buffer.ctypes.data % alignment
            if small_page_bytes:
                mapping.madvise(mmap.MADV_NOHUGEPAGE, offset, small_page_bytes)
            mapping.madvise(mmap.MADV_HUGEPAGE, offset + small_page_bytes, huge_page_bytes)
    return _slice_aligned(buffer, size_bytes, alignment).view(dtype)


def compute_mapped_bytes(size_bytes: int) -> int:
    """The address space that `allocate_zeros` takes for an array of `size_bytes`."""
    return size_bytes + _get_alignment(size_bytes)


def is_address_space_limited() -> bool:
    """Whether a resource limit applies to mapped memory, including pages that are not resident."""
    soft_limits = [
        resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ]
    return any(limit != resource.RLIM_INFINITY for limit in soft_limits)


def _get_alignment(size_bytes: int) -> int:
    return HUGE_PAGE_BYTES if size_bytes >= HUGE_PAGE_BYTES else _CACHE_LINE_BYTES


def _slice_aligned(buffer: np.ndarray, size_bytes: int, alignment: int) -> np.ndarray:
    offset = -buffer.ctypes.data % alignment
    return buffer[offset : offset + size_bytes]
