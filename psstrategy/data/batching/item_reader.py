"""Reads the rows of one work item in order, with the next block decoded in the background."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future

import pyarrow as pa

from psstrategy.consistency.range_set import RangeSet
from psstrategy.consistency.splits.spec import WorkItem
from psstrategy.data.batching.blocks import Block, plan_blocks
from psstrategy.data.catalog import SourceCatalog

RangeCallback = Callable[["ItemReader", int, int], None]


class SegmentCursor:
    """The read position in one segment. Only `load_block` may run on another thread."""

    def __init__(self, reader: "ItemReader", ranges: RangeSet, blocks: Iterator[Block]) -> None:
        self.reader = reader
        self._ranges, self._blocks = ranges, blocks
        self._offset = ranges.edges[0]
        self._block: Block | None = None
        self._row_index = 0
        self._next_block: Future[Block] | None = None
        self._has_unread_blocks = True

    def get_remaining_ranges(self) -> RangeSet:
        return self._ranges.difference(RangeSet([(0, self._offset)]))

    def load_block(self) -> None:
        self._next_block = Future()
        self._next_block.set_result(next(self._blocks))

    def prefetch(self) -> None:
        executor = self.reader.executor
        if executor and self._has_unread_blocks and self._next_block is None:
            self._next_block = executor.submit(next, self._blocks)

    def has_rows(self) -> bool:
        """Wait for the next row. Ranges without rows go to the reader's `on_empty_range`."""
        while self._block is None and self._has_unread_blocks:
            future, self._next_block = self._next_block, None
            block = future.result() if future else next(self._blocks)
            self._offset = block.start
            if block.stop == self._ranges.edges[-1]:
                self._has_unread_blocks, self._blocks = False, iter(())
            self.prefetch()
            if block.rows is None:
                self._offset = block.stop
                self.reader.on_empty_range(self.reader, block.start, block.stop)
            else:
                self._block, self._row_index = block, 0
        return self._block is not None

    def pop_rows(self, max_row_count: int) -> tuple[pa.RecordBatch, int, int]:
        """Return rows of the current block, and the start and stop of their offsets."""
        block, start = self._block, self._offset
        assert block is not None and block.rows is not None
        rows = block.rows.slice(self._row_index, max_row_count)
        self._row_index += max_row_count
        if self._row_index >= block.rows.num_rows:
            self._block, self._offset = None, block.stop
        else:
            self._offset = block.scale.get_offset(block.first_row_index + self._row_index)
        return rows, start, self._offset


class ItemReader:
    """Without an `executor`, the source is read on the calling thread, and only when needed."""

    def __init__(
        self,
        item: WorkItem,
        catalog: SourceCatalog,
        executor: Executor | None,
        on_empty_range: RangeCallback,
    ) -> None:
        self.item, self.key = item, item.key
        self.executor, self.on_empty_range = executor, on_empty_range
        self._catalog = catalog
        self._open_future: Future[list[SegmentCursor]] | None = None
        self._cursors: list[SegmentCursor] | None = None
        self._remaining_offset_count = item.ranges.element_count
        self._remaining_weight = item.weight

    def prefetch(self) -> None:
        if self.executor and self._open_future is None and self._cursors is None:
            self._open_future = self.executor.submit(self._open)

    def get_cursors(self, max_count: int, prefetch_count: int = 0) -> list[SegmentCursor]:
        """Return the cursors of the first segments with rows left, and prefetch the next ones."""
        if self._cursors is None:
            self._cursors = self._open_future.result() if self._open_future else self._open()
            self._open_future = None
        cursors, index = self._cursors, 0
        while index < min(max_count, len(cursors)):
            for cursor in cursors[index : max_count + prefetch_count]:
                cursor.prefetch()
            if cursors[index].has_rows():
                index += 1
            else:
                del cursors[index]
        return cursors[:index]

    def consume_offsets(self, offset_count: int) -> int:
        """Return the decrease of the item's remaining weight."""
        self._remaining_offset_count -= offset_count
        previous_weight = self._remaining_weight
        self._remaining_weight = self.item.entry.get_weight(self._remaining_offset_count)
        return previous_weight - self._remaining_weight

    def get_remaining_ranges(self) -> list[tuple[int, int]]:
        if self._cursors is None:
            return list(self.item.ranges)
        return [offsets for cursor in self._cursors for offsets in cursor.get_remaining_ranges()]

    def _open(self) -> list[SegmentCursor]:
        plan = plan_blocks(self.item, self._catalog.open_entry(self.item.entry))
        cursors = [SegmentCursor(self, ranges, blocks) for ranges, blocks in plan]
        cursors[0].load_block()
        return cursors
