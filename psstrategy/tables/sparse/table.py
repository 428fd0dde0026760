"""One shard of a sparse table."""

from collections.abc import Mapping

import numpy as np

from psstrategy import kernels
from psstrategy.kernels.optimizer_layout import COEFFICIENT_COUNT, RULE_ADD
from psstrategy.kernels.table_layout import ID_OFFSET, SCAN_KEY_COUNT
from psstrategy.kernels.thread_pool import KernelThreadPool, parallel_for
from psstrategy.optim.update_rules import HYPERPARAMETER_BYTES
from psstrategy.tables.flat_arrays import flatten_ids, flatten_input, flatten_output
from psstrategy.tables.partitioning import MAX_SHARD_COUNT, compute_shard_indices
from psstrategy.tables.sparse.admission import AdmissionFilter
from psstrategy.tables.sparse.decay import DecayClock, DecayTracker
from psstrategy.tables.sparse.lru import LruLog
from psstrategy.tables.sparse.row_store import RowChunk, RowStore, append_initial_state
from psstrategy.tables.sparse.slot_cache import SlotCache
from psstrategy.tables.sparse.snapshot import ChangeTracker, SparseSnapshot, select_rows
from psstrategy.tables.spec import SparseSpec

# The `item_cost` of one index search, in a small table and in one far larger than the CPU caches.
_SMALL_TABLE_SEARCH_COST, _LARGE_TABLE_SEARCH_COST = 48, 256
_LARGE_TABLE_BYTES = 1 << 28


