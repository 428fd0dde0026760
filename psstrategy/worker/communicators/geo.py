"""Geo: the optimizer runs on local replicas, whose changes are exchanged every K steps.

A window is the time between two exchanges. A row is loaded from the servers once per window.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from psstrategy.consistency.push_metadata import PushMetadata, concatenate_metadata
from psstrategy.strategy import Settings
from psstrategy.tables import KernelThreadPool, UniqueIds, all_finite, deduplicate_ids
from psstrategy.tables.gradient import Allocator, Gradient, RowGradient
from psstrategy.transport import wire_dtype
from psstrategy.worker.client.optimizer_state import OptimizerStateClient
from psstrategy.worker.client.packer import GradientPacker, add_rows_by_shard
from psstrategy.worker.client.pull import PullResult, SparseLookups
from psstrategy.worker.client.push import PreparedPush
from psstrategy.worker.client.push_options import PushOptions, merge_push_options
from psstrategy.worker.client.shard_client import ShardClient
from psstrategy.worker.communicators.base import (
    Communicator,
    DenseOutputs,
    PulledValues,
    PushResult,
)
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.communicators.geo_dense import GeoDenseReplica
from psstrategy.worker.communicators.geo_rows import GeoRowCache
from psstrategy.worker.communicators.geo_rule import DenseAveraging, is_replaced_by_updates
from psstrategy.worker.rows.notices import RowWriteNoticeReader
from psstrategy.worker.table_handles import DenseTable, SparseTable

# Window numbers are stored as float32, which is exact up to this value.
_MAX_WINDOW = 2**24 - 1
# Optimizer state is up to three times as large as the deltas, so it is not sent with each exchange.
_EXCHANGES_PER_STATE_SAVE = 16
_MAX_STATE_FLOATS_PER_REQUEST = 1 << 22


class GeoCommunicator(Communicator):
    def __init__(
        self,
        client: ShardClient,
        dense_cache: DenseCache,
        settings: Settings,
        allocate: Allocator,
        thread_pool: KernelThreadPool,
        get_table: Callable[[int], Any],
        get_worker_count: Callable[[], int],
        has_checkpoints: bool,
    ) -> None:
        super().__init__(client, GradientPacker(None, allocate, thread_pool), dense_cache, settings)
        self._delta_packer = GradientPacker(client.shard_count, allocate, thread_pool)
        self._get_table, self._get_worker_count = get_table, get_worker_count
        self._has_checkpoints = has_checkpoints
        self._wire_dtype = wire_dtype.parse_wire_dtype(settings.wire_dtype)
        self._state_client = OptimizerStateClient(client)
        self._dense_replica = GeoDenseReplica(self._state_client, thread_pool)
        self._dense_averaging = DenseAveraging()
        self._row_cache_per_table: dict[SparseTable, GeoRowCache] = {}
        self._notice_reader = RowWriteNoticeReader(client, self._drop_rows)
        self._window = 1
        self._window_metadata: list[PushMetadata] = []
        self._window_options: PushOptions | None = None
        self._window_step_count = self._exchange_count = self._sync_step = 0

    @property
    def is_mid_step(self) -> bool:
        return bool(self._window_metadata)

    @property
    def cached_row_count(self) -> int:
        return sum(map(len, self._row_cache_per_table.values()))

    def pull(self, dense_outputs: DenseOutputs, lookups: SparseLookups) -> PulledValues:
        ids_per_table = {table: unique_ids.unique for table, unique_ids in lookups.items()}
        self._load_stale_values(tuple(dense_outputs), ids_per_table)
        for sparse_table, ids in ids_per_table.items():
            self._row_cache_per_table[sparse_table].mark_loaded(ids, self._window)
        values_per_table = {
            table: self._dense_replica.read_tables((table,)).extract_table(table, out, True)
            for table, out in dense_outputs.items()
        }
        return values_per_table, {
            table: self._row_cache_per_table[table].read_rows(ids)
            for table, ids in ids_per_table.items()
        }

    def push(self, push: PreparedPush) -> PushResult:
        requested_tables = self._dense_cache.pop_requested_tables()
        if self._window_step_count >= self._settings.geo_steps:  # The last exchange was rejected.
            self._exchange_deltas()
        # This precedes the step, so that an interrupted save leaves no applied push unrecorded.
        if not self._window_metadata and _is_state_save_due(self._exchange_count):
            self._save_optimizer_state()
        self._apply_locally(*push.shard_gradients)
        self._window_metadata.append(push.metadata)
        self._window_options = merge_push_options([self._window_options, push.options])
        self._window_step_count += len(push.metadata.losses)
        self._is_training = True
        if self._window_step_count >= self._settings.geo_steps:
            self._exchange_deltas()
        if requested_tables and not self._dense_replica.select_stale_tables(requested_tables):
            self._dense_cache.store_single_use(self._dense_replica.read_tables(requested_tables))
        return PushResult(True, self._client.worker_step)

    def flush(self) -> None:
        if self._window_metadata:
            self._dense_cache.invalidate()
            self._exchange_deltas()
        self._notice_reader.run_operation(self._send_residuals)
        if self._save_optimizer_state():
            # Only a push tells the coordinator that the last checkpoint is outdated.
            empty_deltas = self._pack_dense_deltas({})
            self._notice_reader.run_operation(partial(self._add_deltas, empty_deltas))

    def invalidate_values(self) -> None:
        super().invalidate_values()
        self._dense_replica.mark_stale()
        self._advance_window()
        self._sync_step = self._client.global_step
        self._dense_averaging.restart_at(self._sync_step)

    def _advance_window(self) -> None:
        self._window = self._window % _MAX_WINDOW + 1

    def _apply_locally(self, gradient: Gradient) -> None:
        dense_tables = tuple(map(self._get_table, gradient.dense_table_ids))
        rows_per_table = {
            self._get_table(table_id): rows for table_id, rows in gradient.sparse.items()
        }
        self._load_stale_values(
            dense_tables, {table: rows.ids for table, rows in rows_per_table.items()}
        )
        if dense_tables:
            self._dense_replica.load_missing_state(dense_tables)
            self._dense_replica.apply_gradient(gradient)
        for table, rows in rows_per_table.items():
            self._row_cache_per_table[table].apply_gradient(rows, self._get_worker_count())

    def _drop_rows(self, table_id: int, ids: np.ndarray | None, resets_state: bool) -> None:
        if row_cache := self._row_cache_per_table.get(self._get_table(table_id)):
            row_cache.drop_rows(ids, resets_state)

    def _create_row_cache(self, table: SparseTable) -> GeoRowCache:
        (update_count,) = self._state_client.fetch_update_counts([table])
        if update_count and table.spec.max_age is not None:  # The servers count only exchanges.
            update_count = max(update_count, self._client.worker_step)
        return GeoRowCache(table.spec, update_count, self._has_checkpoints)

    def _load_stale_values(
        self, dense_tables: tuple[DenseTable, ...], ids_per_table: Mapping[SparseTable, np.ndarray]
    ) -> None:
        self._notice_reader.run_operation(lambda: self._try_load(dense_tables, ids_per_table))

    def _try_load(
        self, dense_tables: tuple[DenseTable, ...], ids_per_table: Mapping[SparseTable, np.ndarray]
    ) -> None:
        client, row_caches = self._client, self._row_cache_per_table
        stale_tables, lookups = self._dense_replica.select_stale_tables(dense_tables), {}
        for table, ids in ids_per_table.items():
            if table not in row_caches:
                row_caches[table] = self._create_row_cache(table)
            stale_ids = row_caches[table].select_stale_ids(ids, self._window)
            if len(stale_ids):
                lookups[table] = deduplicate_ids(stale_ids, client.shard_count)
        if not (stale_tables or lookups):
            return
        # The state is read while the pull is in flight, which saves a round trip.
        pull, states = client.start_pull(stale_tables, lookups, not self._is_training), []
        for table, unique_ids in lookups.items():
            cache, ids = row_caches[table], unique_ids.unique
            if cache.has_server_state and len(ids := ids[~cache.is_cached(ids)]):
                new_ids = deduplicate_ids(ids, client.shard_count)
                state = self._state_client.read_row_state(table, new_ids, cache.state_width)
                states.append((cache, new_ids.unique, state))
        self._load_server_values(client.wait_for_pull(pull))
        for cache, ids, state in states:
            cache.load_server_state(ids, state)

    def _load_server_values(self, result: PullResult) -> None:
        self._dense_replica.load_server_values(result)
        for table, rows in result.rows_per_table.items():
            ids = result.lookups[table].unique
            self._row_cache_per_table[table].load_server_rows(ids, rows, self._window)

    def _exchange_deltas(self) -> None:
        self._notice_reader.run_operation(self._try_exchange)

    def _try_exchange(self) -> None:
        """Send the deltas, and load the result. A rejected exchange changes nothing."""
        client, worker_count = self._client, self._get_worker_count()
        dense_scale = self._dense_averaging.get_delta_scale(worker_count)
        dense_deltas, dense_residuals = self._dense_replica.compute_deltas(dense_scale), {}
        for dense_table, delta in dense_deltas.items():
            if (residual := self._compute_residual(delta)) is not None:
                is_replaced = is_replaced_by_updates(dense_table)
                dense_residuals[dense_table] = delta if is_replaced else residual
        shard_deltas = self._pack_dense_deltas(dense_deltas)
        lookups, row_residuals = {}, {}
        for table, row_cache in self._row_cache_per_table.items():
            ids, admission_counts = row_cache.list_updated_ids()
            if len(ids) or row_cache.decay_exponent:
                lookups[table] = unique_ids = deduplicate_ids(ids, client.shard_count)
                deltas = row_cache.compute_deltas(unique_ids.unique)
                if not all_finite(deltas):
                    raise ValueError(f"table {table.name!r} has diverged: lower the learning rate")
                row_residuals[table] = self._compute_residual(deltas)
                exponent = dense_scale * row_cache.decay_exponent
                _add_row_deltas(shard_deltas, table, unique_ids, deltas, admission_counts, exponent)
        metadata = concatenate_metadata(self._window_metadata)
        push = PreparedPush(shard_deltas, 1.0, metadata, self._window_options)
        sync_step = self._sync_step if worker_count > 1 else None
        dense_tables = self._dense_replica.get_current_tables()
        result = client.push(push, dense_tables, lookups, sync_step=sync_step)
        self._dense_averaging.record_exchange(self._window_step_count, client.global_step)
        self._dense_replica.complete_exchange(dense_residuals)
        for table, residuals in row_residuals.items():
            self._row_cache_per_table[table].complete_exchange(lookups[table].unique, residuals)
        self._window_metadata, self._window_options, self._window_step_count = [], None, 0
        self._exchange_count += 1
        self._advance_window()
        self._load_server_values(result)

    def _pack_dense_deltas(self, deltas: Mapping[DenseTable, np.ndarray]) -> list[Gradient]:
        shard_deltas = self._delta_packer.pack_gradients(deltas, 0)
        replaced_ids = tuple(table.table_id for table in deltas if is_replaced_by_updates(table))
        for shard_delta in shard_deltas:
            shard_delta.replaced_table_ids = replaced_ids
        return shard_deltas

    def _compute_residual(self, delta: np.ndarray) -> np.ndarray | None:
        """Return the error of sending `delta` in `wire_dtype`, or None if that is float32."""
        rounded_delta = wire_dtype.round_values(delta, self._wire_dtype)
        return None if rounded_delta is delta else delta - rounded_delta

    def _send_residuals(self) -> None:
        if self._settings.wire_dtype == "float32":
            return
        shard_deltas = self._pack_dense_deltas(self._dense_replica.get_residuals())
        for table, row_cache in self._row_cache_per_table.items():
            if len(ids := row_cache.list_residual_ids()):
                unique_ids = deduplicate_ids(ids, self._client.shard_count)
                residuals = row_cache.read_residuals(unique_ids.unique)
                _add_row_deltas(shard_deltas, table, unique_ids, residuals, np.zeros(len(ids)))
        if any(delta.dense_table_ids or delta.sparse for delta in shard_deltas):
            self._add_deltas(shard_deltas)
        self._dense_replica.clear_residuals()
        for row_cache in self._row_cache_per_table.values():
            row_cache.clear_residuals()

    def _add_deltas(self, shard_deltas: list[Gradient]) -> None:
        """Send a push that has no steps, and is neither rounded nor averaged."""
        push = PreparedPush(shard_deltas, 1.0, concatenate_metadata([]))
        self._client.push(push, (), {}, as_float32=True)

    def _save_optimizer_state(self) -> bool:
        """Store the changed state on the servers. Returns whether there was any."""
        if not self._has_checkpoints:
            return False
        has_saved = self._dense_replica.save_state()
        for table, row_cache in self._row_cache_per_table.items():
            ids = row_cache.list_unsaved_ids()
            chunk_size = max(_MAX_STATE_FLOATS_PER_REQUEST // max(row_cache.state_width, 1), 1)
            for start in range(0, len(ids), chunk_size):
                save_chunk = partial(self._save_row_state, table, ids[start : start + chunk_size])
                self._notice_reader.run_operation(save_chunk)
                has_saved = True
            row_cache.mark_state_saved()
        return has_saved

    def _save_row_state(self, table: SparseTable, ids: np.ndarray) -> None:
        row_cache = self._row_cache_per_table[table]
        unique_ids = deduplicate_ids(ids[row_cache.is_cached(ids)], self._client.shard_count)
        state = row_cache.read_state(unique_ids.unique)
        self._state_client.write_row_state(table, unique_ids, state, row_cache.update_count)


def _is_state_save_due(exchange_count: int) -> bool:
    """Exchanges 1, 2, 4 and 8 are due too, because the state changes fastest at the start."""
    is_power_of_two = exchange_count & (exchange_count - 1) == 0
    return is_power_of_two or exchange_count % _EXCHANGES_PER_STATE_SAVE == 0


def _add_row_deltas(
    shard_deltas: list[Gradient],
    table: SparseTable,
    unique_ids: UniqueIds,
    deltas: np.ndarray,
    admission_counts: np.ndarray | None,
    decay_exponent: float = 0.0,
) -> None:
    """`admission_counts` has an entry for each id before deduplication."""
    total_counts = None
    if table.spec.admit_after > 1:
        total_counts = np.bincount(unique_ids.inverse, admission_counts).astype(np.int32)
    hyperparameters = table.optimizer.pack_hyperparameters(0)
    rows = RowGradient(unique_ids.unique, deltas, total_counts, hyperparameters, decay_exponent)
    add_rows_by_shard(shard_deltas, table, unique_ids, rows)
