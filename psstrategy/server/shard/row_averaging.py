"""Geo's rule for rows: the deltas of the workers that changed a row in one round are averaged.

A round has at most one exchange of each worker. No exchange waits for the round to end: it moves
each of its rows to the average of the deltas so far. So a row that one worker changed gets that
worker's whole delta.
"""

from collections.abc import Mapping

import numpy as np

from psstrategy.kernels.optimizer_layout import RULE_ADAGRAD, RULE_ROW_WISE_ADAGRAD
from psstrategy.optim.update_rules import parse_update_rule
from psstrategy.tables import SparseShard
from psstrategy.tables.gradient import RowGradient
from psstrategy.tables.sparse.row_map import RowMap

# The columns of a row's entry, after the sum of its deltas.
_DELTA_COUNT, _SQUARED_NORM_SUM, _WEIGHT = -3, -2, -1
_MIN_SQUARED_NORM = 1e-100
_ADAGRAD_RULES = RULE_ADAGRAD, RULE_ROW_WISE_ADAGRAD


def compute_sum_weights(
    delta_counts: np.ndarray,
    squared_norm_sums: np.ndarray,
    delta_sums: np.ndarray,
    start_values: np.ndarray,
    is_adagrad: bool,
) -> np.ndarray:
    """Return the factor of each row's sum of n deltas, which is at least 1 / n.

    Workers that saw different samples move a row in different directions, and their mean is shorter
    than any one delta, which under-trains the row. So the mean is extended towards the deltas' root
    mean square norm. That assumes that deltas add up, which holds only while they are small
    relative to the row, so the extension fades out as they reach the norm of `start_values`.

    Adagrad's steps shrink, so a row cannot recover lost progress later. Its mean is extended
    further: to the sum of orthogonal deltas, and not at all for equal ones. With Adam's constant
    step size, that would amplify the noise.
    """
    mean_squared_norms = squared_norm_sums.astype(np.float64) / delta_counts
    mean_weights = 1 / delta_counts
    # This is 1 / n for equal deltas, and 1 for orthogonal ones.
    diversity = np.minimum(squared_norm_sums / _compute_squared_norms(delta_sums), 1)
    extended_weights = diversity if is_adagrad else np.sqrt(diversity * mean_weights)
    start_squared_norms = _compute_squared_norms(start_values)
    extension = 1 - np.minimum(mean_squared_norms, start_squared_norms) / start_squared_norms
    weights = mean_weights + np.maximum(extended_weights - mean_weights, 0) * extension
    return weights.astype(np.float32)


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.maximum(np.einsum("ij,ij->i", rows, rows), _MIN_SQUARED_NORM, dtype=np.float64)


class RowAverager:
    """Holds the current round of one shard."""

    def __init__(self, sparse_shards: Mapping[int, SparseShard]) -> None:
        self._sparse_shards = sparse_shards
        self._entries_per_table_id: dict[int, RowMap] = {}
        self._ranks: set[int] = set()
        self._sync_step = 0

    def merge_deltas(
        self, rank: int, sync_step: int, deltas_per_table_id: Mapping[int, RowGradient]
    ) -> dict[int, RowGradient]:
        """Add an exchange to the round. Returns the changes that the caller must add to the rows.

        A higher `sync_step` starts a round: that worker has seen all deltas from before a barrier.
        """
        if rank in self._ranks or sync_step > self._sync_step:
            self.end_round()
        self._ranks.add(rank)
        self._sync_step = max(self._sync_step, sync_step)
        return {
            table_id: deltas._replace(values=self._merge_rows(table_id, deltas.ids, deltas.values))
            for table_id, deltas in deltas_per_table_id.items()
        }

    def drop_rows(self, table_id: int, ids: np.ndarray) -> None:
        """Forget the deltas of rows whose values were replaced."""
        if table_id in self._entries_per_table_id:
            self._entries_per_table_id[table_id].remove(ids)

    def end_round(self) -> None:
        self._ranks.clear()
        self._entries_per_table_id.clear()

    def _merge_rows(self, table_id: int, ids: np.ndarray, deltas: np.ndarray) -> np.ndarray:
        table, dim = self._sparse_shards[table_id], deltas.shape[1]
        if table_id not in self._entries_per_table_id:
            self._entries_per_table_id[table_id] = RowMap(table.spec.name, dim + 3)
        entry_map = self._entries_per_table_id[table_id]
        entries = np.empty((len(ids), dim + 3), np.float32)
        entries[:, :dim], entries[:, _DELTA_COUNT], entries[:, _WEIGHT] = deltas, 1, 1
        entries[:, _SQUARED_NORM_SUM] = np.einsum("ij,ij->i", deltas, deltas)
        shared_indices = np.flatnonzero(entry_map.contains(ids))
        # A row that was evicted or not admitted does not include the earlier deltas.
        shared_indices = shared_indices[table.contains(ids[shared_indices])]
        if len(shared_indices):
            old_entries = entry_map.read_rows(shared_ids := ids[shared_indices])
            applied_changes = old_entries[:, :dim] * old_entries[:, _WEIGHT, None]
            merged = entries[shared_indices] + old_entries
            merged[:, _WEIGHT] = compute_sum_weights(
                merged[:, _DELTA_COUNT],
                merged[:, _SQUARED_NORM_SUM],
                merged[:, :dim],
                table.read_rows(shared_ids) - applied_changes,
                parse_update_rule(table.spec.optimizer).code in _ADAGRAD_RULES,
            )
            entries[shared_indices] = merged
            deltas = deltas.copy()
            deltas[shared_indices] = merged[:, :dim] * merged[:, _WEIGHT, None] - applied_changes
        entry_map.write_rows(ids, entries)
        return deltas
