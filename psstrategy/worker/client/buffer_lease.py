"""The arrays that shards may still read after they have responded."""

from collections.abc import Iterable

import numpy as np

from psstrategy.transport.client_connections import PendingRequest


class BufferLease:
    """Keeps a push's arrays referenced, so that the arena does not reuse their shared memory.

    A shard responds to a commit before it applies the rows, and applies them before it executes
    the stream's next request. The .proto states this contract.
    """

    def __init__(self) -> None:
        self._leased_arrays: list[np.ndarray] = []

    def replace_with_row_buffers(self, stage_requests: Iterable[PendingRequest]) -> None:
        """For a push that every shard has acknowledged, which releases all earlier arrays."""
        self._leased_arrays = [
            array
            for pending in stage_requests
            for array in pending.inputs[bool(pending.request.staged_push.dense_table_ids) :]
        ]

    def add_all_buffers(self, stage_requests: Iterable[PendingRequest]) -> None:
        """For an in-doubt push, which any shard may apply until the session has ended."""
        self._leased_arrays += [array for pending in stage_requests for array in pending.inputs]

    def release_buffers(self) -> None:
        self._leased_arrays = []
