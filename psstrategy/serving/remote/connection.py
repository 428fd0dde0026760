"""A client's connection to one read-only server: a data socket if possible, and otherwise gRPC."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from psstrategy.serving.remote import protocol
from psstrategy.transport.errors import ConnectionClosedError, UnreachableError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.generated.serving_pb2 import ReadRequest, ReadResponse
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.rpc.status import STREAM_ERRORS, decode_status
from psstrategy.transport.security import is_data_socket_enabled
from psstrategy.transport.serialization import get_byte_views, parse_header
from psstrategy.transport.sockets.client import connect_data_socket, run_blocking
from psstrategy.transport.sockets.framed_socket import FramedSocket

T = TypeVar("T")


class ReaderConnection:
    """For one thread, and one request at a time: send it, receive its response, then its arrays.

    Raises `UnreachableError` if the server is lost or takes more than `timeout_seconds`.
    """

    def __init__(self, channel: Channel, timeout_seconds: float) -> None:
        self.server_name = channel.server_name
        self._channel, self._timeout_seconds = channel, timeout_seconds
        self._socket = self._open_data_socket() if is_data_socket_enabled() else None
        self._request, self._response = ReadRequest(), ReadResponse()

    def send_request(self, request: ReadRequest, id_arrays: Sequence[np.ndarray]) -> None:
        if self._socket:
            self._socket.queue_message(request.SerializeToString(), id_arrays)
            self._run_operation(self._socket, self._socket.flush)
        else:
            request.arrays = b"".join(get_byte_views(id_arrays))
            self._request = request

    def receive_response(self) -> ReadResponse:
        if self._socket:
            header = self._run_operation(self._socket, self._socket.read_header)
            return parse_header(header, ReadResponse)
        self._response = self._channel.call(protocol.READ, self._request, self._timeout_seconds)
        return self._response

    def receive_arrays(self, arrays: Sequence[np.ndarray]) -> None:
        if self._socket:
            self._socket.expect_arrays(arrays)
            self._run_operation(self._socket, self._socket.read_arrays)
            return
        content, start = memoryview(self._response.arrays), 0
        for view in get_byte_views(arrays):
            view[:] = content[start : (start := start + len(view))]
        self._response = ReadResponse()

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _run_operation(self, data_socket: FramedSocket, operation: Callable[[], T]) -> T:
        try:
            return run_blocking(data_socket, operation, time.monotonic() + self._timeout_seconds)
        except (OSError, ConnectionClosedError) as error:
            raise UnreachableError(f"{self.server_name} is unreachable ({error!r})") from None

    def _open_data_socket(self) -> FramedSocket | None:
        channel, start_time = self._channel, time.monotonic()
        with self._open_handshake() as call_server:
            offer = call_server()
            if not offer.tcp_port:
                return None
            round_trip_seconds = time.monotonic() - start_time
            data_socket = connect_data_socket(
                offer, channel.host, channel.config, round_trip_seconds
            )
            if data_socket:
                call_server()
            return data_socket

    @contextlib.contextmanager
    def _open_handshake(self) -> Iterator[Callable[[], pb.DataSocketOffer]]:
        requests: SimpleQueue[pb.DataSocketRequest | None] = SimpleQueue()
        stream = self._channel.open_stream(
            protocol.OPEN_DATA_SOCKET, iter(requests.get, None), self._timeout_seconds
        )

        def call_server() -> pb.DataSocketOffer:
            requests.put(pb.DataSocketRequest(grpc_port=self._channel.port))
            return stream.read()

        try:
            yield call_server
        except STREAM_ERRORS as error:
            raise decode_status(error, self.server_name) from None
        finally:
            requests.put(None)
            stream.cancel()
