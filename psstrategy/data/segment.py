"""The part of a listing entry that can be read without the others."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

# Shuffling a larger block costs more per row, because it misses the CPU cache.
_MAX_BLOCK_BYTES = 4 << 20
_MAX_BLOCK_ROW_BITS = 16


class Segment(NamedTuple):
    """A row group, a byte range of a CSV file, or a whole indivisible entry."""

    read_rows: Callable[[int], Iterator[pa.RecordBatch]]
    """Yields non-empty batches, from the row with the given index."""
    weight: int = 1
    """Proportional to the segment's share of its entry."""
    row_count: int | None = None
    """If it is None in a divisible entry, the segment is small enough to be one block."""
    block_row_count: int = 0
    """Set together with `row_count`."""


def get_block_row_bits(size_bytes: int, row_count: int) -> int:
    """Return log2 of the row count of a block, the unit within which rows are shuffled.

    Checkpointed offsets depend on the result, so it must never change.
    """
    max_row_count = max(1, _MAX_BLOCK_BYTES * row_count // max(1, size_bytes))
    return min(_MAX_BLOCK_ROW_BITS, max_row_count.bit_length() - 1)
