"""Copy-on-write snapshots of a sparse table, read in chunks while training continues.

Creating a snapshot only flags its rows as pending. A pending row is copied before it is modified or
removed. Like its table, a snapshot is not thread-safe.
"""

from collections import deque

import numpy as np

from psstrategy.kernels.table_layout import ROW_DIRTY, ROW_IN_SNAPSHOT, ROW_LIVE, ROW_PENDING_COPY
from psstrategy.tables.sparse.decay import DecayClock
from psstrategy.tables.sparse.row_store import RowChunk, RowStore

# The next snapshot is full once removals exceed both this and half of the last snapshot's rows.
_MIN_REMOVAL_LIMIT = 1 << 16
_MAX_REMOVED_ID_ARRAYS = 4096
_MIN_SCAN_SLOTS = 1 << 16


class SparseSnapshot:
    """A table at one point in time, with its `row_count`, `update_count` and `admission_counts`.

    Unless the snapshot `is_full`, `pop_chunk` returns only the rows modified since the previous
    snapshot, and `removed_ids` has the ids removed since then.
    """

    def __init__(
        self,
        row_store: RowStore,
        removed_ids: np.ndarray | None,
        update_count: int,
        admission_counts: dict[str, np.ndarray],
    ) -> None:
        self.is_full = removed_ids is None
        self.removed_ids = np.empty(0, np.int64) if removed_ids is None else removed_ids
        self.update_count = update_count
        self.row_count = len(row_store)
        self.admission_counts = admission_counts
        self.decay_clock: DecayClock | None = None
        self._row_store = row_store
        self._preserved_chunks: deque[RowChunk] = deque()
        self._next_slot, self._stop_slot = 1, row_store.max_used_slot + 1
        self._is_closed = False
        flags = row_store.flags[1 : self._stop_slot]
        live_flags = flags & ROW_LIVE
        is_included = live_flags if self.is_full else (flags & ROW_DIRTY != 0).view(np.uint8)
        self._pending_count = int(np.count_nonzero(is_included))
        np.multiply(is_included, ROW_PENDING_COPY, out=flags)
        live_flags *= ROW_LIVE | ROW_IN_SNAPSHOT
        flags |= live_flags

    def pop_chunk(self, max_bytes: int) -> RowChunk | None:
        """Copies of unread rows, up to `max_bytes` but at least one. None once all are read."""
        row_store = self._row_store
        if self._is_closed:
            raise ValueError(f"this snapshot of table {row_store.name!r} is closed")
        max_row_count = max(max_bytes // (row_store.header_bytes + 4 * row_store.width), 1)
        if self._preserved_chunks:
            return self._pop_preserved_rows(max_row_count)
        if not self._pending_count:
            return None
        return row_store.read_chunk(self._pop_pending_slots(max_row_count))

    def close(self) -> None:
        """Stop copy-on-write. If any row is unread, the next snapshot is full."""
        if not self._is_closed:
            self._is_closed = True
            self._pending_count += sum(len(chunk.ids) for chunk in self._preserved_chunks)
            self._preserved_chunks.clear()

    def _pop_pending_slots(self, max_row_count: int) -> np.ndarray:
        slot_arrays, remaining_count = [], min(max_row_count, self._pending_count)
        self._pending_count -= remaining_count
        while remaining_count:
            start = self._next_slot
            if start == self._stop_slot:
                raise RuntimeError(
                    f"the snapshot of table {self._row_store.name!r} is inconsistent; "
                    "it must be read on the thread that updates the table"
                )
            stop = min(start + max(remaining_count, _MIN_SCAN_SLOTS), self._stop_slot)
            flags = self._row_store.flags[start:stop]
            indices = np.flatnonzero(flags >= ROW_PENDING_COPY)[:remaining_count]
            remaining_count -= len(indices)
            scanned_count = len(flags) if remaining_count else int(indices[-1]) + 1
            flags[:scanned_count] &= 0xFF ^ ROW_PENDING_COPY
            self._next_slot += scanned_count
            indices += start
            slot_arrays.append(indices)
        return slot_arrays[0] if len(slot_arrays) == 1 else np.concatenate(slot_arrays)

    def _pop_preserved_rows(self, max_row_count: int) -> RowChunk:
        chunks, remaining_count = [], max_row_count
        while remaining_count and self._preserved_chunks:
            chunk = self._preserved_chunks.popleft()
            if len(chunk.ids) > remaining_count:
                self._preserved_chunks.appendleft(select_rows(chunk, slice(remaining_count, None)))
                chunk = select_rows(chunk, slice(remaining_count))
            chunks.append(chunk)
            remaining_count -= len(chunk.ids)
        id_arrays, row_arrays, timestamp_arrays = zip(*chunks, strict=True)
        timestamps = np.concatenate(timestamp_arrays) if self._row_store.has_timestamps else None
        return RowChunk(np.concatenate(id_arrays), np.concatenate(row_arrays), timestamps)

    def _preserve_rows(self, slots: np.ndarray, flags: np.ndarray) -> None:
        if self._pending_count and not self._is_closed:
            pending_slots = np.unique(slots[flags >= ROW_PENDING_COPY])
            if len(pending_slots):
                self._preserved_chunks.append(self._row_store.read_chunk(pending_slots))
                self._pending_count -= len(pending_slots)


class ChangeTracker:
    """Tracks modifications and removals since the last snapshot. Inactive before the first."""

    def __init__(self, row_store: RowStore) -> None:
        self._row_store = row_store
        self._last_snapshot: SparseSnapshot | None = None
        self._removed_id_arrays: list[np.ndarray] | None = None  # None: the next snapshot is full.
        self._removed_count = 0

    def record_modification(self, slots: np.ndarray) -> None:
        """Call before the rows in `slots` are modified."""
        if self._last_snapshot is not None:
            self._last_snapshot._preserve_rows(slots, flags := self._row_store.flags[slots])
            self._row_store.flags[slots] = flags & (ROW_LIVE | ROW_IN_SNAPSHOT) | ROW_DIRTY

    def record_removal(self, slots: np.ndarray, ids: np.ndarray) -> None:
        """Call before the rows in `slots` are erased."""
        if self._last_snapshot is None:
            return
        self._last_snapshot._preserve_rows(slots, flags := self._row_store.flags[slots])
        if self._removed_id_arrays is None:
            return
        # A row that is inserted and removed between two snapshots appears in neither.
        if len(removed_ids := ids[flags & ROW_IN_SNAPSHOT != 0]):
            self._removed_id_arrays.append(removed_ids)
            self._removed_count += len(removed_ids)
            if self._removed_count > max(_MIN_REMOVAL_LIMIT, self._last_snapshot.row_count // 2):
                self._removed_id_arrays = None
            elif len(self._removed_id_arrays) > _MAX_REMOVED_ID_ARRAYS:
                self._removed_id_arrays = [np.concatenate(self._removed_id_arrays)]

    def create_snapshot(
        self, changed_only: bool, update_count: int, admission_counts: dict[str, np.ndarray]
    ) -> SparseSnapshot:
        removed_ids = None
        if self._last_snapshot is not None:
            self._last_snapshot.close()
            is_last_complete = not self._last_snapshot._pending_count
            if changed_only and self._removed_id_arrays is not None and is_last_complete:
                removed_ids = np.concatenate([np.empty(0, np.int64), *self._removed_id_arrays])
                # A reinserted id is among the modified rows, and must not also count as removed.
                removed_ids = removed_ids[self._row_store.find_slots(removed_ids)[0] == 0]
        self._removed_id_arrays, self._removed_count = [], 0
        self._last_snapshot = SparseSnapshot(
            self._row_store, removed_ids, update_count, admission_counts
        )
        return self._last_snapshot


def select_rows(chunk: RowChunk, indices: slice | np.ndarray) -> RowChunk:
    timestamps = None if chunk.timestamps is None else chunk.timestamps[indices]
    return RowChunk(chunk.ids[indices], chunk.rows[indices], timestamps)
