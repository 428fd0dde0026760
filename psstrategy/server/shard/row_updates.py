"""Row updates that are acknowledged but not yet applied.

A commit gets its response before its rows are applied, so that the update overlaps the worker's
next computation. Until then the shard has a lease on the worker's row buffers, as the .proto
specifies under "Buffer lease".
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from psstrategy.kernels.thread_pool import KernelThreadPool, run_in_parallel
from psstrategy.tables import SparseShard
from psstrategy.tables.gradient import RowGradient

RowGradients = dict[int, RowGradient]
"""By table id."""


@dataclass(slots=True)
class _RowUpdate:
    compute_gradients: Callable[[], RowGradients]
    remaining_gradients: RowGradients | None = None


class RowUpdateQueue:
    """Must be flushed before any use of the rows, and before a request of a leased rank."""

    def __init__(
        self,
        sparse_shards: Mapping[int, SparseShard],
        adds_deltas: bool,
        thread_pool: KernelThreadPool,
    ) -> None:
        self.leased_ranks: set[int] = set()
        """The workers whose buffers the queued updates read. Empty only if the queue is."""
        self._sparse_shards, self._adds_deltas = sparse_shards, adds_deltas
        self._thread_pool = thread_pool
        self._updates: deque[_RowUpdate] = deque()

    def enqueue(self, ranks: Iterable[int], compute_gradients: Callable[[], RowGradients]) -> None:
        """Queue one optimizer step. `compute_gradients` may read the buffers of `ranks`."""
        self.leased_ranks.update(ranks)
        self._updates.append(_RowUpdate(compute_gradients))

    def flush(self) -> None:
        """Apply all updates in order, and end all leases.

        If this raises, the tables that were not updated stay queued, so no update is lost silently.
        """
        while self._updates:
            update = self._updates[0]
            if update.remaining_gradients is None:
                update.remaining_gradients = update.compute_gradients()
            gradients = update.remaining_gradients
            tasks = [(gradients, table_id) for table_id in gradients]
            float_count = sum([gradient.values.size for gradient in gradients.values()])
            run_in_parallel(self._thread_pool, self._apply_and_remove_gradient, tasks, float_count)
            self._updates.popleft()
        self.leased_ranks.clear()

    def clear(self) -> None:
        """Discard all updates."""
        self._updates.clear()
        self.leased_ranks.clear()

    def _apply_and_remove_gradient(self, gradients: RowGradients, table_id: int) -> None:
        sparse_shard, gradient = self._sparse_shards[table_id], gradients[table_id]
        if self._adds_deltas:
            sparse_shard.add_deltas(
                gradient.ids, gradient.values, gradient.admission_counts, gradient.decay_exponent
            )
        else:
            sparse_shard.apply_gradients(
                gradient.ids, gradient.values, gradient.hyperparameters, gradient.admission_counts
            )
        del gradients[table_id]
