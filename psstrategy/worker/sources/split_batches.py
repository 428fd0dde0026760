"""The batches of a `job.read_batches` training loop."""

import time
from collections.abc import Callable

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.splits.ledger import SplitLease
from psstrategy.consistency.splits.spec import ListingEntry, SourceSpec, join_item_ranges
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.data.catalog import SourceCatalog
from psstrategy.data.pipeline import BatchPipeline, Transform
from psstrategy.worker.loops.batch_source import LeasedBatch
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.sources.split_client import SplitClient

_POLL_INTERVAL_SECONDS = 0.25
# A followed source with many files takes long to list, so it is listed less often.
_LISTING_INTERVAL_FACTOR = 4


class SplitBatchSource:
    """A `BatchSource`. Its read-ahead is invisible to the loop, and a restart discards it."""

    def __init__(
        self,
        catalog: SourceCatalog,
        spec: SourceSpec,
        batch_size: int,
        transform: Transform,
        get_session: Callable[[], WorkerSession],
    ) -> None:
        self._catalog, self._spec, self._batch_size = catalog, spec, batch_size
        self._transform, self._get_session = transform, get_session
        self._client = SplitClient(get_session().coordinator, catalog)
        self._pipeline = self._create_pipeline()
        self._next_poll_time = self._next_listing_time = 0.0

    def restart(self, loop_id: LoopId) -> SyncPointWait:
        self._pipeline.close()
        self._pipeline = self._create_pipeline()
        self._client = SplitClient(self._get_session().coordinator, self._catalog)
        self._client.declare_loop(loop_id, self._spec)
        return SyncPointWait(
            SyncPoint.LOOP_START, loop_id, batch_size=self._batch_size, is_source_loop=True
        )

    def pop_batch(self, session: WorkerSession) -> LeasedBatch | None:
        client, pipeline = self._client, self._pipeline
        if 0 < self._next_poll_time < time.monotonic():
            self._next_poll_time = 0.0
            if client.poll():
                client.return_ranges(pipeline.pop_empty_ranges(), pipeline.pop_remaining_ranges())
        while (result := pipeline.read_batch()) is None:
            client.report_idle(pipeline.pop_empty_ranges(), self._list_new_entries())
            if not client.has_work:
                self._next_poll_time = 0.0
                return None
        self._next_poll_time = self._next_poll_time or time.monotonic() + _POLL_INTERVAL_SECONDS
        batch, data = result
        progress = batch.completed_passes / self._spec.pass_count
        return LeasedBatch(data, batch.rows.num_rows, join_item_ranges(batch.item_ranges), progress)

    def peek_data(self) -> None:
        return None

    def close(self, session: WorkerSession) -> None:
        self._pipeline.close()

    def _create_pipeline(self) -> BatchPipeline:
        return BatchPipeline(
            self._catalog, self._batch_size, self._spec.shuffle, self._fetch_lease, self._transform
        )

    def _fetch_lease(self) -> SplitLease | None:
        if not self._client.has_work:
            return None
        return self._client.fetch_lease(self._pipeline.pop_empty_ranges())

    def _list_new_entries(self) -> list[ListingEntry]:
        start_time = time.monotonic()
        if not self._spec.follow or start_time < self._next_listing_time:
            return []
        known_entries, entries = set(self._spec.entries), self._catalog.list_entries()
        self._spec = self._spec._replace(entries=entries)
        listing_seconds = time.monotonic() - start_time
        self._next_listing_time = start_time + _LISTING_INTERVAL_FACTOR * listing_seconds
        return [entry for entry in entries if entry not in known_entries]
