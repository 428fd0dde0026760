"""Stores geo workers' optimizer state in the tables, so that checkpoints have it."""

from typing import NamedTuple

import numpy as np

from psstrategy.server.shard.table_store import TableStore
from psstrategy.transport.generated import psstrategy_pb2 as pb


class StateArrays(NamedTuple):
    """The arrays of an `OptimizerStateBlock`. `ids` is None for a dense table."""

    ids: np.ndarray | None
    state: np.ndarray


def execute_state_request(
    store: TableStore, request: pb.OptimizerStateRequest, arrays: list[StateArrays]
) -> list[int]:
    """Return each block's update count. The queued row updates must have been flushed."""
    if request.operation == pb.OptimizerStateRequest.WRITE:
        for block, block_arrays in zip(request.blocks, arrays, strict=True):
            _write_state(store, block, block_arrays)
    elif request.operation == pb.OptimizerStateRequest.READ:
        for block, (ids, state) in zip(request.blocks, arrays, strict=True):
            if ids is None:
                state[:] = store.dense.get_optimizer_state(block.table_id).ravel()
            else:
                state[:] = store.get_sparse_shard(block.table_id).read_optimizer_state(ids).ravel()
    return [
        store.get_sparse_shard(block.table_id).update_count
        if block.table_id in store.sparse_specs
        else store.dense.get_update_count(block.table_id)
        for block in request.blocks
    ]


def _write_state(store: TableStore, block: pb.OptimizerStateBlock, arrays: StateArrays) -> None:
    if arrays.ids is None:
        store.dense.set_optimizer_state(block.table_id, arrays.state, block.update_count)
        return
    table = store.get_sparse_shard(block.table_id)
    table.write_optimizer_state(arrays.ids, arrays.state)
    if table.spec.max_age is None:  # Otherwise the count is also the clock of the rows' age.
        table.update_count = max(table.update_count, block.update_count)
