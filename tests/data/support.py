"""Test data, and a ledger joined to batchers in memory."""

import functools
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from psstrategy.consistency.splits.ledger import SplitLedger
from psstrategy.consistency.splits.position import SourcePosition
from psstrategy.consistency.splits.spec import PassId, SourceSpec
from psstrategy.data.batching.batcher import Batcher
from psstrategy.data.catalog import SourceCatalog


def write_parquet(path, ids, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": np.asarray(ids, np.int64), **columns})
    pq.write_table(table, path, row_group_size=row_group_size)
    return path


def write_parquet_files(directory, row_counts, first_id=0, row_group_size=None):
    """Write files with consecutive ids, each named after its first. Return the next id."""
    for index, row_count in enumerate(row_counts):
        path = directory / f"part-{first_id}-{index}.parquet"
        write_parquet(path, range(first_id, first_id + row_count), row_group_size)
        first_id += row_count
    return first_id


class RangeSource:
    """Each split is a (start, stop) pair of ids."""

    def __init__(self, row_counts, chunk_size=7):
        edges = np.cumsum([0, *row_counts]).tolist()
        self.splits, self.chunk_size = list(enumerate(itertools.pairwise(edges))), chunk_size
        self.calls = []

    def list_splits(self):
        return self.splits

    def read_split(self, split, start_row):
        self.calls.append((split[0], start_row))
        start, stop = split[1]
        for first in range(start + start_row, stop, self.chunk_size):
            yield {"id": np.arange(first, min(stop, first + self.chunk_size))}


class LocalLoop:
    def __init__(self, source, batch_size, worker_count=1, position=None, **fields):
        self.catalog = catalog = SourceCatalog(source)
        spec = SourceSpec(catalog.list_entries(), PassId(), 1, True, 0, False)._replace(**fields)
        self.position = SourcePosition() if position is None else position
        self.ledger = ledger = SplitLedger(spec, self.position, in_rounds=True)
        self.batchers = []
        for rank in range(worker_count):
            ledger.admit(rank)
            fetch_lease = functools.partial(ledger.lease, rank)
            self.batchers.append(Batcher(catalog, batch_size, spec.shuffle, fetch_lease))

    def train_batch(self, rank):
        batcher = self.batchers[rank]
        batch = batcher.read_batch()
        self.ledger.record_applied(
            batcher.pop_empty_ranges() + (batch.item_ranges if batch else [])
        )
        return batch and batch.rows

    def train_rounds(self, max_round_count=10**9):
        """Return each worker's batches."""
        batches = [[] for _ in self.batchers]
        for _ in range(max_round_count):
            results = [self.train_batch(rank) for rank in range(len(batches))]
            if all(rows is None for rows in results):
                assert self.ledger.is_complete
                break
            for worker_batches, rows in zip(batches, results, strict=True):
                worker_batches += [] if rows is None else [rows]
        for batcher in self.batchers:
            batcher.close()
        return batches


def get_ids(batches):
    return [value for batch in batches for value in batch["id"].to_pylist()]


def read_table(source, batch_size=1000):
    """Return all rows in their stored order."""
    (batches,) = LocalLoop(source, batch_size, shuffle=False).train_rounds()
    return pa.Table.from_batches(batches) if batches else pa.table({})
