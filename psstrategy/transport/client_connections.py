"""A worker's connection to one shard: over gRPC, or over a data socket."""

import itertools
import select
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import ClassVar, NoReturn

import numpy as np

from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import chunks, methods
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.serialization import parse_header
from psstrategy.transport.sockets.client import connect_data_socket
from psstrategy.transport.sockets.framed_socket import FramedSocket

_STATUS_TIMEOUT_SECONDS = 2.0


@dataclass(slots=True)
class PendingRequest:
    """A request in flight. It keeps its arrays alive, because the server may be using them."""

    request: pb.PushPullRequest
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    inline_outputs: Sequence[np.ndarray] = ()
    response: pb.PushPullResponse | None = None


class ClientConnection(ABC):
    """Matches responses, in order, to the head of a queue of pending requests that its owner fills.

    One thread uses a connection, and any thread may call `cancel`.
    """

    uses_data_socket: ClassVar[bool]

    @abstractmethod
    def send_request(self, request: pb.PushPullRequest, arrays: Iterable[np.ndarray] = ()) -> None:
        """Start sending, without blocking. `arrays` are the inline inputs."""

    @abstractmethod
    def receive_until(self, pending: PendingRequest) -> None:
        """Block until `pending` has its response and outputs. Raises one of `STREAM_ERRORS`."""

    @abstractmethod
    def cancel(self) -> None:
        """End the connection, so that the current and all later `receive_until` calls raise."""

    def close(self) -> None:
        """Cancel, and stop accessing the pending requests."""
        self.cancel()


class GrpcClientConnection(ClientConnection):
    """Every connection starts as one of these: call `send_handshake`, then `complete_handshake`."""

    uses_data_socket = False

    def __init__(self, channel: Channel, pending_requests: deque[PendingRequest]) -> None:
        self._channel = channel
        self._pending_requests = pending_requests
        self._outgoing_messages: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()
        self._incoming_frames: SimpleQueue[bytes | Exception] = SimpleQueue()
        self._start_time = time.monotonic()
        frames = itertools.chain.from_iterable(iter(self._outgoing_messages.get, None))
        self.stream = channel.open_stream(methods.PUSH_PULL, frames)
        chunks.raise_malloc_thresholds()

    def send_handshake(self, handshake: pb.Handshake) -> pb.HandshakeResponse:
        """Blocks until the server has responded."""
        self.send_request(pb.PushPullRequest(handshake=handshake))
        return pb.PushPullResponse.FromString(self.stream.read()).handshake

    def complete_handshake(
        self, response: pb.HandshakeResponse, poll_set: "PollSet"
    ) -> ClientConnection:
        """Return the connection for all later requests: to the offered data socket, or this one."""
        if response.HasField("data_socket"):
            round_trip_seconds = time.monotonic() - self._start_time
            data_socket = connect_data_socket(
                response.data_socket, self._channel.host, self._channel.config, round_trip_seconds
            )
            ack = pb.HandshakeAck(uses_data_socket=data_socket is not None)
            self.send_request(pb.PushPullRequest(handshake_ack=ack))
            if data_socket:
                return SocketClientConnection(data_socket, self, self._pending_requests, poll_set)
        # A signal handler that raised inside gRPC could leave one of its locks held and the whole
        # channel blocked, so the script's own thread does not wait there.
        threading.Thread(target=self._read_frames, name="stream-reader", daemon=True).start()
        return self

    def send_request(self, request: pb.PushPullRequest, arrays: Iterable[np.ndarray] = ()) -> None:
        self._outgoing_messages.put(chunks.encode_frames(request.SerializeToString(), arrays))

    def receive_until(self, pending: PendingRequest) -> None:
        while pending.response is None:
            oldest = self._pending_requests[0]
            response, chunk = chunks.decode_first_frame(self._pop_frame(), pb.PushPullResponse)
            if oldest.inline_outputs and not response.rejection_reason:
                assembler = chunks.ChunkAssembler(oldest.inline_outputs, chunk)
                while not assembler.is_complete:
                    assembler.add_frame(self._pop_frame())
            oldest.response = response
            self._pending_requests.popleft()

    def cancel(self) -> None:
        self._outgoing_messages.put(None)
        self.stream.cancel()

    def _pop_frame(self) -> bytes:
        if isinstance(frame := self._incoming_frames.get(), Exception):
            raise frame
        return frame

    def _read_frames(self) -> None:
        try:
            while True:
                self._incoming_frames.put(self.stream.read())
        except Exception as error:
            self._incoming_frames.put(error)


