"""Rows that one thread updates while others read earlier versions of them.

There is one store, which has the latest rows. Before a row changes, its value is copied to the undo
log of the latest published version. A version's rows are those of the store, overlaid with the undo
logs from the latest version back to itself. A log is freed with the last reference to its version.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from psstrategy import kernels
from psstrategy.kernels.table_layout import ID_OFFSET
from psstrategy.optim import SGD
from psstrategy.tables.sparse.row_store import RowStore
from psstrategy.tables.spec import SparseSpec

# Readers wait for at most one write of this many values.
_VALUES_PER_WRITE = 4096
_VALUES_PER_COMPARISON = 1 << 15


class _FairLock:
    """A thread that releases a plain lock can take it again before a waiting thread wakes."""

    def __init__(self) -> None:
        self._queue_lock, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._queue_lock:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class RowsVersion:
    """Immutable to its readers, and thread-safe."""

    def __init__(self, store: RowStore, lock: _FairLock) -> None:
        self.row_count = len(store)
        self._store, self._lock = store, lock
        self._undo_log: RowStore | None = None
        self._next_version: RowsVersion | None = None

    def read_rows(self, ids: np.ndarray, out: np.ndarray) -> None:
        """Both arrays are flat. An id without a row gets its initial values."""
        with self._lock:
            _read_values(self._store, ids, out)
            for undo_log in reversed(list(self._iter_undo_logs())):
                slots, missing_count = undo_log.find_slots(ids)
                if missing_count < len(ids):
                    kernels.copy_row_fields(
                        undo_log.descriptor,
                        slots,
                        undo_log.header_bytes,
                        undo_log.width,
                        out,
                        False,
                    )

    def list_ids(self) -> np.ndarray:
        """Ascending. The ids that later versions have added are included."""
        with self._lock:
            id_arrays = [
                store.read_header_field(store.list_live_slots(), ID_OFFSET)
                for store in self.list_stores()
            ]
        return np.unique(np.concatenate(id_arrays))

    def list_stores(self) -> list[RowStore]:
        """The memory that this version keeps allocated."""
        return [self._store, *self._iter_undo_logs()]

    def _iter_undo_logs(self) -> Iterator[RowStore]:
        version: RowsVersion | None = self
        while version:
            if version._undo_log is not None:
                yield version._undo_log
            version = version._next_version

    def _preserve_rows(self, spec: SparseSpec, ids: np.ndarray, values: np.ndarray) -> None:
        if self._undo_log is None:
            self._undo_log = RowStore(spec, None)
        slots, missing_count = self._undo_log.find_slots(ids)
        if missing_count < len(ids):
            ids, values = ids[slots == 0], values[slots == 0]
        _store_values(self._undo_log, ids, values)


class VersionedRows:
    """The writer's side, for one thread. Writes are visible from the next `publish_version`."""

    def __init__(self, spec: SparseSpec) -> None:
        self._spec = replace(spec, optimizer=SGD().get_state_layout(), max_age=None, max_rows=None)
        self._store, self._lock = RowStore(self._spec, None), _FairLock()
        self._latest_version: RowsVersion | None = None
        self._is_slot_written: np.ndarray | None = None
        """During a replacement of all rows."""

    def reserve_rows(self, row_count: int) -> None:
        if self._latest_version is None:  # Later, the index grows in steps that delay no reader.
            self._store.reserve_index(row_count)

    def begin_replacement(self) -> None:
        """Make `publish_version` remove the rows that are not written from now on."""
        if len(self._store):
            self._is_slot_written = np.zeros(self._store.max_used_slot + 1, bool)

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        """`ids` are distinct. Rows that already have these `values` take no undo space."""
        for chunk in _split_rows(len(ids), _VALUES_PER_COMPARISON // self._spec.dim):
            chunk_ids, chunk_values = ids[chunk], np.ascontiguousarray(values[chunk])
            if self._latest_version is None:
                slots = _store_values(self._store, chunk_ids, chunk_values)
            else:
                slots = self._write_changed_rows(self._latest_version, chunk_ids, chunk_values)
            if (is_written := self._is_slot_written) is not None:
                if (slot_count := self._store.max_used_slot + 1) > len(is_written):
                    is_written = np.pad(is_written, (0, 2 * slot_count - len(is_written)))
                is_written[slots] = True
                self._is_slot_written = is_written

    def remove_rows(self, ids: np.ndarray) -> None:
        """`ids` are distinct. Those without a row are ignored."""
        for chunk in _split_rows(len(ids), _VALUES_PER_WRITE // self._spec.dim):
            values = np.empty((len(ids[chunk]), self._spec.dim), np.float32)
            is_stored = _read_values(self._store, ids[chunk], values.ravel()) != 0
            stored_ids = ids[chunk][is_stored]
            with self._lock:
                if self._latest_version:
                    self._latest_version._preserve_rows(self._spec, stored_ids, values[is_stored])
                self._store.erase_rows(stored_ids)

    def publish_version(self) -> RowsVersion:
        is_written, self._is_slot_written = self._is_slot_written, None
        if is_written is not None and np.count_nonzero(is_written) < len(is_written) - 1:
            slots = self._store.list_live_slots()
            self.remove_rows(self._store.read_header_field(slots[~is_written[slots]], ID_OFFSET))
        version = RowsVersion(self._store, self._lock)
        if self._latest_version:
            self._latest_version._next_version = version
        self._latest_version = version
        return version

    def _write_changed_rows(
        self, version: RowsVersion, ids: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Return the slots of `ids`. The only writer can read without the lock."""
        old_values = np.empty_like(values)
        slots = _read_values(self._store, ids, old_values.ravel())
        is_changed = slots == 0
        differences = (old_values.view(np.int32) != values.view(np.int32)).ravel()
        is_changed[differences.nonzero()[0] // self._spec.dim] = True
        changed_indices = is_changed.nonzero()[0]
        for chunk in _split_rows(len(changed_indices), _VALUES_PER_WRITE // self._spec.dim):
            indices = changed_indices[chunk]
            changed_ids, undo_values, new_values = (
                ids[indices],
                old_values[indices],
                values[indices],
            )
            with self._lock:
                version._preserve_rows(self._spec, changed_ids, undo_values)
                slots[indices] = _store_values(self._store, changed_ids, new_values)
        return slots


def _split_rows(row_count: int, chunk_length: int) -> Iterator[slice]:
    chunk_length = max(chunk_length, 1)
    return (slice(start, start + chunk_length) for start in range(0, row_count, chunk_length))


def _read_values(store: RowStore, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Return the slots of `ids`."""
    slots, _ = store.find_slots(ids, store.stride_bytes)
    kernels.read_row_values(store.descriptor, ids, slots, out, 0, len(ids))
    return slots


def _store_values(store: RowStore, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Insert or replace rows, and return their slots."""
    slots = np.empty(len(ids), np.int64)
    store.insert_rows(ids, slots, np.arange(len(ids)), initialize=False)
    store.write_floats(slots, values.ravel(), store.width)
    return slots
