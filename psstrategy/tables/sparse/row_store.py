"""Rows by id: pages at fixed addresses, and a hash index into them.

A row is stored in a numbered slot. Slot 0 is never used, and denotes an id that is not stored.
Pages double in size up to `_MAX_PAGE_BYTES`, which keeps address space proportional to the rows.
"""

import contextlib
import mmap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psstrategy import kernels
from psstrategy.kernels import table_layout as layout
from psstrategy.kernels.thread_pool import KernelThreadPool
from psstrategy.optim.update_rules import UpdateRule, parse_update_rule
from psstrategy.tables.allocation import (
    HUGE_PAGE_BYTES,
    allocate_zeros,
    compute_mapped_bytes,
    is_address_space_limited,
)
from psstrategy.tables.initializer import Initializer
from psstrategy.tables.sparse.hash_index import HashIndex
from psstrategy.tables.spec import SparseSpec

MAX_SLOT = 2**32 - 1
_MAX_PAGE_BYTES = 1 << 26
_MIN_PREFAULT_BYTES = 1 << 22
# Unwritten flags are not resident, whereas each reallocation of a large table's flags is a pause.
_FLAG_GROWTH_FACTOR = 8


class RowChunk(NamedTuple):
    ids: np.ndarray  # [row_count] int64
    rows: np.ndarray  # [row_count, width] float32: values, then optimizer state.
    timestamps: np.ndarray | None = None  # [row_count] int64: LRU timestamps, if the table evicts.


def append_initial_state(values: np.ndarray, rule: UpdateRule) -> np.ndarray:
    """Return rows of `values`, which has shape [row_count, dim], and new optimizer state."""
    row_count, dim = values.shape
    rows = np.zeros((row_count, rule.get_row_width(dim)), np.float32)
    rows[:, :dim] = values
    if rule.initial_accumulator:
        rows[:, dim : 2 * dim] = rule.initial_accumulator
    return rows


