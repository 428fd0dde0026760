"""Reusable memory for arrays, which servers on the same host can map.

Segments are anonymous memory files. They have no name, so a killed job leaves none behind, and
they do not count against a container's small /dev/shm. A server opens them through /proc, which
the kernel allows only to the same user.

An array's location is `segment index << 40 | byte offset`.
"""

import fcntl
import mmap
import os
import secrets
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.memory_file import (
    F_ADD_SEALS,
    F_GET_SEALS,
    F_SEAL_SHRINK,
    MEMORY_FILE_NAME,
    create_memory_file,
    map_shared,
)

INLINE = -1
"""The location of an array that is sent with its message, and is not in shared memory."""

MAX_INLINE_BYTES = 8 << 10
"""Up to this size, copying an array into the message is cheaper than sharing it."""

_FIRST_SEGMENT_BYTES = 64 << 20
_OFFSET_BITS = 40
_MAX_SEGMENTS = 256
_NONCE_BYTES = 16


class _Allocation(weakref.ref):
    __slots__ = ("array_id", "location", "size_bytes")
    array_id: int
    location: int
    size_bytes: int


class Arena:
    """Allocates arrays, and reclaims an array's memory when its last view is freed. Thread-safe.

    Block sizes are powers of two. Untouched pages cost nothing, so the rounding wastes address
    space only. Without `reuse_pages`, the pages of a reclaimed block are returned to the system.
    """

    def __init__(self, shareable: bool, reuse_pages: bool = True) -> None:
        self.is_shareable = shareable and sys.platform == "linux"
        self.segments: list[pb.SharedMemorySegment] = []
        self._reuse_pages = reuse_pages
        self._mappings: list[mmap.mmap] = []
        self._descriptor_finalizers: list[weakref.finalize] = []
        self._next_offset = 0
        """In the last segment."""
        self._free_locations_per_size: defaultdict[int, list[int]] = defaultdict(list)
        self._allocation_per_array_id: dict[int, _Allocation] = {}
        self._released_allocations: deque[_Allocation] = deque()
        self._lock = threading.Lock()
        try:
            self._add_segment(_FIRST_SEGMENT_BYTES)
        except OSError:  # A sandbox may forbid memory files.
            self.is_shareable = False
            self._add_segment(_FIRST_SEGMENT_BYTES)

    def allocate_array(self, length: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Return an uninitialized flat array."""
        size_bytes = length * np.dtype(dtype).itemsize
        if size_bytes <= MAX_INLINE_BYTES:
            return np.empty(length, dtype)
        size_bytes = 1 << (size_bytes - 1).bit_length()
        with self._lock:
            location = self._reserve_block(size_bytes)
            segment_index, offset = divmod(location, 1 << _OFFSET_BITS)
            array = np.frombuffer(self._mappings[segment_index], dtype, length, offset)
            # The garbage collector may run while the lock is held, so the callback only queues.
            allocation = _Allocation(array, self._released_allocations.append)
            allocation.array_id, allocation.location = id(array), location
            allocation.size_bytes = size_bytes
            self._allocation_per_array_id[id(array)] = allocation
        return array

    def get_location(self, array: np.ndarray) -> int:
        """The location of a contiguous array or view from this arena, or else `INLINE`."""
        base = array.base if isinstance(array.base, np.ndarray) else array
        allocation = self._allocation_per_array_id.get(id(base))
        if allocation is None or allocation() is not base:
            return INLINE
        if array.nbytes == base.nbytes:
            return allocation.location
        return allocation.location + array.ctypes.data - base.ctypes.data

    def close(self) -> None:
        """Free each segment once no array refers to it. Nothing may be allocated afterwards."""
        self._mappings.clear()
        for finalizer in self._descriptor_finalizers:
            finalizer()

    def _reserve_block(self, size_bytes: int) -> int:
        while self._released_allocations:
            self._reclaim_block(self._released_allocations.popleft())
        if free_locations := self._free_locations_per_size[size_bytes]:
            return free_locations.pop()
        size_bytes = max(size_bytes, mmap.PAGESIZE)
        if self._next_offset + size_bytes > len(self._mappings[-1]):
            self._add_segment(max(size_bytes, sum(map(len, self._mappings)) // 2))
        self._next_offset += size_bytes
        return (len(self._mappings) - 1 << _OFFSET_BITS) + self._next_offset - size_bytes

    def _reclaim_block(self, allocation: _Allocation) -> None:
        if self._allocation_per_array_id.get(allocation.array_id) is allocation:
            del self._allocation_per_array_id[allocation.array_id]
        self._free_locations_per_size[allocation.size_bytes].append(allocation.location)
        if not self._reuse_pages:
            segment_index, offset = divmod(allocation.location, 1 << _OFFSET_BITS)
            advice = mmap.MADV_REMOVE if self.is_shareable else mmap.MADV_DONTNEED
            size_bytes = max(allocation.size_bytes, mmap.PAGESIZE)
            self._mappings[segment_index].madvise(advice, offset, size_bytes)

    def _add_segment(self, size_bytes: int) -> None:
        self._next_offset = mmap.PAGESIZE  # The first page holds the nonce.
        size_bytes += mmap.PAGESIZE
        if not self.is_shareable:
            self._mappings.append(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))
            return
        descriptor = create_memory_file()
        finalizer = weakref.finalize(self, os.close, descriptor)
        finalizer.atexit = False
        self._descriptor_finalizers.append(finalizer)
        os.ftruncate(descriptor, size_bytes)
        fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)
        mapping = mmap.mmap(descriptor, size_bytes)
        mapping[:_NONCE_BYTES] = nonce = secrets.token_bytes(_NONCE_BYTES)
        self._mappings.append(mapping)
        self.segments.append(
            pb.SharedMemorySegment(pid=os.getpid(), file_descriptor=descriptor, nonce=nonce)
        )


class MappedArena:
    """A server's view of one worker's arena."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def map_segments(self, segments: Iterable[pb.SharedMemorySegment]) -> None:
        """Raises ValueError unless each segment's nonce proves that it is the worker's."""
        for segment in segments:
            if len(self._mappings) >= _MAX_SEGMENTS:
                raise ValueError(f"a worker may share at most {_MAX_SEGMENTS} segments")
            try:
                self._mappings.append(_map_segment(segment))
            except OSError as error:
                raise ValueError(f"cannot map the worker's memory: {error.strerror}") from None

    def get_array(self, location: int, length: int, dtype: DTypeLike) -> np.ndarray:
        segment_index, offset = divmod(location, 1 << _OFFSET_BITS)
        if not 0 <= segment_index < len(self._mappings) or offset % np.dtype(dtype).itemsize:
            raise ValueError(
                f"malformed message: array location {location} is outside shared memory "
                "or misaligned"
            )
        return np.frombuffer(self._mappings[segment_index], dtype, length, offset)


def _map_segment(segment: pb.SharedMemorySegment) -> mmap.mmap:
    path = Path(f"/proc/{segment.pid}/fd/{segment.file_descriptor}")
    if str(path.readlink()) != f"/memfd:{MEMORY_FILE_NAME} (deleted)":
        raise ValueError("the worker's memory is not on this host")
    with path.open("r+b", buffering=0) as file:
        # If the file shrank while mapped, a read would kill the server with SIGBUS.
        is_sealed = fcntl.fcntl(file, F_GET_SEALS) & F_SEAL_SHRINK
        if not is_sealed or file.read(_NONCE_BYTES) != segment.nonce:
            raise ValueError("the worker's memory is not on this host")
        return map_shared(file.fileno())
