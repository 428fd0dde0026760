"""The memory of a table's hash index: segments that double independently of each other."""

import mmap

import numpy as np

from psstrategy import kernels
from psstrategy.kernels.table_layout import (
    PAGE_TABLE,
    PROBE_WINDOW,
    SEGMENT_ADDRESS,
    SEGMENT_CAPACITY,
    SEGMENT_COUNT,
    SEGMENT_DIRECTORY,
    SEGMENT_FREE_CAPACITY,
)
from psstrategy.tables.allocation import allocate_zeros
from psstrategy.tables.partitioning import compute_id_hashes

_MAX_LOAD_FACTOR = 0.78
_MIN_SEGMENT_CAPACITY = 64


class HashIndex:
    """Owns the segments. Methods take the table's descriptor, which holds their directory."""

    def __init__(self, descriptor: np.ndarray) -> None:
        # All segments fill at the same rate. Capacities spread over a factor of two make them grow
        # at different times, which keeps pauses short and the bytes per row steady.
        self._segments = [
            _allocate_segment(round(_MIN_SEGMENT_CAPACITY * 2 ** (i / SEGMENT_COUNT)))
            for i in range(SEGMENT_COUNT)
        ]
        self.nbytes = sum(segment.nbytes for segment in self._segments)
        for fields, segment in zip(_get_directory(descriptor), self._segments, strict=True):
            _describe_segment(fields, segment, 0)

    def reserve_entries(self, descriptor: np.ndarray, entry_count: int) -> None:
        """Grow each segment to its share of `entry_count` entries, with one rehash."""
        for segment_index, segment in enumerate(self._segments):
            capacity = _compute_grown_capacity(len(segment), entry_count // SEGMENT_COUNT)
            if capacity > len(segment):
                self._resize_segment(descriptor, segment_index, capacity)

    def grow_segment(self, descriptor: np.ndarray, row_id: int) -> None:
        """Double the segment that `row_id` hashes to."""
        segment_index = int(_compute_segment_indices(np.array([row_id], np.int64))[0])
        self._resize_segment(descriptor, segment_index, 2 * len(self._segments[segment_index]))

    def compute_growth_bytes(self, descriptor: np.ndarray, new_ids: np.ndarray) -> int:
        """The size of the segments that inserting `new_ids` would allocate."""
        insert_counts = np.bincount(_compute_segment_indices(new_ids), minlength=SEGMENT_COUNT)
        excess_counts = insert_counts - _get_directory(descriptor)[:, SEGMENT_FREE_CAPACITY]
        growth_bytes = 0
        for segment_index in np.flatnonzero(excess_counts > 0):
            capacity = len(self._segments[segment_index])
            entry_count = _compute_max_entries(capacity) + excess_counts[segment_index]
            growth_bytes += 8 * _compute_grown_capacity(capacity, entry_count)
        return growth_bytes

    def bound_growth_bytes(self, id_count: int) -> int:
        """An upper bound on `compute_growth_bytes` for any `id_count` ids."""
        return 2 * (self.nbytes + int(8 * id_count / _MAX_LOAD_FACTOR))

    def scan_slots(self, start_key: int, stop_key: int) -> np.ndarray:
        """The slots of the ids whose scan keys are in `start_key:stop_key`."""
        slot_arrays = [np.empty(0, np.int64)]
        for segment_index in range(start_key >> 32, (stop_key - 1 >> 32) + 1):
            first_key = segment_index << 32
            start_tag, stop_tag = max(start_key - first_key, 0), min(stop_key - first_key, 1 << 32)
            slot_arrays.append(_scan_segment(self._segments[segment_index], start_tag, stop_tag))
        return np.concatenate(slot_arrays)

    def _resize_segment(self, descriptor: np.ndarray, segment_index: int, capacity: int) -> None:
        old_segment, new_segment = self._segments[segment_index], _allocate_segment(capacity)
        # A page that is read before it is written faults twice, and the second fault causes a TLB
        # shootdown on the other cores.
        kernels.prefault_pages(new_segment.view(np.uint8), mmap.PAGESIZE)
        kernels.rehash_segment(old_segment, new_segment)
        fields = _get_directory(descriptor)[segment_index]
        entry_count = _compute_max_entries(len(old_segment)) - fields[SEGMENT_FREE_CAPACITY]
        _describe_segment(fields, new_segment, entry_count)
        self._segments[segment_index] = new_segment
        self.nbytes += new_segment.nbytes - old_segment.nbytes


def _scan_segment(segment: np.ndarray, start_tag: int, stop_tag: int) -> np.ndarray:
    """An entry lies between its tag's home position and the next empty entry, cyclically."""
    capacity = len(segment)
    start, stop = start_tag * capacity >> 32, ((stop_tag - 1) * capacity >> 32) + 1
    while stop - start < capacity and segment[stop % capacity]:
        stop += 1
    entries = np.concatenate([segment[start:stop], segment[: max(stop - capacity, 0)]])
    tags, slots = entries & 0xFFFFFFFF, entries >> 32 & 0xFFFFFFFF
    return slots[(tags >= start_tag) & (tags < stop_tag) & (slots != 0)]


def _get_directory(descriptor: np.ndarray) -> np.ndarray:
    return descriptor[SEGMENT_DIRECTORY:PAGE_TABLE].reshape(SEGMENT_COUNT, -1)


def _describe_segment(fields: np.ndarray, segment: np.ndarray, entry_count: int) -> None:
    fields[SEGMENT_ADDRESS], fields[SEGMENT_CAPACITY] = segment.ctypes.data, len(segment)
    fields[SEGMENT_FREE_CAPACITY] = _compute_max_entries(len(segment)) - entry_count


def _allocate_segment(capacity: int) -> np.ndarray:
    return allocate_zeros(capacity + PROBE_WINDOW, np.int64)[:capacity]


def _compute_max_entries(capacity: int) -> int:
    return int(capacity * _MAX_LOAD_FACTOR)


def _compute_grown_capacity(capacity: int, entry_count: int) -> int:
    while _compute_max_entries(capacity) < entry_count:
        capacity *= 2
    return capacity


def _compute_segment_indices(ids: np.ndarray) -> np.ndarray:
    return compute_id_hashes(ids).view(np.int64) >> 32 & SEGMENT_COUNT - 1
