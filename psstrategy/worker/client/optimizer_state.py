"""Reads and writes the optimizer state that the servers store for geo workers."""

from collections.abc import Mapping, Sequence

import numpy as np

from psstrategy.tables import UniqueIds
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.shard_client import ShardClient
from psstrategy.worker.client.shard_request import ShardRequest
from psstrategy.worker.table_handles import DenseTable, SparseTable, Table

_Request = pb.OptimizerStateRequest


class OptimizerStateClient:
    """Dense state has shape [state_array_count, size], and that of rows [row_count, width]."""

    def __init__(self, client: ShardClient) -> None:
        self._client = client

    def fetch_update_counts(self, tables: Sequence[Table]) -> list[int]:
        """A table with a count of 0 has the initial state."""
        requests, locations = self._create_requests(), []
        for table in tables:
            shard_index = table.slices[0].shard if isinstance(table, DenseTable) else 0
            blocks = requests[shard_index].message.optimizer_state.blocks
            locations.append((shard_index, len(blocks)))
            blocks.add(table_id=table.table_id)
        responses = self._call_shards(requests, _Request.COUNT)
        return [responses[shard_index].update_counts[index] for shard_index, index in locations]

    def read_dense_states(self, out_per_table: Mapping[DenseTable, np.ndarray]) -> None:
        requests, copies = self._create_requests(), []
        for table, out in out_per_table.items():
            for shard_index, start, stop in table.slices:
                state = np.empty(len(out) * (stop - start), np.float32)
                requests[shard_index].message.optimizer_state.blocks.add(table_id=table.table_id)
                requests[shard_index].outputs.append(state)
                copies.append((state, out[:, start:stop]))
        self._call_shards(requests, _Request.READ)
        for state, destination in copies:
            destination[...] = state.reshape(destination.shape)

    def write_dense_states(self, states: Mapping[DenseTable, tuple[np.ndarray, int]]) -> None:
        """`states` has the state and the update count of each table."""
        requests = self._create_requests()
        for table, (state, update_count) in states.items():
            for shard_index, start, stop in table.slices:
                blocks = requests[shard_index].message.optimizer_state.blocks
                blocks.add(table_id=table.table_id, update_count=update_count)
                requests[shard_index].inputs.append(state[:, start:stop].ravel())
        self._call_shards(requests, _Request.WRITE)

    def read_row_state(self, table: SparseTable, unique_ids: UniqueIds, width: int) -> np.ndarray:
        state = np.empty((len(unique_ids.unique), width), np.float32)
        self._transfer_row_state(table, unique_ids, state, _Request.READ, update_count=0)
        return state

    def write_row_state(
        self, table: SparseTable, unique_ids: UniqueIds, state: np.ndarray, update_count: int
    ) -> None:
        self._transfer_row_state(table, unique_ids, state, _Request.WRITE, update_count)

    def _transfer_row_state(
        self,
        table: SparseTable,
        unique_ids: UniqueIds,
        state: np.ndarray,
        operation: _Request.Operation,
        update_count: int,
    ) -> None:
        """A shard without rows gets a write too, for the update count."""
        requests, offsets = self._create_requests(), unique_ids.shard_offsets.tolist()
        for request, start, stop in zip(requests, offsets, offsets[1:], strict=False):
            request.message.optimizer_state.blocks.add(
                table_id=table.table_id, row_count=stop - start, update_count=update_count
            )
            request.inputs.append(unique_ids.unique[start:stop])
            arrays = request.inputs if operation == _Request.WRITE else request.outputs
            arrays.append(state[start:stop].ravel())
        self._call_shards(requests, operation)

    def _create_requests(self) -> list[ShardRequest]:
        return [ShardRequest() for _ in range(self._client.shard_count)]

    def _call_shards(
        self, requests: list[ShardRequest], operation: _Request.Operation
    ) -> dict[int, pb.PushPullResponse]:
        """Send the requests that have a block, and return the responses by shard index."""
        request_per_shard = {}
        for shard_index, request in enumerate(requests):
            if request.message.optimizer_state.blocks:
                request.message.optimizer_state.operation = operation
                request_per_shard[shard_index] = request
        responses = self._client.call_shards(request_per_shard.items())
        return dict(zip(request_per_shard, responses, strict=True))
