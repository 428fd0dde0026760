"""A worker's long-lived PushPull stream to one shard, across reconnections."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from psstrategy.retry import RetryPolicy, call_with_retries
from psstrategy.transport.arena import INLINE, MAX_INLINE_BYTES, Arena
from psstrategy.transport.client_connections import (
    ClientConnection,
    GrpcClientConnection,
    PendingRequest,
    PollSet,
)
from psstrategy.transport.errors import ConnectionClosedError, SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.rpc.status import STREAM_ERRORS, decode_status, is_connection_loss
from psstrategy.transport.sockets.circuit_breaker import DataSocketCircuitBreaker

_RETRY_DELAY_SECONDS = 0.15


class ShardStream:
    """Sends requests without blocking, and reads their responses in order.

    When the connection breaks, the pending requests are resent on a new one, up to `max_retries`
    times, and the shard ignores duplicate pushes. One thread uses a stream, and any thread may
    call `abort`. The streams of one thread share a `poll_set`.
    """

    def __init__(
        self,
        channel: Channel,
        session: pb.SessionId,
        stream_index: int,
        arena: Arena,
        max_retries: int,
        poll_set: PollSet,
        circuit_breaker: DataSocketCircuitBreaker,
    ) -> None:
        self.server_name = channel.server_name
        self.waiting_since: float | None = None
        """The `time.monotonic()` at which the call in progress began."""
        self._channel, self._session, self._stream_index = channel, session, stream_index
        self._arena, self._poll_set, self._circuit_breaker = arena, poll_set, circuit_breaker
        self._retry_policy = RetryPolicy(
            is_connection_loss, _RETRY_DELAY_SECONDS, max_retries, skip_first_delay=True
        )
        self._pending_requests: deque[PendingRequest] = deque()
        self._connection: ClientConnection | None = None
        self._uses_shared_memory = False
        self._announced_segment_count = 0
        self._failure: Exception | None = None

    @property
    def connection(self) -> ClientConnection | None:
        return self._connection

    def connect(self) -> None:
        """Does nothing if the stream is connected."""
        if self._connection is None or self._failure:
            self._receive_with_retries(None)

    def send_request(
        self,
        request: pb.PushPullRequest,
        inputs: Sequence[np.ndarray] = (),
        outputs: Sequence[np.ndarray] = (),
    ) -> PendingRequest:
        """The arrays are leased to the server, for as long as the .proto states."""
        self.connect()
        pending = PendingRequest(request, inputs, outputs)
        self._pending_requests.append(pending)
        self.waiting_since = time.monotonic()
        try:
            self._transmit(pending)
        except BaseException:
            self.disconnect()  # A signal handler raised, and the request may be partly sent.
            raise
        finally:
            self.waiting_since = None
        return pending

    def wait_for_response(self, pending: PendingRequest) -> pb.PushPullResponse:
        """When it returns, the request's outputs are filled."""
        while pending.response is None:
            self._receive_with_retries(pending)
        return pending.response

    def abort(self, reason: Exception) -> None:
        """Make the current and all later calls raise `reason`."""
        self._failure = self._failure or reason
        if connection := self._connection:
            connection.cancel()

    def record_data_socket_failure(self) -> None:
        """For a failure that the gRPC stream did not report. Does nothing without a data socket."""
        connection = self._connection
        if connection and connection.uses_data_socket and not self._failure:
            self._circuit_breaker.record_failure(self.server_name)

    def disconnect(self) -> None:
        """The next call reconnects. Unlike `abort`, this is for the thread that uses the stream."""
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def close(self) -> None:
        """Disconnect permanently, and drop every reference to the requests' arrays."""
        # A raised exception references its frames and their arrays, so it is replaced.
        self._failure = SupersededError(f"the stream to {self.server_name} is closed")
        self.disconnect()
        self._pending_requests.clear()

    def _receive_with_retries(self, pending: PendingRequest | None) -> None:
        try:
            call_with_retries(lambda: self._receive_until(pending), self._retry_policy)
        except STREAM_ERRORS as error:
            self.abort(decode_status(error, self.server_name))
        else:
            return
        assert self._failure is not None
        raise self._failure

    def _receive_until(self, pending: PendingRequest | None) -> None:
        """Connect if necessary, and read the responses up to that of `pending`."""
        if self._failure:
            raise self._failure
        self.waiting_since = time.monotonic()
        try:
            connection = self._connection or self._open_connection()
            if pending:
                connection.receive_until(pending)
        except BaseException as error:
            if isinstance(error, ConnectionClosedError):
                self.record_data_socket_failure()
            self.disconnect()  # Also if a signal handler raised: a response may be partly read.
            raise
        finally:
            self.waiting_since = None

    def _open_connection(self) -> ClientConnection:
        self._connection = connection = GrpcClientConnection(self._channel, self._pending_requests)
        if self._failure:  # `abort` ran before there was a connection to cancel.
            connection.cancel()
        response = connection.send_handshake(self._build_handshake())
        self._connection = connection.complete_handshake(response, self._poll_set)
        self._uses_shared_memory, self._announced_segment_count = response.uses_shared_memory, 1
        for pending in self._pending_requests:
            self._transmit(pending)
        return self._connection

    def _build_handshake(self) -> pb.Handshake:
        handshake = pb.Handshake(session=self._session, stream_index=self._stream_index)
        if self._arena.is_shareable:
            handshake.first_segment.CopyFrom(self._arena.segments[0])
        if self._circuit_breaker.allows_data_socket(self.server_name):
            handshake.data_socket.grpc_port = self._channel.port
            handshake.data_socket.is_loopback = self._channel.is_loopback
        return handshake

    def _transmit(self, pending: PendingRequest) -> None:
        """Set the arrays' locations for the current connection, and send the request."""
        request = pending.request
        del request.array_locations[:], request.new_segments[:]
        if self._uses_shared_memory:
            pending.inputs = [self._move_to_arena(array) for array in pending.inputs]
            locations = list(map(self._arena.get_location, (*pending.inputs, *pending.outputs)))
            request.new_segments.extend(self._arena.segments[self._announced_segment_count :])
            self._announced_segment_count += len(request.new_segments)
        else:
            locations = [INLINE] * (len(pending.inputs) + len(pending.outputs))
        request.array_locations.extend(locations)
        pending.inline_outputs = _select_inline(pending.outputs, locations[len(pending.inputs) :])
        assert self._connection is not None
        self._connection.send_request(request, _select_inline(pending.inputs, locations))

    def _move_to_arena(self, array: np.ndarray) -> np.ndarray:
        """Return `array` if it is small or already in the arena, and otherwise a copy there."""
        if array.nbytes <= MAX_INLINE_BYTES or self._arena.get_location(array) != INLINE:
            return array
        shared_array = self._arena.allocate_array(array.size, array.dtype)
        shared_array[:] = array.ravel()
        return shared_array


def _select_inline(arrays: Sequence[np.ndarray], locations: Sequence[int]) -> list[np.ndarray]:
    return [array for array, location in zip(arrays, locations, strict=False) if location == INLINE]
