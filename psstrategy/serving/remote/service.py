"""One shard's answers to reads, over gRPC and over data sockets."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable

import numpy as np

from psstrategy.serving.local_version import LocalVersion
from psstrategy.serving.remote import protocol
from psstrategy.serving.remote.history import VersionHistory
from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.generated.serving_pb2 import ReadRequest, ReadResponse, VersionDescription
from psstrategy.transport.messages.telemetry import encode_text
from psstrategy.transport.rpc.methods import BoundMethod, ServerStream
from psstrategy.transport.serialization import get_byte_views, parse_header
from psstrategy.transport.sockets.async_socket import AsyncFramedSocket
from psstrategy.transport.sockets.listener import DataSocketListener


class ReaderService:
    """Runs on the event loop. `get_error` says why there is no version yet."""

    def __init__(
        self,
        shard_index: int,
        shard_count: int,
        history: VersionHistory,
        get_error: Callable[[], str | None],
        listener: DataSocketListener,
    ) -> None:
        self.request_count = self.id_count = 0
        self.busy_seconds = 0.0
        self._shard, self._history = (shard_index, shard_count), history
        self._get_error, self._listener = get_error, listener
        self._socket_tasks: set[asyncio.Task[None]] = set()

    def bind_methods(self) -> list[BoundMethod]:
        return [
            protocol.READ.bind(self.read),
            protocol.OPEN_DATA_SOCKET.bind(self.open_data_socket),
        ]

    async def close(self) -> None:
        for task in self._socket_tasks:
            task.cancel()
        await asyncio.gather(*self._socket_tasks, return_exceptions=True)

    async def read(self, request: ReadRequest) -> ReadResponse:
        ids = np.frombuffer(request.arrays, np.int64, _count_ids(request))
        response, arrays = self._answer_request(request, ids)
        response.arrays = b"".join(get_byte_views(arrays))
        return response

    async def open_data_socket(
        self, stream: ServerStream[pb.DataSocketRequest, pb.DataSocketOffer]
    ) -> None:
        offer = self._listener.open_offer(await stream.read(), is_same_host=False)
        if offer is None:
            await stream.write(pb.DataSocketOffer())
            return
        is_accepted = False
        try:
            await stream.write(offer.message)
            await stream.read()
            is_accepted = True
        finally:
            data_socket = self._listener.close_offer(offer, is_accepted)
        if data_socket:
            self._socket_tasks.add(task := asyncio.create_task(self._serve_socket(data_socket)))
            task.add_done_callback(self._socket_tasks.discard)
            await stream.write(pb.DataSocketOffer())

    async def _serve_socket(self, data_socket: AsyncFramedSocket) -> None:
        with (
            contextlib.closing(data_socket),
            contextlib.suppress(ConnectionClosedError, ValueError),
        ):
            while True:
                request = parse_header(await data_socket.read_header(), ReadRequest)
                ids = np.empty(_count_ids(request), np.int64)
                await data_socket.read_arrays([ids])
                response, arrays = self._answer_request(request, ids)
                await data_socket.send_message(response.SerializeToString(), arrays)

    def _answer_request(
        self, request: ReadRequest, ids: np.ndarray
    ) -> tuple[ReadResponse, list[np.ndarray]]:
        start_time, versions, arrays = time.perf_counter(), self._history.versions, []
        version_ids = list(versions)
        response = ReadResponse(available_version_ids=version_ids)
        if (request.shard_index, request.shard_count) != self._shard:
            response.outcome = ReadResponse.INVALID_ARGUMENT
            response.error = (
                f"it is server {self._shard[0]} of {self._shard[1]}, not {request.shard_index} of "
                f"{request.shard_count}: list the addresses as in the servers' --servers"
            )
        elif not versions:
            response.outcome = ReadResponse.NOT_READY
            response.error = encode_text(self._get_error() or "it is loading its first checkpoint")
        elif (version := versions.get(request.version_id or version_ids[-1])) is None:
            response.outcome = ReadResponse.VERSION_EXPIRED
        else:
            response.version_id = version.version_id
            if version.version_id != version_ids[-1]:
                self._history.record_request(version.version_id)
            try:
                arrays = _read_version(version, request, ids, response)
            except ValueError as error:
                response.outcome, response.error = ReadResponse.INVALID_ARGUMENT, str(error)
        self.request_count += 1
        self.id_count += len(ids)
        self.busy_seconds += time.perf_counter() - start_time
        return response, arrays


def _count_ids(request: ReadRequest) -> int:
    id_count = sum(lookup.id_count for lookup in request.lookups)
    if id_count > protocol.MAX_REQUEST_ID_COUNT:
        raise ValueError(f"a request has {id_count:,} ids, above {protocol.MAX_REQUEST_ID_COUNT:,}")
    return id_count


def _read_version(
    version: LocalVersion, request: ReadRequest, ids: np.ndarray, response: ReadResponse
) -> list[np.ndarray]:
    ids_per_table, size_bytes, start = {}, 0, 0
    for lookup in request.lookups:
        response.dims.append(dim := version.get_sparse_spec(lookup.table_name).dim)
        ids_per_table[lookup.table_name] = ids[start : (start := start + lookup.id_count)]
        size_bytes += 4 * dim * lookup.id_count
    dense_arrays = []
    for name in request.dense_table_names:
        if name not in version.dense:
            raise ValueError(f"{version.checkpoint_name} has no dense table {name!r}")
        dense_arrays.append(version.dense[name].reshape(-1))
        size_bytes += dense_arrays[-1].nbytes
    if size_bytes > protocol.MAX_RESPONSE_ARRAY_BYTES:
        raise ValueError(
            f"the response would take {size_bytes:,} bytes, above the limit of "
            f"{protocol.MAX_RESPONSE_ARRAY_BYTES:,} per server and call"
        )
    if request.includes_description:
        response.description.CopyFrom(_describe_version(version))
    return [*version.lookup_many(ids_per_table).values(), *dense_arrays]


def _describe_version(version: LocalVersion) -> VersionDescription:
    return VersionDescription(
        checkpoint_name=encode_text(version.checkpoint_name),
        step=version.step,
        publish_time=version.publish_time,
        dense_tables=[
            VersionDescription.DenseTable(name=name, dtype=values.dtype.name, shape=values.shape)
            for name, values in version.dense.items()
        ],
        sparse_tables=[json.dumps(spec.to_record()) for spec in version.sparse_specs.values()],
    )
