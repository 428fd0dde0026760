"""Assembles full batches from a worker's work items.

A shuffled batch takes equal shares from the first four segments that have rows left. So it depends
only on the remaining offsets: not on timing, read-ahead or the size of leases, and a restored job
continues with the batches that it would have had.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa

from psstrategy.consistency.splits.ledger import SplitLease
from psstrategy.consistency.splits.spec import WorkItem, hash_integers
from psstrategy.data.batching.item_reader import ItemReader, SegmentCursor
from psstrategy.data.catalog import SourceCatalog
from psstrategy.data.chunks import concatenate_batches
from psstrategy.data.source import DataError

_SHUFFLED_CURSOR_COUNT = 4
_THREAD_COUNT = 8
# Small files are opened well ahead, to hide the latency of an object store.
_MAX_PREFETCH_ITEM_COUNT = 16
_MAX_PREFETCH_BYTES = 4 << 20


class SourceBatch(NamedTuple):
    rows: pa.RecordBatch
    item_ranges: list[int]
    """Item key, start and stop of each range of offsets."""
    completed_passes: float
    """The index of the pass, plus the fraction of this worker's share that is in batches."""
    first_item: WorkItem

    def derive_seed(self, loop_seed: int) -> int:
        """Return a function of the rows and the pass, whichever worker and launch trains them."""
        item, start = self.first_item, self.item_ranges[1]
        return hash_integers(loop_seed, item.pass_index, item.entry.entry_id, start)


class Batcher:
    """`fetch_lease` is called on the caller's thread whenever more items are needed."""

    def __init__(
        self,
        catalog: SourceCatalog,
        batch_size: int,
        shuffle: bool,
        fetch_lease: Callable[[], SplitLease | None],
    ) -> None:
        self._catalog, self._batch_size, self._fetch_lease = catalog, batch_size, fetch_lease
        self._cursor_count = _SHUFFLED_CURSOR_COUNT if shuffle else 1
        self._prefetch_count = 1 if shuffle else _SHUFFLED_CURSOR_COUNT - 1
        self._executor = (
            ThreadPoolExecutor(_THREAD_COUNT, "psstrategy-read") if catalog.is_thread_safe else None
        )
        self._readers: deque[ItemReader] = deque()
        self._cursors: list[SegmentCursor] = []
        self._empty_ranges: list[int] = []
        self._leased_weights: Counter[int] = Counter()
        self._queued_weights: dict[int, int] = {}
        self._share_weight = 1

    def add_lease(self, lease: SplitLease) -> None:
        for item in lease.items:
            self._readers.append(ItemReader(item, self._catalog, self._executor, self._skip_range))
            self._leased_weights[item.pass_index] += item.weight
            self._queued_weights[item.pass_index] = lease.queued_weight
            self._share_weight = max(1, lease.share_weight)

    def read_batch(self) -> SourceBatch | None:
        """Return None if no item has rows left. Only the last batch of a pass is short."""
        if not (self._cursors and all(cursor.has_rows() for cursor in self._cursors)):
            self._cursors = []
            while not self._cursors and self._fetch_items():
                self._select_cursors(self._readers[0].item.pass_index)
            if not self._cursors:
                return None
        first_item = self._cursors[0].reader.item
        pass_index = first_item.pass_index
        parts, missing_count = [], self._batch_size
        item_ranges: list[int] = []
        while self._cursors:
            for index, cursor in enumerate(self._cursors):
                share = -(-missing_count // (len(self._cursors) - index))
                while share and cursor.has_rows():
                    rows, start, stop = cursor.pop_rows(share)
                    parts.append(rows)
                    item_ranges += (cursor.reader.key, start, stop)
                    self._leased_weights[pass_index] -= cursor.reader.consume_offsets(stop - start)
                    share, missing_count = share - len(rows), missing_count - len(rows)
            if not missing_count:
                break
            self._select_cursors(pass_index)
        remaining_weight = self._leased_weights[pass_index] + self._queued_weights[pass_index]
        completed_passes = pass_index + max(0.0, 1 - remaining_weight / self._share_weight)
        try:
            rows = concatenate_batches(parts)
        except DataError as error:
            first_split = self._catalog.describe_entries([first_item.entry.entry_id])
            raise DataError(f"{error}, in a batch that starts in {first_split}") from None
        return SourceBatch(rows, item_ranges, completed_passes, first_item)

    def pop_empty_ranges(self) -> list[int]:
        """Return the item ranges that were found to have no rows, which no push will name."""
        empty_ranges, self._empty_ranges = self._empty_ranges, []
        return empty_ranges

    def pop_remaining_ranges(self) -> list[int]:
        """Drop all items, and return the item ranges that are in no batch."""
        readers, self._readers, self._cursors = self._readers, deque(), []
        self._leased_weights.clear()
        return [
            value
            for reader in readers
            for offsets in reader.get_remaining_ranges()
            for value in (reader.key, *offsets)
        ]

    def close(self) -> None:
        self._readers.clear()
        self._cursors = []
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _skip_range(self, reader: ItemReader, start: int, stop: int) -> None:
        self._empty_ranges += (reader.key, start, stop)
        self._leased_weights[reader.item.pass_index] -= reader.consume_offsets(stop - start)

    def _fetch_items(self) -> bool:
        """Lease ahead, but not beyond the next pass. Return whether there is any item."""
        readers = self._readers
        while len(readers) < self._cursor_count + _MAX_PREFETCH_ITEM_COUNT and (
            not readers or readers[0].item.pass_index == readers[-1].item.pass_index
        ):
            lease = self._fetch_lease()
            if not (lease and lease.items):
                break
            self.add_lease(lease)
        return bool(readers)

    def _prefetch_items(self) -> None:
        prefetch_bytes = 0
        max_count = self._cursor_count + _MAX_PREFETCH_ITEM_COUNT
        for index, reader in enumerate(itertools.islice(self._readers, max_count)):
            prefetch_bytes += reader.item.entry.size_bytes
            if index > self._cursor_count and prefetch_bytes > _MAX_PREFETCH_BYTES:
                return
            reader.prefetch()

    def _select_cursors(self, pass_index: int) -> None:
        readers, count = self._readers, 0
        self._fetch_items()
        self._prefetch_items()
        while count < min(self._cursor_count, len(readers)):
            if readers[count].item.pass_index != pass_index:
                break
            if readers[count].get_cursors(1):
                count += 1
            else:
                del readers[count]
                self._fetch_items()
        self._prefetch_items()
        self._cursors = [
            cursor
            for reader in itertools.islice(readers, count)
            for cursor in reader.get_cursors(self._cursor_count // count, self._prefetch_count)
        ]
