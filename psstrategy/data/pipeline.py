"""A worker's whole input pipeline: leased items in, transformed batches out."""

import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import pyarrow as pa

from psstrategy.consistency.splits.ledger import SplitLease
from psstrategy.data.batching.batcher import Batcher, SourceBatch
from psstrategy.data.catalog import SourceCatalog
from psstrategy.data.loaders.pool import LoaderPool
from psstrategy.data.loaders.seeding import preserve_generators, seed_generators

_READ_AHEAD_PER_PROCESS = 2


class Transform(NamedTuple):
    function: Callable[[pa.RecordBatch], Any] | None = None
    seed: int = 0
    pool: LoaderPool | None = None
    pickled_function: bytes = b""
    """Set together with `pool`."""


class BatchPipeline:
    """Batches come out in the batcher's order, whichever process has transformed them."""

    def __init__(
        self,
        catalog: SourceCatalog,
        batch_size: int,
        shuffle: bool,
        fetch_lease: Callable[[], SplitLease | None],
        transform: Transform,
    ) -> None:
        self._catalog, self._transform = catalog, transform
        self._batcher = Batcher(catalog, batch_size, shuffle, fetch_lease)
        self._pending: deque[tuple[SourceBatch, Future[Any]]] = deque()

    def read_batch(self) -> tuple[SourceBatch, Any] | None:
        """Return the next batch and what the script gets for it, or None if no rows are left."""
        function, seed, pool, pickled_function = self._transform
        if pool is None:
            if (batch := self._batcher.read_batch()) is None:
                return None
            if function is None:
                return batch, batch.rows
            with preserve_generators():
                seed_generators(batch.derive_seed(seed))
                return batch, self._get_result(batch, functools.partial(function, batch.rows))
        while len(self._pending) <= _READ_AHEAD_PER_PROCESS * pool.process_count and (
            batch := self._batcher.read_batch()
        ):
            future = pool.submit(pickled_function, batch.rows, batch.derive_seed(seed))
            self._pending.append((batch, future))
        if not self._pending:
            return None
        batch, future = self._pending.popleft()
        return batch, self._get_result(batch, future.result)

    def pop_empty_ranges(self) -> list[int]:
        return self._batcher.pop_empty_ranges()

    def pop_remaining_ranges(self) -> list[int]:
        """Drop all read-ahead, and return the leased item ranges that the script has not got."""
        item_ranges = [value for batch, _ in self._pending for value in batch.item_ranges]
        self._cancel_pending()
        return item_ranges + self._batcher.pop_remaining_ranges()

    def close(self) -> None:
        self._cancel_pending()
        self._batcher.close()

    def _cancel_pending(self) -> None:
        while self._pending:
            self._pending.pop()[1].cancel()

    def _get_result(self, batch: SourceBatch, compute: Callable[[], Any]) -> Any:
        try:
            return compute()
        except Exception as error:
            first_split = self._catalog.describe_entries([batch.first_item.entry.entry_id])
            error.add_note(f"in transform, on a batch that starts in {first_split}")
            raise
