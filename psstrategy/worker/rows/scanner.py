"""Reads a table's rows from all shards, in consecutive ranges of scan keys.

The position is a key and depends only on the ids, so it stays valid in another session.
"""

import math

import numpy as np

from psstrategy.kernels.table_layout import SCAN_KEY_COUNT
from psstrategy.worker.client.shard_request import ShardRequest
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.table_handles import SparseTable

_READ_BYTES = 4 << 20


class RowScanner:
    def __init__(self, table: SparseTable) -> None:
        self._table = table
        self._rows_per_read = max(_READ_BYTES // (8 + 4 * table.dim), 1)
        self._start_key = 0
        self._key_count = 0
        """The length of the next range. The first is empty, and only counts the rows."""
        self._capacity = 0
        """The rows that each shard may return."""

    @property
    def is_finished(self) -> bool:
        return self._start_key == SCAN_KEY_COUNT

    def read_rows(self, session: WorkerSession) -> tuple[np.ndarray, np.ndarray]:
        """Return the next ids and values, which may be empty. Changes nothing if it raises."""
        client, dim = session.shard_client, self._table.dim
        stop_key = min(self._start_key + self._key_count, SCAN_KEY_COUNT)
        requests = [ShardRequest() for _ in range(client.shard_count)]
        for request in requests:
            scan = request.message.row_request.scan
            scan.table_id, scan.capacity = self._table.table_id, self._capacity
            scan.start_key, scan.stop_key = self._start_key, stop_key
            request.outputs.append(session.arena.allocate_array(self._capacity, np.int64))
            request.outputs.append(session.arena.allocate_array(self._capacity * dim))
        responses = [response.row_response for response in client.call_shards(enumerate(requests))]
        row_counts = [response.scanned_row_count for response in responses]
        missed_count = max(row_counts) if max(row_counts) > self._capacity else 0
        if missed_count:  # The table has grown, so the range is read again in smaller parts.
            row_counts = [0] * len(requests)
        else:
            self._start_key = stop_key
        self._plan_next_read([response.table_row_count for response in responses], missed_count)
        parts = list(zip(requests, row_counts, strict=True))
        return (
            np.concatenate([request.outputs[0][:count] for request, count in parts]),
            np.concatenate(
                [request.outputs[1].reshape(-1, dim)[:count] for request, count in parts]
            ),
        )

    def _plan_next_read(self, shard_row_counts: list[int], missed_count: int) -> None:
        fraction = min(self._rows_per_read / max(sum(shard_row_counts), 1), 1)
        # Keys are uniform, so a range's row count has about a Poisson distribution.
        expected_count = fraction * max(shard_row_counts)
        capacity = math.ceil(expected_count + 6 * math.sqrt(expected_count)) + 16
        key_count = math.ceil(fraction * SCAN_KEY_COUNT)
        if missed_count:
            key_count = min(key_count, max(self._key_count // 2, 1))
            capacity = max(capacity, missed_count) if key_count == 1 else capacity
        self._key_count, self._capacity = key_count, capacity