class SocketClientConnection(ClientConnection):
    """Ends together with the gRPC connection that negotiated it, and raises that one's errors."""

    uses_data_socket = True

    def __init__(
        self,
        data_socket: FramedSocket,
        grpc_connection: GrpcClientConnection,
        pending_requests: deque[PendingRequest],
        poll_set: "PollSet",
    ) -> None:
        self.socket = data_socket
        self._grpc_connection = grpc_connection
        self._pending_requests = pending_requests
        self._poll_set = poll_set
        self._partial_response: pb.PushPullResponse | None = None
        """A response whose arrays are still being read."""
        self._is_closed = False
        grpc_connection.stream.add_done_callback(data_socket.shutdown)

    def send_request(self, request: pb.PushPullRequest, arrays: Iterable[np.ndarray] = ()) -> None:
        if not self._is_closed:
            self.socket.queue_message(request.SerializeToString(), arrays)
            self._poll_set.add(self)
            self.handle_events(select.POLLOUT)

    def receive_until(self, pending: PendingRequest) -> None:
        while pending.response is None:
            if self._is_closed:
                self._raise_stream_error()
            self._poll_set.poll()

    def cancel(self) -> None:
        self.socket.shutdown()
        self._grpc_connection.cancel()

    def close(self) -> None:
        self._close_socket()
        self._grpc_connection.cancel()

    def handle_events(self, events: int) -> None:
        """Transfer what the socket allows without blocking. `events` are those of poll(2)."""
        try:
            if events == select.POLLOUT:
                self.socket.flush()
            else:  # A server reads the next request only after its response has been sent.
                self._read_responses()
        except BlockingIOError:
            pass
        except BaseException as error:
            # Also if a signal handler raised, because transferred bytes may not have been counted.
            self._close_socket()
            # A handler's TimeoutError is an OSError too, but has no errno.
            is_socket_error = isinstance(error, OSError) and error.errno
            if not (is_socket_error or isinstance(error, ConnectionClosedError)):
                raise

    def _read_responses(self) -> None:
        data_socket, pending_requests = self.socket, self._pending_requests
        while pending_requests:
            oldest = pending_requests[0]
            if self._partial_response is None:
                response = parse_header(data_socket.read_header(), pb.PushPullResponse)
                data_socket.expect_arrays(
                    () if response.rejection_reason else oldest.inline_outputs
                )
                self._partial_response = response
            data_socket.read_arrays()
            oldest.response, self._partial_response = self._partial_response, None
            pending_requests.popleft()
        self._poll_set.discard(self)

    def _close_socket(self) -> None:
        self._is_closed = True
        self._poll_set.discard(self)
        self.socket.shutdown()

    def _raise_stream_error(self) -> NoReturn:
        """If the server closed the socket, a gRPC status follows. A network fault sends none."""
        error = self._grpc_connection.stream.wait_for_error(_STATUS_TIMEOUT_SECONDS)
        raise error or ConnectionClosedError


class PollSet:
    """One thread's socket connections that have pending requests.

    While the thread waits for one of them, all of them transfer. If requests were sent shard by
    shard, all workers would queue at one server while the other servers' links were idle.
    """

    def __init__(self) -> None:
        self._connection_per_descriptor: dict[int, SocketClientConnection] = {}

    def add(self, connection: SocketClientConnection) -> None:
        self._connection_per_descriptor[connection.socket.file_descriptor] = connection

    def discard(self, connection: SocketClientConnection) -> None:
        self._connection_per_descriptor.pop(connection.socket.file_descriptor, None)

    def poll(self) -> None:
        """Block until a socket is ready, and let each ready connection transfer."""
        connections, poller = self._connection_per_descriptor, select.poll()
        for descriptor, connection in connections.items():
            events = select.POLLIN | select.POLLOUT * connection.socket.has_unsent_data
            poller.register(descriptor, events)
        for descriptor, events in poller.poll():
            connections[descriptor].handle_events(events)
