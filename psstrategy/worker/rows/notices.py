"""Reads the shards' notices of written rows, for a communicator that keeps replicas of rows."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from psstrategy.transport.errors import UnreadRowWritesError
from psstrategy.worker.client.shard_client import ShardClient
from psstrategy.worker.client.shard_request import ShardRequest

T = TypeVar("T")

DropRows = Callable[[int, np.ndarray | None, bool], None]
"""Gets a table id, the ids or None for all, and whether their optimizer state was reset."""


class RowWriteNoticeReader:
    def __init__(self, client: ShardClient, drop_rows: DropRows) -> None:
        self._client, self._drop_rows = client, drop_rows
        self._notice_counts = [0] * client.shard_count

    def run_operation(self, operation: Callable[[], T]) -> T:
        """Run `operation`. If a shard rejects it, drop the written rows and run it again."""
        while True:
            try:
                return operation()
            except UnreadRowWritesError:
                for shard_index in range(self._client.shard_count):
                    self._read_notices(shard_index)

    def _read_notices(self, shard_index: int) -> None:
        while True:
            request = ShardRequest()
            request.message.row_request.acknowledged_notice_count = self._notice_counts[shard_index]
            response = self._client.call_shards([(shard_index, request)])[0].row_response
            if not response.HasField("notice"):
                return
            notice = response.notice
            ids = np.frombuffer(notice.ids, np.int64) if notice.HasField("ids") else None
            self._drop_rows(notice.table_id, ids, notice.resets_optimizer_state)
            self._notice_counts[shard_index] += 1
