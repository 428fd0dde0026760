"""Reads from the shards of one set of servers, all at one version."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from psstrategy.errors import JobError
from psstrategy.serving.interface import VersionExpiredError
from psstrategy.serving.remote.connection import ReaderConnection
from psstrategy.serving.remote.protocol import MAX_RESPONSE_ARRAY_BYTES
from psstrategy.tables import deduplicate_ids, gather_rows
from psstrategy.transport.errors import UnreachableError
from psstrategy.transport.generated.serving_pb2 import ReadRequest, ReadResponse, VersionDescription
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.serialization import MAX_MESSAGE_BYTES


class NotReadyError(JobError):
    """A server has no version yet, or the servers have none in common."""


class ReadQuery(NamedTuple):
    version_id: int
    """0 for the latest version that every shard has."""
    ids_per_table: Mapping[str, np.ndarray] = {}
    dense_tables: Sequence[VersionDescription.DenseTable] = ()
    includes_description: bool = False


class ReadResult(NamedTuple):
    version_id: int
    arrays: dict[str, np.ndarray]
    description: VersionDescription


class ServerSet:
    """Thread-safe. Each concurrent call has its own connection to every shard."""

    def __init__(
        self, addresses: Sequence[str], config: ConnectionConfig, timeout_seconds: float
    ) -> None:
        self._addresses, self._config, self._timeout_seconds = addresses, config, timeout_seconds
        self._channels = self._create_channels()
        self._idle_connections: list[list[ReaderConnection]] = []

    def read(self, query: ReadQuery) -> ReadResult:
        try:
            connections = self._idle_connections.pop()
        except IndexError:
            connections = [ReaderConnection(item, self._timeout_seconds) for item in self._channels]
        try:
            responses, arrays = _exchange_messages(connections, query)
        except UnreachableError:
            # New channels, because gRPC delays the next attempt of one that has failed.
            self._channels, self._idle_connections = self._create_channels(), []
            raise
        # After any exception a response may be unread, so those connections are not reused.
        self._idle_connections.append(connections)
        return self._resolve_responses(query, responses, arrays)

    def close(self) -> None:
        while self._idle_connections:
            for connection in self._idle_connections.pop():
                connection.close()
        for channel in self._channels:
            channel.close()

    def _create_channels(self) -> list[Channel]:
        max_response_bytes = MAX_RESPONSE_ARRAY_BYTES + MAX_MESSAGE_BYTES
        return [
            Channel(index, address, self._config, max_response_bytes)
            for index, address in enumerate(self._addresses)
        ]

    def _resolve_responses(
        self, query: ReadQuery, responses: list[ReadResponse], arrays: dict[str, np.ndarray]
    ) -> ReadResult:
        version_ids = {response.version_id for response in responses}
        if len(version_ids) > 1 and 0 not in version_ids:
            return self._read_common_version(query, responses)
        for channel, response in zip(self._channels, responses, strict=True):
            match response.outcome:
                case ReadResponse.INVALID_ARGUMENT:
                    raise ValueError(f"{channel.server_name}: {response.error}")
                case ReadResponse.NOT_READY:
                    raise NotReadyError(f"{channel.server_name} is not ready: {response.error}")
                case ReadResponse.VERSION_EXPIRED:
                    raise VersionExpiredError(
                        f"{channel.server_name} has dropped this version: call get_version() again"
                    )
        return ReadResult(version_ids.pop(), arrays, responses[0].description)

    def _read_common_version(self, query: ReadQuery, responses: list[ReadResponse]) -> ReadResult:
        for version_id in reversed(responses[0].available_version_ids):
            if all(version_id in response.available_version_ids for response in responses):
                try:
                    return self.read(query._replace(version_id=version_id))
                except VersionExpiredError:
                    break
        raise NotReadyError(
            f"the servers at {', '.join(self._addresses)} have no checkpoint in common: check "
            "their logs, and that they follow the same directory"
        )


def _exchange_messages(
    connections: list[ReaderConnection], query: ReadQuery
) -> tuple[list[ReadResponse], dict[str, np.ndarray]]:
    """Every shard is asked, even for no id, so that the version does not depend on the ids."""
    shard_count = len(connections)
    partitions = {name: _IdPartition(ids, shard_count) for name, ids in query.ids_per_table.items()}
    for shard_index, connection in enumerate(connections):
        request = ReadRequest(
            shard_index=shard_index, shard_count=shard_count, version_id=query.version_id
        )
        id_arrays = [partition.select_ids(shard_index) for partition in partitions.values()]
        for name, ids in zip(partitions, id_arrays, strict=True):
            request.lookups.add(table_name=name, id_count=len(ids))
        if shard_index == 0:
            request.includes_description = query.includes_description
            request.dense_table_names.extend(table.name for table in query.dense_tables)
        connection.send_request(request, id_arrays)
    dense_arrays = {
        table.name: np.empty(math.prod(table.shape), table.dtype) for table in query.dense_tables
    }
    responses = []
    for shard_index, connection in enumerate(connections):
        responses.append(response := connection.receive_response())
        if response.outcome == ReadResponse.OK:
            pairs = zip(partitions.values(), response.dims, strict=True)
            row_arrays = [partition.select_rows(shard_index, dim) for partition, dim in pairs]
            connection.receive_arrays(
                [*row_arrays, *(() if shard_index else dense_arrays.values())]
            )
    if any(response.outcome != ReadResponse.OK for response in responses):
        return responses, {}
    return responses, dense_arrays | {name: item.expand_rows() for name, item in partitions.items()}


class _IdPartition:
    """One table's flat ids by shard, and the rows that arrive for them."""

    def __init__(self, ids: np.ndarray, shard_count: int) -> None:
        self._ids, self._offsets, self._inverse = ids, [0, len(ids)], None
        if shard_count > 1:
            self._ids, self._inverse, shard_offsets, _ = deduplicate_ids(ids, shard_count)
            self._offsets = shard_offsets.tolist()
        self._rows = np.empty((0, 0), np.float32)

    def select_ids(self, shard_index: int) -> np.ndarray:
        return self._ids[self._offsets[shard_index] : self._offsets[shard_index + 1]]

    def select_rows(self, shard_index: int, dim: int) -> np.ndarray:
        if self._rows.shape[1] != dim:  # Shards at different versions may differ. They are re-read.
            self._rows = np.empty((len(self._ids), dim), np.float32)
        return self._rows[self._offsets[shard_index] : self._offsets[shard_index + 1]]

    def expand_rows(self) -> np.ndarray:
        if self._inverse is None:
            return self._rows
        rows = np.empty((len(self._inverse), self._rows.shape[1]), np.float32)
        gather_rows(self._rows, self._inverse, rows)
        return rows
