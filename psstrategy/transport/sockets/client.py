"""A worker's side of the data socket's handshake."""

import contextlib
import hmac
import math
import select
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.sockets.framed_socket import FramedSocket
from psstrategy.transport.sockets.tls import TlsFramedSocket, get_client_context

T = TypeVar("T")

# A firewall may silently drop the connection attempt. Both timeouts grow with the round-trip time.
_CONNECT_TIMEOUT_SECONDS = 0.1
_HANDSHAKE_TIMEOUT_SECONDS = 2.0
_MAX_ROUND_TRIP_SECONDS = 1.0
_MAX_KEEPALIVE_TIMEOUT_SECONDS = 86_400  # Linux rejects much longer timers.


def connect_data_socket(
    offer: pb.DataSocketOffer, host: str, config: ConnectionConfig, round_trip_seconds: float
) -> FramedSocket | None:
    """Connect to the data socket in `offer` and authenticate both sides, or return None.

    `host` is the one that was dialed for gRPC. `round_trip_seconds` may be an overestimate.
    """
    round_trip_seconds = min(round_trip_seconds, _MAX_ROUND_TRIP_SECONDS)
    with (
        contextlib.suppress(OSError, ConnectionClosedError, ValueError),
        contextlib.ExitStack() as close_on_failure,
    ):
        if offer.unix_socket_name:
            raw_socket = close_on_failure.enter_context(socket.socket(socket.AF_UNIX))
            raw_socket.settimeout(_CONNECT_TIMEOUT_SECONDS)
            raw_socket.connect(offer.unix_socket_name)
        else:
            timeout_seconds = _CONNECT_TIMEOUT_SECONDS + 2 * round_trip_seconds
            raw_socket = socket.create_connection((host, offer.tcp_port), timeout_seconds)
            close_on_failure.enter_context(raw_socket)
            _enable_keepalive(raw_socket, config.heartbeat_timeout)
        framed_socket = (
            TlsFramedSocket(raw_socket, get_client_context(config.tls.authority), host)
            if config.tls and offer.tcp_port
            else FramedSocket(raw_socket)
        )
        deadline = time.monotonic() + _HANDSHAKE_TIMEOUT_SECONDS + 4 * round_trip_seconds
        if _exchange_tokens(framed_socket, offer, deadline):
            close_on_failure.pop_all()
            return framed_socket
    return None


def _enable_keepalive(raw_socket: socket.socket, timeout_seconds: float) -> None:
    """The network can drop this connection alone, which the gRPC stream's pings would not show."""
    timeout_seconds = min(timeout_seconds, _MAX_KEEPALIVE_TIMEOUT_SECONDS)
    raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        raw_socket.setsockopt(socket.IPPROTO_TCP, option, math.ceil(timeout_seconds / 8))
    timeout_ms = math.ceil(1000 * timeout_seconds)
    raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


def _exchange_tokens(
    framed_socket: FramedSocket, offer: pb.DataSocketOffer, deadline: float
) -> bool:
    """Returns whether the peer is the server that made `offer`."""
    framed_socket.queue_message(offer.client_token)
    run_blocking(framed_socket, framed_socket.flush, deadline)
    token = run_blocking(
        framed_socket, lambda: framed_socket.read_header(len(offer.server_token)), deadline
    )
    return hmac.compare_digest(token, offer.server_token)


def run_blocking(framed_socket: FramedSocket, operation: Callable[[], T], deadline: float) -> T:
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        with contextlib.suppress(BlockingIOError):
            return operation()
        poller = select.poll()
        events = select.POLLIN | select.POLLOUT * framed_socket.has_unsent_data
        poller.register(framed_socket.file_descriptor, events)
        poller.poll(1000 * remaining_seconds)
    raise TimeoutError
