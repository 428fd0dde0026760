"""The interface of a mode's pulls and pushes, and their common parts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from psstrategy.consistency.push_metadata import TrackedSnapshot
from psstrategy.strategy import Settings
from psstrategy.tables.gradient import Gradient
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.packer import GradientPacker
from psstrategy.worker.client.pull import PullResult, SparseLookups
from psstrategy.worker.client.push import PreparedPush
from psstrategy.worker.client.reduction import Reduction
from psstrategy.worker.client.shard_client import PendingPull, ShardClient
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.step_timer import TrafficTotals
from psstrategy.worker.table_handles import DenseTable, SparseTable, StorageUsage, Table

DenseOutputs = Mapping[DenseTable, np.ndarray | None]
"""The dense tables to pull, each with the caller's `out` array or None."""

PulledValues = tuple[dict[DenseTable, np.ndarray], dict[SparseTable, np.ndarray]]
"""The values of dense tables, and one row per unique id of sparse tables."""


class PushResult(NamedTuple):
    completes_step: bool
    """False if the push was only accumulated."""
    server_worker_step: int


class StepTransform(Protocol):
    """Sees each push, and can replace the step into which they were accumulated."""

    def observe_push(self, push: PreparedPush) -> None: ...

    def transform_step(self, step: PreparedPush) -> PreparedPush: ...


class Communicator(ABC):
    """Belongs to one session. For one thread at a time."""

    def __init__(
        self,
        client: ShardClient,
        packer: GradientPacker,
        dense_cache: DenseCache,
        settings: Settings,
    ) -> None:
        self._client, self._packer = client, packer
        self._dense_cache, self._settings = dense_cache, settings
        self._is_training = False
        """True from a push to the next invalidation. Only then do pulls use `wire_dtype`."""
        self._prefetch_per_table: dict[SparseTable, PendingPull] = {}

    @property
    def is_mid_step(self) -> bool:
        """Whether the next push will be sent together with earlier ones."""
        return False

    @property
    def accumulated_snapshot(self) -> TrackedSnapshot | None:
        """The tracked state before the pushes that are accumulated for the next step."""
        return None

    @property
    def global_step(self) -> int:
        """From the latest response."""
        return self._client.global_step

    @property
    def traffic_totals(self) -> TrafficTotals:
        return self._client.transferred_bytes, self._client.commit_wait_seconds

    def pack_gradients(self, gradients: Mapping[Any, Any], worker_step: int) -> list[Gradient]:
        """Validate and copy `gradients`, in the layout that `push` needs."""
        return self._packer.pack_gradients(gradients, worker_step)

    @abstractmethod
    def push(self, push: PreparedPush) -> PushResult:
        """Apply, accumulate or queue `push`."""

    @abstractmethod
    def flush(self) -> None:
        """Wait until all pushes are applied."""

    def raise_rejection(self) -> None:  # noqa: B027
        """Raise the error of an earlier push that was queued, and that the servers rejected."""

    def pull(self, dense_outputs: DenseOutputs, lookups: SparseLookups) -> PulledValues:
        """Get values that are not in the dense cache, in at most one round trip."""
        client, rows_per_table, missing_lookups = self._client, {}, {}
        for table, unique_ids in lookups.items():
            prefetch = self._prefetch_per_table.get(table)
            if prefetch and prefetch.result.lookups[table] is unique_ids:
                del self._prefetch_per_table[table]
                rows_per_table[table] = client.wait_for_pull(prefetch).rows_per_table[table]
            else:
                missing_lookups[table] = unique_ids
        if not (dense_outputs or missing_lookups):
            return {}, rows_per_table
        pull = client.start_pull(tuple(dense_outputs), missing_lookups, not self._is_training)
        result = client.wait_for_pull(pull)
        rows_per_table.update(result.rows_per_table)
        return self._extract_dense(result, dense_outputs) if dense_outputs else {}, rows_per_table

    def prefetch_rows(self, lookups: SparseLookups) -> None:  # noqa: B027
        """A hint that these rows will be pulled after the next push."""

    def invalidate_values(self) -> None:
        """Make the next pulls show other workers' pushes. All own pushes must be applied."""
        self._is_training = False
        self._prefetch_per_table.clear()
        self._dense_cache.invalidate()

    def configure_steps(self, accumulation_steps: int, transform: StepTransform | None) -> None:
        """Set how the next pushes form steps."""
        raise NotImplementedError(f"steps are fixed in {self._settings.mode.value} mode")

    def reduce(
        self,
        shard_gradients: list[Gradient],
        weight: float,
        message: pb.ReductionRequest,
        mean_tables: tuple[DenseTable, ...],
    ) -> Reduction:
        """Return the mean gradient of the round that the next push will complete."""
        raise NotImplementedError(f"{self._settings.mode.value} mode has no rounds")

    def fetch_usage(self, table: Table) -> StorageUsage:
        return self._client.fetch_usage(table)

    def close(self) -> None:
        """Discard the pushes that were not sent, and drop all arrays in shared memory."""
        self._prefetch_per_table.clear()
        self._dense_cache.reset()
        self._client.close()

    def _extract_dense(
        self, result: PullResult, dense_outputs: DenseOutputs, allow_view: bool = True
    ) -> dict[DenseTable, np.ndarray]:
        return {
            table: result.extract_table(table, out, allow_view)
            for table, out in dense_outputs.items()
        }
