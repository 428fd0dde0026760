"""Maps the rows of an entry onto its offsets, and shuffles them one block at a time.

Checkpoints store offsets, so this mapping must never change.

In a divisible entry, each segment has an interval of offsets in proportion to its weight, and its
rows are spread evenly over that. In an indivisible entry, the row count is unknown: the low bits of
an offset are the row index, and the high bits are log2 of the block's row count.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psstrategy.consistency.range_set import RangeSet
from psstrategy.consistency.splits.spec import (
    ENTRY_END,
    UNSHUFFLED,
    WorkItem,
    hash_integers,
    intersect_ranges,
)
from psstrategy.data.chunks import concatenate_batches, regroup_rows
from psstrategy.data.segment import Segment, get_block_row_bits

_ROW_INDEX_BITS = 48


class RowScale(NamedTuple):
    """Spreads `row_count` rows over `offset_count` offsets from `origin`."""

    origin: int
    offset_count: int = 1
    row_count: int = 1

    def get_offset(self, row_index: int) -> int:
        return self.origin + row_index * self.offset_count // self.row_count

    def get_row_index(self, offset: int) -> int:
        """Return the index of the first row at or after `offset`."""
        return max(0, -((self.origin - offset) * self.row_count // self.offset_count))


class Block(NamedTuple):
    """The rows at the offsets `[start, stop)`, in that order. `rows` is None if there are none."""

    start: int
    stop: int
    rows: pa.RecordBatch | None = None
    scale: RowScale = RowScale(0)
    first_row_index: int = 0


def compute_permutation(length: int, *seeds: int) -> np.ndarray:
    """Sort hashed indices, because the streams of NumPy's generators may change."""
    indices = np.arange(length, dtype=np.uint64)
    keys = indices + np.uint64(hash_integers(*seeds))
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        keys *= np.uint64(multiplier)
        keys ^= keys >> np.uint64(32)
    index_mask = np.uint64((1 << length.bit_length()) - 1)
    keys &= ~index_mask
    keys |= indices
    keys.sort()
    keys &= index_mask
    return keys.view(np.int64)


def plan_blocks(item: WorkItem, segments: list[Segment]) -> list[tuple[RangeSet, Iterator[Block]]]:
    """Return the item's ranges in each segment, and a lazy iterator of blocks that cover them."""
    total_weight = sum(segment.weight for segment in segments)
    if not total_weight:
        return [(item.ranges, (Block(start, stop) for start, stop in item.ranges))]
    if not item.entry.is_divisible:
        return [(item.ranges, _iter_indivisible_blocks(item, segments[0]))]
    order: Iterable[int] = range(len(segments))
    if item.order_seed != UNSHUFFLED and len(segments) > 1:
        order = compute_permutation(len(segments), item.order_seed, item.entry.entry_id).tolist()
    plan = []
    weight_scale, cumulative_weight = RowScale(0, ENTRY_END, total_weight), 0
    for index in order:
        start = weight_scale.get_offset(cumulative_weight)
        cumulative_weight += segments[index].weight
        stop = weight_scale.get_offset(cumulative_weight)
        if ranges := intersect_ranges(RangeSet([(start, stop)]), item.ranges):
            blocks = _iter_segment_blocks(item, segments[index], index, start, stop, ranges)
            plan.append((ranges, blocks))
    return plan


def _iter_segment_blocks(
    item: WorkItem, segment: Segment, segment_index: int, start: int, stop: int, ranges: RangeSet
) -> Iterator[Block]:
    if segment.row_count is None:
        parts = list(segment.read_rows(0))
        if not parts:
            yield from (Block(*offsets) for offsets in ranges)
            return
        batches: Iterable[pa.RecordBatch] = [concatenate_batches(parts)]
        scale, start_row = RowScale(start, stop - start, sum(map(len, parts))), 0
    else:
        scale, block_size = (
            RowScale(start, stop - start, segment.row_count),
            segment.block_row_count,
        )
        start_row = scale.get_row_index(ranges.edges[0]) // block_size * block_size
        batches = regroup_rows(segment.read_rows(start_row), block_size)
    yield from _select_ranges(item, segment_index, batches, start_row, scale, ranges)


def _iter_indivisible_blocks(item: WorkItem, segment: Segment) -> Iterator[Block]:
    ranges = item.ranges
    # The first trained range shows which block size its worker chose.
    inner_offset = next((edge for edge in ranges.edges if 0 < edge < ENTRY_END), 0)
    row_bits = inner_offset >> _ROW_INDEX_BITS
    scale = RowScale(row_bits << _ROW_INDEX_BITS)
    start_row = scale.get_row_index(ranges.edges[0]) >> row_bits << row_bits
    batches = segment.read_rows(start_row)
    if item.order_seed == UNSHUFFLED:
        yield from _select_ranges(item, 0, batches, start_row, scale, ranges)
        return
    if not inner_offset and (first_batch := next(batches, None)) is not None:
        row_bits = get_block_row_bits(first_batch.nbytes, first_batch.num_rows)
        scale = RowScale(row_bits << _ROW_INDEX_BITS)
        batches = itertools.chain([first_batch], batches)
        del first_batch
    batches = regroup_rows(batches, 1 << row_bits)
    yield from _select_ranges(item, 0, batches, start_row, scale, ranges, 1 << row_bits)


def _select_ranges(
    item: WorkItem,
    segment_index: int,
    batches: Iterable[pa.RecordBatch],
    start_row: int,
    scale: RowScale,
    ranges: RangeSet,
    full_row_count: int = 0,
) -> Iterator[Block]:
    """Shuffle each batch, and yield its parts in `ranges`, then the offsets after the last row.

    A batch with fewer rows than `full_row_count` is known to be the last.
    """
    remaining = RangeSet(ranges)
    for batch in batches:
        stop_row = start_row + batch.num_rows
        stop_offset = ENTRY_END if batch.num_rows < full_row_count else scale.get_offset(stop_row)
        if selected := intersect_ranges(remaining, RangeSet([(0, stop_offset)])):
            if item.order_seed != UNSHUFFLED:
                seeds = item.order_seed, item.entry.entry_id, segment_index, start_row
                order = pa.array(compute_permutation(batch.num_rows, *seeds))
                batch = pc.take(batch, order, boundscheck=False)
            for start, stop in selected:
                first, last = (min(scale.get_row_index(edge), stop_row) for edge in (start, stop))
                rows = batch.slice(first - start_row, last - first) if first < last else None
                yield Block(start, stop, rows, scale, first)
            remaining.remove(0, stop_offset)
            if not remaining:
                return
        start_row = stop_row
    yield from (Block(start, stop) for start, stop in remaining)
