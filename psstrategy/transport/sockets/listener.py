"""A server's side of the data socket's handshake."""

import asyncio
import contextlib
import functools
import hmac
import secrets
import socket
import ssl
from collections.abc import Container
from dataclasses import dataclass

from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.security import TlsConfig, is_data_socket_enabled
from psstrategy.transport.sockets.async_socket import AsyncFramedSocket
from psstrategy.transport.sockets.framed_socket import FramedSocket
from psstrategy.transport.sockets.ports import listen_on_configured_port, listen_on_default_port
from psstrategy.transport.sockets.tls import TlsFramedSocket, create_server_context

_TOKEN_BYTES = 32
_MAX_UNEXPECTED_CONNECTIONS = 64
_ACCEPT_PAUSE_SECONDS = 0.1


@dataclass(eq=False)
class OpenOffer:
    """An offer whose client token is still valid."""

    message: pb.DataSocketOffer
    authenticated_socket: AsyncFramedSocket | None = None


class DataSocketListener:
    """Listens on one TCP port and one Unix socket from `start` to `close`, on the event loop.

    A connection must present the client token of an open offer. Offers are open only during a
    stream's handshake, and while there is none, every connection is closed unread. Otherwise the
    unauthenticated ones are bounded in number, and the oldest is evicted, so that idle connections
    cannot lock a worker out.
    """

    def __init__(self, tls: TlsConfig | None) -> None:
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._tcp_listener: socket.socket | None = None
        self._unix_listener: socket.socket | None = None
        self._required_grpc_port: int | None = None
        self._open_offers: set[OpenOffer] = set()
        self._unauthenticated: dict[AsyncFramedSocket, asyncio.Task[None]] = {}
        """Oldest first."""

    def start(
        self, host: str, grpc_port: int, data_port: int | None, reserved_ports: Container[int] = ()
    ) -> None:
        """Without a `data_port`, use the default for `grpc_port`, unless in `reserved_ports`."""
        if not is_data_socket_enabled():
            return
        if data_port is None:
            self._tcp_listener = listen_on_default_port(host, grpc_port, reserved_ports)
        else:
            self._tcp_listener = listen_on_configured_port(host, data_port)
        # A worker that dialed another port came through a proxy or a tunnel. The data port is
        # probably not forwarded there, unless an operator chose it.
        self._required_grpc_port = None if data_port else grpc_port
        with contextlib.suppress(OSError):  # A sandbox may forbid Unix sockets.
            # In Linux's abstract namespace, so that a killed job leaves no file.
            name = f"\0psstrategy-{secrets.token_hex(16)}"
            self._unix_listener = socket.create_server(
                name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN
            )
        for listener in filter(None, (self._tcp_listener, self._unix_listener)):
            listener.setblocking(False)
            self._watch_listener(listener)

    def close(self) -> None:
        for listener in filter(None, (self._tcp_listener, self._unix_listener)):
            self._loop.remove_reader(listener)
            listener.close()
        self._tcp_listener = self._unix_listener = None
        self._drop_unauthenticated(max_count=0)

    def open_offer(self, request: pb.DataSocketRequest, is_same_host: bool) -> OpenOffer | None:
        """Issue one-time tokens, unless the worker cannot have a data socket."""
        if self._unix_listener and is_same_host and request.is_loopback:
            message = pb.DataSocketOffer(unix_socket_name=self._unix_listener.getsockname())
        elif self._tcp_listener and self._required_grpc_port in (None, request.grpc_port):
            message = pb.DataSocketOffer(tcp_port=self._tcp_listener.getsockname()[1])
        else:
            return None
        message.client_token = secrets.token_bytes(_TOKEN_BYTES)
        message.server_token = secrets.token_bytes(_TOKEN_BYTES)
        self._open_offers.add(offer := OpenOffer(message))
        return offer

    def close_offer(self, offer: OpenOffer, is_accepted: bool) -> AsyncFramedSocket | None:
        """Revoke the tokens. If the worker accepted the offer, the caller now owns its socket."""
        self._open_offers.remove(offer)
        if offer.authenticated_socket and not is_accepted:
            self._drop_connection(offer.authenticated_socket)
        if not self._open_offers:
            self._drop_unauthenticated(max_count=0)
        return offer.authenticated_socket if is_accepted else None

    def _watch_listener(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept_connection, listener)

    def _accept_connection(self, listener: socket.socket) -> None:
        try:
            raw_socket, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Out of file descriptors or memory. The listener stays readable.
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._watch_listener, listener)
            return
        if not self._open_offers:
            raw_socket.close()
            return
        try:
            connection = AsyncFramedSocket(self._wrap_socket(raw_socket))
        except OSError:
            raw_socket.close()
            return
        self._unauthenticated[connection] = asyncio.create_task(self._authenticate(connection))
        self._drop_unauthenticated(max_count=len(self._open_offers) + _MAX_UNEXPECTED_CONNECTIONS)

    def _wrap_socket(self, raw_socket: socket.socket) -> FramedSocket:
        if raw_socket.family != socket.AF_UNIX and self._tls_context:
            return TlsFramedSocket(raw_socket, self._tls_context)
        return FramedSocket(raw_socket)

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext | None:
        return create_server_context(self._tls) if self._tls else None

    async def _authenticate(self, connection: AsyncFramedSocket) -> None:
        with contextlib.suppress(ConnectionClosedError, ValueError):
            if offer := self._find_unused_offer(await connection.read_header(_TOKEN_BYTES)):
                offer.authenticated_socket = connection
                await connection.send_message(offer.message.server_token)
                del self._unauthenticated[connection]
                return
        self._drop_connection(connection)

    def _find_unused_offer(self, client_token: bytearray) -> OpenOffer | None:
        for offer in self._open_offers:
            if hmac.compare_digest(client_token, offer.message.client_token):
                return None if offer.authenticated_socket else offer
        return None

    def _drop_unauthenticated(self, max_count: int) -> None:
        while len(self._unauthenticated) > max_count:
            self._drop_connection(next(iter(self._unauthenticated)))

    def _drop_connection(self, connection: AsyncFramedSocket) -> None:
        if task := self._unauthenticated.pop(connection, None):
            task.cancel()
        connection.close()
