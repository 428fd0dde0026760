"""A geo worker's replica of the rows that it uses."""

from dataclasses import replace

import numpy as np

from psstrategy.kernels.optimizer_layout import WEIGHT_DECAY
from psstrategy.optim.update_rules import (
    DecayKind,
    has_l2,
    parse_update_rule,
    remove_catch_up_decay,
)
from psstrategy.tables import SparseShard, SparseSpec, deduplicate_ids
from psstrategy.tables.gradient import RowGradient
from psstrategy.tables.sparse.decay import compute_uniform_exponent
from psstrategy.tables.sparse.row_map import RowMap
from psstrategy.worker.communicators.geo_rule import L2Balancer

# With `max_age`, the cache is pruned when it has doubled and grown by this many rows more.
_PRUNING_SLACK_ROWS = 65_536


class GeoRowCache:
    """Holds each row's values and optimizer state, and also:

    base      its values when they were last loaded from the servers
    window    the window in which that was
    residual  what rounding to `wire_dtype` has left unsent
    """

    def __init__(self, spec: SparseSpec, update_count: int, tracks_unsaved_state: bool) -> None:
        self._spec, self._rule = spec, parse_update_rule(spec.optimizer)
        if self._rule.decay_kind is DecayKind.ADAPTIVE:
            raise ValueError(
                f"table {spec.name!r}: in geo, catch_up_decay needs SGD or decoupled weight decay, "
                f"because the servers lack the current accumulators of {spec.optimizer['kind']}; "
                "use AdamW, another mode, or catch_up_decay=False"
            )
        self.decay_exponent = 0.0
        """With `catch_up_decay` the servers decay all rows. This is the unsent amount."""
        state_layout = remove_catch_up_decay(spec.optimizer)
        self._rows = SparseShard(
            replace(spec, optimizer=state_layout, admit_after=1, max_age=None, max_rows=None)
        )
        self._rows.update_count = update_count
        self.state_width = self._rows.state_width
        self.has_server_state = bool(update_count and self.state_width)
        self._bases, self._residuals, self._windows = (
            RowMap(spec.name, dim) for dim in (spec.dim, spec.dim, 1)
        )
        self._l2_balancer = L2Balancer(spec.name)
        self._updates: list[tuple[np.ndarray, np.ndarray | None]] = []
        """The ids and admission counts of each push since the last exchange."""
        self._tracks_unsaved_state = tracks_unsaved_state and self.state_width > 0
        self._unsaved_id_arrays: list[np.ndarray] = []
        self._row_count_after_pruning = 0
        self.mark_loaded(np.empty(0, np.int64), window=0)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def update_count(self) -> int:
        return self._rows.update_count

    def select_stale_ids(self, ids: np.ndarray, window: int) -> np.ndarray:
        # A step pushes the ids that it has just pulled, and a comparison is faster than a lookup.
        if window == self._loaded_window and np.array_equal(ids, self._loaded_ids):
            return ids[:0]
        return ids[self._windows.read_rows(ids)[:, 0] != np.float32(window)]

    def mark_loaded(self, ids: np.ndarray, window: int) -> None:
        self._loaded_ids, self._loaded_window = ids, window

    def is_cached(self, ids: np.ndarray) -> np.ndarray:
        return self._rows.contains(ids)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self._rows.read_rows(ids)

    def read_state(self, ids: np.ndarray) -> np.ndarray:
        return self._rows.read_optimizer_state(ids)

    def load_server_rows(self, ids: np.ndarray, rows: np.ndarray, window: int) -> None:
        self._rows.write_rows(ids, rows)
        self._bases.write_rows(ids, rows)
        self._windows.write_rows(ids, np.full((len(ids), 1), window, np.float32))

    def load_server_state(self, ids: np.ndarray, state: np.ndarray) -> None:
        self._rows.write_optimizer_state(ids, state)

    def apply_gradient(self, gradient: RowGradient, worker_count: int) -> None:
        ids, values, hyperparameters = gradient.ids, gradient.values, gradient.hyperparameters
        if self._rule.decay_kind:
            unpacked = np.frombuffer(hyperparameters).copy()
            self.decay_exponent += compute_uniform_exponent(self._rule, unpacked)
            unpacked[WEIGHT_DECAY] = 0
            hyperparameters = unpacked.tobytes()
        if self._rule.is_adaptive and worker_count > 1 and has_l2(hyperparameters):
            values = self._l2_balancer.scale_gradients(ids, values, worker_count)
        self._rows.apply_gradients(ids, values, hyperparameters)
        self._updates.append((ids.copy(), gradient.admission_counts))

    def list_updated_ids(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the ids updated since the last exchange, with duplicates, and admission counts."""
        ids = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in self._updates)])
        count_arrays = [counts for _, counts in self._updates if counts is not None]
        return ids, np.concatenate(count_arrays) if count_arrays else None

    def list_residual_ids(self) -> np.ndarray:
        ids = self._residuals.list_ids()
        return ids[self._residuals.read_rows(ids).any(axis=1)]

    def list_unsaved_ids(self) -> np.ndarray:
        """Return the exchanged ids whose optimizer state is newer than the servers'."""
        ids = np.concatenate([np.empty(0, np.int64), *self._unsaved_id_arrays])
        return deduplicate_ids(ids, 1).unique

    def read_residuals(self, ids: np.ndarray) -> np.ndarray:
        return self._residuals.read_rows(ids)

    def compute_deltas(self, ids: np.ndarray) -> np.ndarray:
        """Return the change plus the residual of each row."""
        deltas = self._rows.read_rows(ids)
        deltas -= self._bases.read_rows(ids)
        if len(self._residuals):
            deltas += self._residuals.read_rows(ids)
        return deltas

    def complete_exchange(self, ids: np.ndarray, residuals: np.ndarray | None) -> None:
        if residuals is not None:
            self._residuals.write_rows(ids, residuals)
        if self._tracks_unsaved_state:
            self._unsaved_id_arrays.append(ids.copy())
        self._updates.clear()
        self.decay_exponent = 0.0
        self._prune_rows(retained_ids=ids)

    def mark_state_saved(self) -> None:
        self._unsaved_id_arrays.clear()

    def drop_rows(self, ids: np.ndarray | None, resets_state: bool) -> None:
        """Forget rows that were written on the servers, with their unsent changes. None: all."""
        ids = self._rows.list_ids() if ids is None else ids
        self._loaded_window = 0
        for table in (self._bases, self._residuals, self._windows, self._l2_balancer):
            table.remove(ids)
        if resets_state:
            self._rows.remove(ids)
        for index, (updated_ids, counts) in enumerate(self._updates):
            is_kept = self._windows.contains(updated_ids)
            self._updates[index] = updated_ids[is_kept], None if counts is None else counts[is_kept]

    def clear_residuals(self) -> None:
        self._residuals = RowMap(self._spec.name, self._spec.dim)

    def _prune_rows(self, retained_ids: np.ndarray) -> None:
        """A table with eviction must be bounded on the worker too."""
        spec, row_count = self._spec, len(self._rows)
        is_over_limit = spec.max_rows is not None and row_count > spec.max_rows
        has_grown = row_count > 2 * self._row_count_after_pruning + _PRUNING_SLACK_ROWS
        if is_over_limit or (spec.max_age is not None and has_grown):
            unused_ids = np.setdiff1d(self._rows.list_ids(), retained_ids, assume_unique=True)
            self.drop_rows(unused_ids, resets_state=True)
            self._row_count_after_pruning = len(self._rows)