class SparseShard:
    """Rows for arbitrary int64 ids. A shard and its snapshots are not thread-safe."""

    def __init__(
        self,
        spec: SparseSpec,
        shard_index: int = 0,
        shard_count: int = 1,
        thread_pool: KernelThreadPool | None = None,
    ) -> None:
        if not 0 <= shard_index < shard_count <= MAX_SHARD_COUNT:
            raise ValueError(
                f"table {spec.name!r}: invalid shard_index={shard_index} and "
                f"shard_count={shard_count}; the maximum shard_count is {MAX_SHARD_COUNT}"
            )
        self.spec, self.shard_index, self.shard_count = spec, shard_index, shard_count
        self._row_store = row_store = RowStore(spec, thread_pool)
        self.width, self.state_width = row_store.width, row_store.state_width
        self._decay_tracker = DecayTracker(spec, row_store) if row_store.rule.decay_kind else None
        self._change_tracker, self._slot_cache = ChangeTracker(row_store), SlotCache()
        self._admission_filter = AdmissionFilter(spec.admit_after) if spec.admit_after > 1 else None
        self._lru_log = LruLog(row_store) if row_store.has_timestamps else None
        self._needs_lru_rebuild = False
        self._max_row_count: int | None = None
        if spec.max_rows is not None:
            quotient, remainder = divmod(spec.max_rows, shard_count)
            self._max_row_count = quotient + (shard_index < remainder)
        self._update_counter = np.zeros(1, np.int64)
        self._update_count_addresses = np.array([self._update_counter.ctypes.data], np.int64)
        self._rules = np.array([row_store.rule.code], np.int64)
        self._coefficients = np.zeros(COEFFICIENT_COUNT, np.float32)
        self._error_label = f"the rows for table {spec.name!r}"

    def __len__(self) -> int:
        return len(self._finish_loading())

    @property
    def update_count(self) -> int:
        """The number of `apply_gradients` and `add_deltas` calls, for bias correction and age."""
        return self._update_counter.item()

    @update_count.setter
    def update_count(self, update_count: int) -> None:
        self._update_counter[0] = update_count

    @property
    def nbytes(self) -> int:
        components = (self._row_store, self._admission_filter, self._lru_log)
        return sum(component.nbytes for component in components if component is not None)

    def contains(self, ids: np.ndarray) -> np.ndarray:
        return (self._finish_loading().find_slots(flatten_ids(ids))[0] != 0).reshape(ids.shape)

    def list_ids(self) -> np.ndarray:
        row_store = self._finish_loading()
        return row_store.read_header_field(row_store.list_live_slots(), ID_OFFSET)

    def lookup(
        self, ids: np.ndarray, out: np.ndarray, thread_pool: KernelThreadPool | None = None
    ) -> None:
        """Write the values of `ids` to `out`. An id without a row gets its initial values."""
        ids, dim = flatten_ids(ids), self.spec.dim
        out = flatten_output(self._error_label, out, len(ids) * dim)
        slots = np.empty(len(ids), np.int64)
        is_large = self._finish_loading().nbytes > _LARGE_TABLE_BYTES
        search_cost = _LARGE_TABLE_SEARCH_COST if is_large else _SMALL_TABLE_SEARCH_COST
        parallel_for(thread_pool, self._lookup, (ids, slots, out), len(ids), search_cost + dim)
        if self._decay_tracker:
            self._decay_tracker.decay_copies(slots, out)
        self._slot_cache.record_slots(ids, slots)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        """Like `lookup`, into a new array of shape [id_count, dim]."""
        rows = np.empty((ids.size, self.spec.dim), np.float32)
        self.lookup(ids, rows)
        return rows

    def read_optimizer_state(self, ids: np.ndarray) -> np.ndarray:
        """An id without a row gets the initial state."""
        row_store = self._finish_loading()
        return row_store.read_state(row_store.find_slots(flatten_ids(ids))[0])

    def write_optimizer_state(self, ids: np.ndarray, state: np.ndarray) -> None:
        """Ids without a row are ignored."""
        slots, _ = self._finish_loading().find_slots(flatten_ids(ids))
        state = flatten_input(self._error_label, state, len(slots) * self.state_width)
        self._change_tracker.record_modification(slots)
        self._row_store.write_state(slots, state)

    def apply_gradients(
        self,
        ids: np.ndarray,
        gradients: np.ndarray,
        hyperparameters: bytes,
        admission_counts: np.ndarray | None = None,
    ) -> None:
        """Run one optimizer step on the rows of the unique `ids`.

        `admission_counts` has the number of occurrences of each id; the default is 1.
        """
        if len(hyperparameters) != HYPERPARAMETER_BYTES:
            raise ValueError(
                f"table {self.spec.name!r} needs {HYPERPARAMETER_BYTES} bytes of hyperparameters, "
                f"not {len(hyperparameters)}"
            )
        self._update_rows(ids, gradients, admission_counts, np.frombuffer(hyperparameters))

    def add_deltas(
        self,
        ids: np.ndarray,
        deltas: np.ndarray,
        admission_counts: np.ndarray | None = None,
        decay_exponent: float = 0.0,
    ) -> None:
        """Like `apply_gradients`, but adds `deltas` and leaves the optimizer state unchanged.

        With `catch_up_decay`, all rows are first multiplied by `exp(-decay_exponent)`.
        """
        if self._decay_tracker:
            self._decay_tracker.advance_clock(decay_exponent)
        self._update_rows(ids, deltas, admission_counts, None)

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Set the values of `ids`, bypassing admission. Optimizer state is unchanged."""
        ids = flatten_ids(ids)
        values = flatten_input(self._error_label, values, len(ids) * self.spec.dim)
        slots = self._prepare_slots(ids, self.update_count, None, None)
        self._row_store.write_floats(slots, values, self.spec.dim)

    def assign_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Set the values of the unique `ids` and reset their optimizer state. Skips admission."""
        ids, dim = flatten_ids(ids), self.spec.dim
        values = flatten_input(self._error_label, values, len(ids) * dim)
        rows = append_initial_state(values.reshape(-1, dim), self._row_store.rule)
        slots = self._prepare_slots(ids, self.update_count, None, None, initialize=False)
        self._row_store.write_floats(slots, rows.ravel(), self.width)
        if self._decay_tracker:
            self._decay_tracker.stamp_rows(slots)
        self._erase_admission_counts(ids)

    def delete_rows(self, ids: np.ndarray) -> None:
        """Remove the rows and the admission counts of the unique `ids`."""
        self._finish_loading()
        self.remove(ids)
        self._erase_admission_counts(flatten_ids(ids))

    def clear(self) -> None:
        """Remove every row and admission count."""
        self._erase_slots(self._finish_loading().list_live_slots())
        if self._admission_filter:
            self._admission_filter = AdmissionFilter(self.spec.admit_after)

    def scan_rows(self, start_key: int, stop_key: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and values of the rows whose scan keys are in `start_key:stop_key`.

        A key depends only on the id. A scan over consecutive ranges therefore returns no id twice,
        whatever happens to the table between them.
        """
        if not 0 <= start_key <= stop_key <= SCAN_KEY_COUNT:
            raise ValueError(
                f"table {self.spec.name!r}: invalid scan keys {start_key}:{stop_key}, expected a "
                f"range within 0:{SCAN_KEY_COUNT}"
            )
        row_store = self._finish_loading()
        slots = row_store.scan_slots(start_key, stop_key)
        values = row_store.read_floats(slots, self.spec.dim)
        if self._decay_tracker:
            self._decay_tracker.decay_copies(slots, values.ravel())
        return row_store.read_header_field(slots, ID_OFFSET), values

    def remove(self, ids: np.ndarray) -> None:
        """Remove the rows of `ids`. Ids without a row are ignored."""
        slots, _ = self._row_store.find_slots(flatten_ids(ids))
        self._erase_slots(slots[slots != 0])

    def compute_growth_bytes(self, ids: np.ndarray) -> int:
        """The maximum additional memory that the rows and the index need to store `ids`."""
        ids, row_store = flatten_ids(ids), self._finish_loading()
        slots, missing_count = row_store.find_slots(ids)
        if not missing_count:
            return 0
        index_bytes = row_store.compute_index_growth_bytes(ids[slots == 0])
        return self._compute_row_growth_bytes(missing_count) + index_bytes

    def bound_growth_bytes(self, id_count: int) -> int:
        """An upper bound on `compute_growth_bytes` for any `id_count` ids, in constant time."""
        if not id_count:
            return 0
        index_bytes = self._row_store.bound_index_growth_bytes(id_count)
        return self._compute_row_growth_bytes(id_count) + index_bytes

    def create_snapshot(self, changed_only: bool = False) -> SparseSnapshot:
        """Snapshot the current state, and close the previous snapshot if it is still open."""
        self._finish_loading()
        admission_counts = self._admission_filter.export_counts() if self._admission_filter else {}
        snapshot = self._change_tracker.create_snapshot(
            changed_only, self.update_count, admission_counts
        )
        snapshot.decay_clock = self._decay_tracker.clock if self._decay_tracker else None
        return snapshot

    def reserve_rows(self, row_count: int) -> None:
        """Reserve index capacity for loading about `row_count` rows."""
        self._row_store.reserve_index(row_count)

    def load_rows(self, chunk: RowChunk) -> None:
        """Insert or replace the rows of `chunk` that this shard owns."""
        row_store, row_count = self._row_store, len(flatten_ids(chunk.ids))
        if chunk.rows.shape != (row_count, self.width) or chunk.rows.dtype != np.float32:
            raise ValueError(
                f"{self._error_label} must be float32 of shape {row_count, self.width}, "
                f"not {chunk.rows.dtype} of shape {chunk.rows.shape}"
            )
        has_timestamps = chunk.timestamps is not None and chunk.timestamps.shape == (row_count,)
        if row_store.has_timestamps and not has_timestamps:
            raise ValueError(
                f"table {self.spec.name!r} has max_age or max_rows, so each row needs an LRU "
                "timestamp"
            )
        chunk = self.select_owned_rows(chunk)
        ids = chunk.ids.ravel()
        slots = np.empty(len(ids), np.int64)
        row_store.insert_rows(ids, slots, np.arange(len(ids)), initialize=False)
        self._change_tracker.record_modification(slots)
        row_store.write_floats(slots, chunk.rows.ravel(), self.width)
        if row_store.has_timestamps:
            row_store.write_timestamps(slots, np.ascontiguousarray(chunk.timestamps, np.int64))
            self._needs_lru_rebuild = True

    def select_owned_rows(self, chunk: RowChunk) -> RowChunk:
        if self.shard_count > 1 and not (owned_mask := self._is_owned(chunk.ids)).all():
            return select_rows(chunk, np.flatnonzero(owned_mask))
        return chunk

    def load_admission_counts(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load the admission counts of a `SparseSnapshot` that this shard owns."""
        if self._admission_filter and arrays:
            self._admission_filter.load_counts(arrays, self._is_owned)

    def load_decay_clock(self, clock: DecayClock) -> None:
        if self._decay_tracker:
            self._decay_tracker.set_clock(clock)

    def _erase_admission_counts(self, ids: np.ndarray) -> None:
        if self._admission_filter:
            self._admission_filter.erase_counts(ids)

    def _is_owned(self, ids: np.ndarray) -> np.ndarray:
        return compute_shard_indices(ids, self.shard_count) == self.shard_index

    def _finish_loading(self) -> RowStore:
        """After `load_rows`, rebuild the LRU log and evict to `max_rows`. Returns the row store.

        This is deferred to the first use, because the oldest rows are known only after all chunks.
        """
        if self._needs_lru_rebuild and self._lru_log:
            self._needs_lru_rebuild = False
            self._lru_log.rebuild()
            self._evict_to_fit(self._lru_log, 0)
        return self._row_store

    def _compute_row_growth_bytes(self, row_count: int) -> int:
        if self._max_row_count is not None:
            row_count = min(row_count, self._max_row_count - len(self._row_store))
        return self._row_store.compute_row_growth_bytes(row_count)

    def _lookup(
        self, ids: np.ndarray, slots: np.ndarray, out: np.ndarray, start: int, stop: int
    ) -> None:
        descriptor = self._row_store.descriptor
        prefetch_bytes = self._row_store.header_bytes + 4 * self.spec.dim
        kernels.find_slots(descriptor, ids, slots, prefetch_bytes, start, stop)
        kernels.read_row_values(descriptor, ids, slots, out, start, stop)

    def _update_rows(
        self,
        ids: np.ndarray,
        values: np.ndarray,
        admission_counts: np.ndarray | None,
        hyperparameters: np.ndarray | None,
    ) -> None:
        """`values` are gradients, or deltas if `hyperparameters` is None."""
        ids = flatten_ids(ids)
        values = flatten_input(self._error_label, values, len(ids) * self.spec.dim)
        if admission_counts is not None and admission_counts.shape != ids.shape:
            raise ValueError(
                f"table {self.spec.name!r}: {len(ids)} ids, but {admission_counts.size} "
                "admission counts"
            )
        update_count = self.update_count + 1
        slots = self._prepare_slots(ids, update_count, self._admission_filter, admission_counts)
        if hyperparameters is None:
            rule, self.update_count = RULE_ADD, update_count
        else:
            rule = self._row_store.rule.code
            kernels.compute_coefficients(
                self._rules, self._update_count_addresses, hyperparameters, self._coefficients, True
            )
        kernels.step_rows(self._row_store.descriptor, slots, rule, self._coefficients, values)
        if self._decay_tracker and hyperparameters is not None:
            self._decay_tracker.record_update(slots, hyperparameters, update_count)
        if self._lru_log and (max_age := self.spec.max_age) is not None:
            self._erase_slots(self._lru_log.pop_updated_before(update_count - max_age + 1))

    def _prepare_slots(
        self,
        ids: np.ndarray,
        update_count: int,
        admission_filter: AdmissionFilter | None,
        admission_counts: np.ndarray | None,
        initialize: bool = True,
    ) -> np.ndarray:
        """Find or insert the rows of `ids` for writing. The slot of an id that gets no row is 0."""
        row_store, lru_log = self._finish_loading(), self._lru_log
        slots, missing_count = self._find_slots_cached(ids)
        self._change_tracker.record_modification(slots)
        if self._decay_tracker:
            self._decay_tracker.catch_up_rows(slots)
        if lru_log:
            lru_log.record_update(slots[slots.nonzero()] if missing_count else slots, update_count)
        if not missing_count:
            return slots
        new_indices = (slots == 0).nonzero()[0]
        if admission_filter:
            if admission_counts is None:
                counts = np.ones(len(new_indices), np.int64)
            else:
                counts = admission_counts[new_indices].astype(np.int64)
            new_indices = new_indices[admission_filter.admit_ids(ids[new_indices], counts)]
        if lru_log and self._max_row_count is not None:
            new_indices = new_indices[max(len(new_indices) - self._max_row_count, 0) :]
            self._evict_to_fit(lru_log, len(new_indices))
            if len(ids) - missing_count + len(new_indices) > self._max_row_count:
                slots, _ = row_store.find_slots(ids)  # Some rows of this push were evicted.
        row_store.insert_rows(ids, slots, new_indices, initialize)
        if self._decay_tracker:  # The initial values include the decay so far.
            self._decay_tracker.stamp_rows(slots[new_indices])
        if lru_log:
            lru_log.record_update(slots[new_indices], update_count)
        return slots

    def _find_slots_cached(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        row_store, slots, missing_count = self._row_store, self._slot_cache.pop_slots(ids), 0
        if slots is None:
            return row_store.find_slots(ids, row_store.stride_bytes)
        if np.count_nonzero(slots) < len(slots):
            zero_indices = (slots == 0).nonzero()[0]
            slots[zero_indices], missing_count = row_store.find_slots(ids[zero_indices])
        return slots, missing_count

    def _evict_to_fit(self, lru_log: LruLog, new_row_count: int) -> None:
        if self._max_row_count is not None:
            excess_count = len(self._row_store) + new_row_count - self._max_row_count
            if excess_count > 0:
                self._erase_slots(lru_log.pop_oldest(excess_count))

    def _erase_slots(self, slots: np.ndarray) -> None:
        if len(slots):
            ids = self._row_store.read_header_field(slots, ID_OFFSET)
            self._change_tracker.record_removal(slots, ids)
            self._row_store.erase_rows(ids)
            self._slot_cache.clear()
