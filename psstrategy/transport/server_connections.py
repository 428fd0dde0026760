"""A server's connection to one worker stream: over gRPC, or over a data socket."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable

import numpy as np

from psstrategy.transport.arena import MappedArena
from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import chunks
from psstrategy.transport.rpc.methods import ServerStream
from psstrategy.transport.serialization import parse_header
from psstrategy.transport.sockets.async_socket import AsyncFramedSocket
from psstrategy.transport.sockets.listener import DataSocketListener


class ServerConnection(ABC):
    """For each request, call `receive_request`, `receive_arrays` and `send_response`, in order.

    They raise ConnectionClosedError when the worker has disconnected, and ValueError for a
    malformed message.
    """

    @abstractmethod
    def receive_request(self) -> Awaitable[pb.PushPullRequest]: ...

    @abstractmethod
    def receive_arrays(self, arrays: Iterable[np.ndarray]) -> Awaitable[None]:
        """Fill the inline input arrays that the request announced."""

    @abstractmethod
    def send_response(
        self, response: pb.PushPullResponse, arrays: Iterable[np.ndarray] = ()
    ) -> Awaitable[None]:
        """`arrays` are the inline outputs."""

    @abstractmethod
    def close(self) -> None: ...


class GrpcServerConnection(ServerConnection):
    def __init__(self, stream: ServerStream[bytes, bytes]) -> None:
        self._stream = stream
        self._first_chunk = memoryview(b"")
        chunks.raise_malloc_thresholds()

    async def receive_request(self) -> pb.PushPullRequest:
        frame = await self._stream.read()
        request, self._first_chunk = chunks.decode_first_frame(frame, pb.PushPullRequest)
        return request

    async def receive_arrays(self, arrays: Iterable[np.ndarray]) -> None:
        assembler = chunks.ChunkAssembler(arrays, self._first_chunk)
        while not assembler.is_complete:
            assembler.add_frame(await self._stream.read())

    async def send_response(
        self, response: pb.PushPullResponse, arrays: Iterable[np.ndarray] = ()
    ) -> None:
        for frame in chunks.encode_frames(response.SerializeToString(), arrays):
            await self._stream.write(frame)

    def close(self) -> None:
        """gRPC closes the stream when its handler returns."""


class SocketServerConnection(ServerConnection):
    def __init__(self, data_socket: AsyncFramedSocket) -> None:
        self._socket = data_socket

    async def receive_request(self) -> pb.PushPullRequest:
        return parse_header(await self._socket.read_header(), pb.PushPullRequest)

    def receive_arrays(self, arrays: Iterable[np.ndarray]) -> Awaitable[None]:
        return self._socket.read_arrays(arrays)

    def send_response(
        self, response: pb.PushPullResponse, arrays: Iterable[np.ndarray] = ()
    ) -> Awaitable[None]:
        return self._socket.send_message(response.SerializeToString(), arrays)

    def close(self) -> None:
        self._socket.close()


async def complete_handshake(
    grpc_connection: GrpcServerConnection,
    handshake: pb.Handshake,
    worker_arena: MappedArena,
    listener: DataSocketListener,
) -> ServerConnection:
    """Negotiate shared memory and a data socket. Returns the connection for all later requests."""
    uses_shared_memory = _map_first_segment(handshake, worker_arena)
    response = pb.HandshakeResponse(uses_shared_memory=uses_shared_memory)
    offer = None
    if handshake.HasField("data_socket"):
        offer = listener.open_offer(handshake.data_socket, is_same_host=uses_shared_memory)
    if offer is None:
        await grpc_connection.send_response(pb.PushPullResponse(handshake=response))
        return grpc_connection
    is_accepted = False
    try:
        response.data_socket.CopyFrom(offer.message)
        await grpc_connection.send_response(pb.PushPullResponse(handshake=response))
        is_accepted = (await grpc_connection.receive_request()).handshake_ack.uses_data_socket
    finally:
        data_socket = listener.close_offer(offer, is_accepted)
    if not is_accepted:
        return grpc_connection
    if data_socket is None:
        raise ConnectionClosedError
    return SocketServerConnection(data_socket)


def _map_first_segment(handshake: pb.Handshake, worker_arena: MappedArena) -> bool:
    if not handshake.HasField("first_segment"):
        return False
    try:
        worker_arena.map_segments([handshake.first_segment])
    except ValueError:  # The worker is on another host, or belongs to another user.
        return False
    return True
