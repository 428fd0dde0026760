"""The order in which rows were last updated, for eviction.

Each push gives its rows strictly increasing logical timestamps: the table's update count in the
high bits and a sequence number in the low bits. The order thus depends only on the pushes, and a
checkpoint of the timestamps restores it. An append-only log holds (slot, timestamp) entries. An
entry is stale once its row has another timestamp. Eviction skips stale entries, and each push
compacts a part of the log.
"""

from typing import NamedTuple

import numpy as np

from psstrategy.kernels.table_layout import ID_OFFSET, LRU_TIMESTAMP_OFFSET
from psstrategy.tables.sparse.row_store import RowStore

_SEQUENCE_BITS = 26
_BLOCK_SIZE = 1 << 14
_MAX_TAIL_BLOCKS = 256
_COMPACTED_ENTRIES_PER_APPEND = 4


class _LogBlock(NamedTuple):
    slots: np.ndarray  # uint32
    timestamps: np.ndarray  # int64, increasing


class LruLog:
    def __init__(self, row_store: RowStore) -> None:
        self._row_store = row_store
        self._next_timestamp = 0
        self._clear()

    def _clear(self) -> None:
        self._blocks: list[_LogBlock] = []  # Oldest first.
        self._tail_blocks: list[_LogBlock] = []  # One per recent push, not yet merged.
        self._entry_count = self._tail_entry_count = 0
        self._compaction_index = self._compaction_budget = 0

    @property
    def nbytes(self) -> int:
        return 12 * self._entry_count

    def record_update(self, slots: np.ndarray, update_count: int) -> None:
        slot_count = len(slots)
        if not slot_count:
            return
        first_timestamp = max(self._next_timestamp, compute_first_timestamp(update_count))
        self._next_timestamp = first_timestamp + slot_count
        timestamps = np.arange(first_timestamp, self._next_timestamp, dtype=np.int64)
        self._row_store.write_timestamps(slots, timestamps)
        self._tail_blocks.append(_LogBlock(slots.astype(np.uint32), timestamps))
        self._tail_entry_count += slot_count
        self._entry_count += slot_count
        if self._tail_entry_count >= _BLOCK_SIZE or len(self._tail_blocks) >= _MAX_TAIL_BLOCKS:
            self._merge_tail()
        if self._entry_count > 2 * (len(self._row_store) + _BLOCK_SIZE):
            self._compaction_budget += _COMPACTED_ENTRIES_PER_APPEND * slot_count
            while self._compaction_budget > 0 and self._blocks:
                self._compaction_budget -= self._compact_next_block()

    def pop_oldest(self, row_count: int) -> np.ndarray:
        """The slots of the `row_count` least recently updated rows, which the caller must erase."""
        slot_arrays, scan_size = [], 2 * row_count
        while row_count and self._entry_count:
            slot_arrays.append(self._pop_entries(scan_size, row_count))
            row_count -= len(slot_arrays[-1])
            # Doubling gets through a long run of stale entries in few iterations.
            scan_size = min(2 * scan_size, 1 << 30)
        return _concatenate_slots(slot_arrays)

    def pop_updated_before(self, update_count: int) -> np.ndarray:
        """The slots of the rows last updated before `update_count`, which the caller must erase."""
        slot_arrays = []
        cutoff = compute_first_timestamp(max(update_count, 0))
        while self._entry_count and (self._blocks or self._tail_blocks)[0].timestamps[0] < cutoff:
            expired_count = int(self._get_oldest_block().timestamps.searchsorted(cutoff))
            slot_arrays.append(self._pop_entries(expired_count, expired_count))
        return _concatenate_slots(slot_arrays)

    def rebuild(self) -> None:
        """Rebuild the log from the timestamps in the rows."""
        self._clear()
        slots = self._row_store.list_live_slots()
        if not len(slots):
            return
        timestamps = self._row_store.read_header_field(slots, LRU_TIMESTAMP_OFFSET)
        order = timestamps.argsort()
        if not np.diff(timestamps[order]).all():  # Rows from different shards can have equal ones.
            order = np.lexsort((self._row_store.read_header_field(slots, ID_OFFSET), timestamps))
        for start in range(0, len(order), _BLOCK_SIZE):
            indices = order[start : start + _BLOCK_SIZE]
            self._blocks.append(_LogBlock(slots[indices].astype(np.uint32), timestamps[indices]))
        self._entry_count = len(slots)
        self._next_timestamp = max(self._next_timestamp, int(timestamps[order[-1]]) + 1)

    def _merge_tail(self) -> None:
        self._blocks.append(_concatenate_blocks(*self._tail_blocks))
        self._tail_blocks, self._tail_entry_count = [], 0

    def _get_oldest_block(self) -> _LogBlock:
        if not self._blocks:
            self._merge_tail()
        return self._blocks[0]

    def _pop_entries(self, scan_size: int, max_count: int) -> np.ndarray:
        """Pop up to `max_count` valid entries of the first `scan_size`, dropping stale ones."""
        slots, timestamps = self._get_oldest_block()
        valid_indices = self._find_valid_entries(slots[:scan_size], timestamps[:scan_size])
        if max_count < len(valid_indices):
            consumed_count = int(valid_indices[max_count])
        else:
            consumed_count = min(scan_size, len(slots))
        if consumed_count < len(slots):
            self._blocks[0] = _LogBlock(slots[consumed_count:], timestamps[consumed_count:])
        else:
            del self._blocks[0]
            self._compaction_index = max(self._compaction_index - 1, 0)
        self._entry_count -= consumed_count
        return slots[valid_indices[:max_count]].astype(np.int64)

    def _find_valid_entries(self, slots: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
        slots = slots.astype(np.int64)
        row_timestamps = self._row_store.read_header_field(slots, LRU_TIMESTAMP_OFFSET)
        return (row_timestamps == timestamps).nonzero()[0]

    def _compact_next_block(self) -> int:
        """Drop the stale entries of the next block, and return the number of entries scanned."""
        index = self._compaction_index if self._compaction_index < len(self._blocks) else 0
        slots, timestamps = self._blocks.pop(index)
        valid_indices = self._find_valid_entries(slots, timestamps)
        self._entry_count -= len(slots) - len(valid_indices)
        block = _LogBlock(slots[valid_indices], timestamps[valid_indices])
        if index and len(self._blocks[index - 1].slots) + len(valid_indices) <= _BLOCK_SIZE:
            self._blocks[index - 1] = _concatenate_blocks(self._blocks[index - 1], block)
        elif len(valid_indices):
            self._blocks.insert(index, block)
            index += 1
        self._compaction_index = index
        return len(slots)


def _concatenate_blocks(*blocks: _LogBlock) -> _LogBlock:
    return _LogBlock(*(np.concatenate(arrays) for arrays in zip(*blocks, strict=True)))


def compute_first_timestamp(update_count: int) -> int:
    return update_count << _SEQUENCE_BITS


def rebase_timestamps(timestamps: np.ndarray, update_count: int) -> np.ndarray:
    """Map the timestamps of a table with `update_count` updates to update 0, keeping their order.

    Timestamps that are close together may become equal.
    """
    return timestamps // (update_count + 1)


def _concatenate_slots(slot_arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(slot_arrays) if slot_arrays else np.empty(0, np.int64)