class RowStore:
    def __init__(self, spec: SparseSpec, thread_pool: KernelThreadPool | None) -> None:
        self.name, self._dim, self._thread_pool = spec.name, spec.dim, thread_pool
        self.rule = parse_update_rule(spec.optimizer)
        self.width = self.rule.get_row_width(spec.dim)
        self.state_width = self.rule.get_state_width(spec.dim)
        self.has_timestamps = spec.max_age is not None or spec.max_rows is not None
        self.header_bytes = 16 if self.has_timestamps else 8
        self.stride_bytes = -(-(self.header_bytes + 4 * self.width) // 8) * 8
        self.flags = allocate_zeros(1024, np.uint8)
        self._page_shift = (_MAX_PAGE_BYTES // self.stride_bytes).bit_length() - 1
        self._pages: list[np.ndarray] = []
        self._slot_capacity = 0
        self._is_address_space_limited = is_address_space_limited()
        self.descriptor = descriptor = np.zeros(layout.PAGE_TABLE, np.int64)
        descriptor[layout.ROW_STRIDE_BYTES] = self.stride_bytes
        descriptor[layout.ROW_HEADER_BYTES] = self.header_bytes
        descriptor[layout.DIM], descriptor[layout.ROW_WIDTH] = spec.dim, self.width
        descriptor[layout.PAGE_SHIFT] = self._page_shift
        self.set_initializer(spec.resolve_initializer())
        self._index = HashIndex(descriptor)
        self._reserve_slots(0)

    def __len__(self) -> int:
        return self.descriptor.item(layout.ROW_COUNT)

    @property
    def max_used_slot(self) -> int:
        return self.descriptor.item(layout.MAX_USED_SLOT)

    @property
    def nbytes(self) -> int:
        return self.max_used_slot * (self.stride_bytes + 1) + self._index.nbytes

    def set_initializer(self, initializer: Initializer) -> None:
        assert initializer.stream_key is not None
        self.descriptor[layout.INIT_SEED] = initializer.stream_key
        float_fields = self.descriptor[layout.INITIALIZER :].view(np.float32)
        float_fields[: layout.INITIALIZER_FIELD_COUNT] = initializer.compute_kernel_parameters()

    def find_slots(self, ids: np.ndarray, prefetch_bytes: int = 8) -> tuple[np.ndarray, int]:
        """The slots of `ids`, and how many are 0. Prefetches `prefetch_bytes` of each row."""
        slots = np.empty(len(ids), np.int64)
        return slots, kernels.find_slots(self.descriptor, ids, slots, prefetch_bytes, 0, len(ids))

    def insert_rows(
        self, ids: np.ndarray, slots: np.ndarray, indices: np.ndarray, initialize: bool
    ) -> None:
        """Insert `ids[indices]` and set `slots[indices]`. New rows are set only if `initialize`."""
        self._reserve_slots(len(indices))
        if not self._thread_pool or self._count_new_row_bytes(len(indices)) < _MIN_PREFAULT_BYTES:
            self._insert_batch(ids, slots, indices, initialize)
            return
        # In a virtual machine, page faults take longer than writing the rows, so other threads
        # take the faults in advance.
        regions, stop = list(self._iter_unused_regions(len(self) + len(indices))), 0
        prefault_pages = kernels.prefault_pages  # Loaded once, not by several threads concurrently.
        prefaulted_regions = self._thread_pool.iter_prepared(
            lambda region: prefault_pages(region[0], mmap.PAGESIZE), regions
        )
        with contextlib.closing(prefaulted_regions):
            for _, last_slot in prefaulted_regions:
                start, stop = stop, min(stop + last_slot - len(self), len(indices))
                self._insert_batch(ids, slots, indices[start:stop], initialize)
        self._insert_batch(ids, slots, indices[stop:], initialize)

    def reserve_index(self, row_count: int) -> None:
        """Size the index for `row_count` rows now, to avoid repeated rehashing."""
        self._index.reserve_entries(self.descriptor, row_count)

    def erase_rows(self, ids: np.ndarray) -> None:
        kernels.erase_rows(self.descriptor, self.flags, ids)

    def list_live_slots(self) -> np.ndarray:
        return np.flatnonzero((self.flags[: self.max_used_slot + 1] & layout.ROW_LIVE).view(bool))

    def scan_slots(self, start_key: int, stop_key: int) -> np.ndarray:
        return self._index.scan_slots(start_key, stop_key)

    def read_header_field(self, slots: np.ndarray, offset_bytes: int) -> np.ndarray:
        """The ids or the LRU timestamps of the rows in `slots`."""
        out = np.empty(len(slots), np.int64)
        buffer = out.view(np.float32)
        kernels.copy_row_fields(self.descriptor, slots, offset_bytes, 2, buffer, False)
        return out

    def write_timestamps(self, slots: np.ndarray, timestamps: np.ndarray) -> None:
        offset_bytes, buffer = layout.LRU_TIMESTAMP_OFFSET, timestamps.view(np.float32)
        kernels.copy_row_fields(self.descriptor, slots, offset_bytes, 2, buffer, True)

    def write_floats(self, slots: np.ndarray, floats: np.ndarray, width: int) -> None:
        """Write the first `width` floats of each row from the flat array `floats`."""
        kernels.copy_row_fields(self.descriptor, slots, self.header_bytes, width, floats, True)

    def read_floats(self, slots: np.ndarray, width: int) -> np.ndarray:
        """The first `width` floats of each row."""
        rows = np.empty((len(slots), width), np.float32)
        kernels.copy_row_fields(
            self.descriptor, slots, self.header_bytes, width, rows.ravel(), False
        )
        return rows

    def read_state(self, slots: np.ndarray) -> np.ndarray:
        """The optimizer state of each row. Slot 0 gives the initial state."""
        initial_row = append_initial_state(np.zeros((1, self._dim), np.float32), self.rule)
        state = np.tile(initial_row[0, self._dim :][: self.state_width], (len(slots), 1))
        self._copy_state(slots, state.ravel(), is_write=False)
        return state

    def write_state(self, slots: np.ndarray, flat_state: np.ndarray) -> None:
        self._copy_state(slots, flat_state, is_write=True)

    def read_chunk(self, slots: np.ndarray) -> RowChunk:
        rows = self.read_floats(slots, self.width)
        timestamps = None
        if self.has_timestamps:
            timestamps = self.read_header_field(slots, layout.LRU_TIMESTAMP_OFFSET)
        return RowChunk(self.read_header_field(slots, layout.ID_OFFSET), rows, timestamps)

    def compute_row_growth_bytes(self, row_count: int) -> int:
        """The memory that `row_count` more rows need, excluding the index.

        Under a limit on address space, a new page counts in full even if one row of it is used.
        """
        growth_bytes = self._count_new_row_bytes(row_count)
        if not self._is_address_space_limited:
            return growth_bytes
        last_slot = len(self) + row_count
        sizes = [len(slots) * self.stride_bytes for slots in self._iter_new_pages(last_slot)]
        if last_slot >= len(self.flags):
            sizes.append(_compute_flag_capacity(last_slot))
        return max(growth_bytes, sum(map(compute_mapped_bytes, sizes)))

    def compute_index_growth_bytes(self, new_ids: np.ndarray) -> int:
        return self._index.compute_growth_bytes(self.descriptor, new_ids)

    def bound_index_growth_bytes(self, id_count: int) -> int:
        return self._index.bound_growth_bytes(id_count)

    def _copy_state(self, slots: np.ndarray, flat_state: np.ndarray, is_write: bool) -> None:
        offset_bytes, width = self.header_bytes + 4 * self._dim, self.state_width
        kernels.copy_row_fields(self.descriptor, slots, offset_bytes, width, flat_state, is_write)

    def _count_new_row_bytes(self, row_count: int) -> int:
        free_slot_count = self.max_used_slot - len(self)
        return max(row_count - free_slot_count, 0) * (self.stride_bytes + 1)

    def _reserve_slots(self, row_count: int) -> None:
        max_used_slot = self.max_used_slot
        last_slot = max(max_used_slot, len(self) + row_count)
        if last_slot > MAX_SLOT:
            raise MemoryError(f"table {self.name!r}: a server holds at most {MAX_SLOT:,} rows")
        for slots in self._iter_new_pages(last_slot):
            page = allocate_zeros(len(slots) * self.stride_bytes, np.uint8)
            page_index = slots.start.bit_length() + (slots.start >> self._page_shift)
            new_entries = np.zeros(
                layout.PAGE_TABLE + page_index + 1 - len(self.descriptor), np.int64
            )
            new_entries[-1] = page.ctypes.data - slots.start * self.stride_bytes
            self.descriptor = np.append(self.descriptor, new_entries)
            self._pages.append(page)
            self._slot_capacity = slots.stop
        if last_slot >= len(self.flags):
            capacity = _compute_flag_capacity(last_slot)
            flags = allocate_zeros(capacity, np.uint8, start_with_small_pages=True)
            flags[: max_used_slot + 1] = self.flags[: max_used_slot + 1]
            self.flags = flags

    def _iter_new_pages(self, last_slot: int) -> Iterator[range]:
        """Yield the slots of each page that must be allocated to hold `last_slot`."""
        start = self._slot_capacity
        while start <= last_slot:
            stop = start + min(max(start, 1), 1 << self._page_shift)
            yield range(start, stop)
            start = stop

    def _insert_batch(
        self, ids: np.ndarray, slots: np.ndarray, indices: np.ndarray, initialize: bool
    ) -> None:
        accumulator = self.rule.initial_accumulator
        arguments = (self.descriptor, self.flags, ids, slots, indices, initialize, accumulator)
        position = 0
        while (position := kernels.insert_rows(*arguments, position)) < len(indices):
            self._index.grow_segment(self.descriptor, ids[indices[position]])

    def _iter_unused_regions(self, last_slot: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the memory of the unused slots up to `last_slot`, with each region's last slot.

        Regions are split by huge page, because two threads that fault on one would both wait.
        """
        slot, stride, page_start = self.max_used_slot + 1, self.stride_bytes, 0
        for page in self._pages:
            row_limit = min(len(page) // stride, last_slot + 1 - page_start)
            while (first_row := slot - page_start) < row_limit:
                start_byte = (first_row + 1) * stride - 1  # The last byte of the first row.
                huge_page_stop = (start_byte // HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES
                stop_row = min(huge_page_stop // stride, row_limit)
                slot = page_start + stop_row
                yield page[start_byte : stop_row * stride], slot - 1
            page_start += len(page) // stride


def _compute_flag_capacity(last_slot: int) -> int:
    return min(_FLAG_GROWTH_FACTOR * last_slot, MAX_SLOT + 1)
