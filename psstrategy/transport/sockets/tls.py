"""TLS 1.3 on a data socket, with the job's certificate."""

import functools
import io
import socket
import ssl
from collections import deque
from pathlib import Path

from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.memory_file import create_memory_file
from psstrategy.transport.security import TlsConfig
from psstrategy.transport.sockets.framed_socket import FramedSocket, consume_bytes

_BATCH_BYTES = 256 << 10


def create_server_context(config: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    # `ssl` loads a key only from a path, and the key must not be written to disk.
    with io.FileIO(create_memory_file()) as file:
        path = Path(f"/proc/self/fd/{file.fileno()}")
        path.write_bytes(f"{config.certificate}\n{config.key}".encode())
        context.load_cert_chain(path)
    return context


@functools.lru_cache(maxsize=1)
def get_client_context(authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority.encode("ascii", "ignore").decode())
    return context


class TlsFramedSocket(FramedSocket):
    """Performs the TLS handshake on first use. Only the client passes `server_hostname`.

    An `SSLSocket` would make a system call for every 16 KiB, and could raise SIGPIPE.
    """

    def __init__(
        self, raw_socket: socket.socket, context: ssl.SSLContext, server_hostname: str | None = None
    ) -> None:
        super().__init__(raw_socket)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_hostname is None, server_hostname
        )
        self._unsent_ciphertext: deque[memoryview] = deque()
        self._ciphertext_buffer = memoryview(bytearray(_BATCH_BYTES))
        self._is_established = False

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._unsent_ciphertext or (self._unsent_views and self._is_established))

    @property
    def has_buffered_input(self) -> bool:
        return bool(self._buffered_input or self._incoming.pending or self._tls.pending())

    def flush(self) -> None:
        self._complete_handshake()
        self._send_ciphertext()
        while views := self._unsent_views:
            while views and self._outgoing.pending < _BATCH_BYTES:
                consume_bytes(views, self._tls.write(views[0][:_BATCH_BYTES]))
            self._send_ciphertext()

    def _read_into(self, target: memoryview) -> int:
        self._complete_handshake()
        size_bytes = 0
        while size_bytes < len(target):
            try:
                view = target[size_bytes : size_bytes + _BATCH_BYTES]
                if not (read_bytes := self._tls.read(len(view), view)):
                    raise ConnectionClosedError
                size_bytes += read_bytes  # type: ignore[operator]  # With a buffer, it is a count.
            except ssl.SSLWantReadError:
                if size_bytes:
                    break
                self._receive_ciphertext()
        return size_bytes

    def _complete_handshake(self) -> None:
        while not self._is_established:
            try:
                self._tls.do_handshake()
                self._is_established = True
            except ssl.SSLWantReadError:
                self._send_ciphertext()
                self._receive_ciphertext()

    def _send_ciphertext(self) -> None:
        if self._outgoing.pending:
            self._unsent_ciphertext.append(memoryview(self._outgoing.read()))
        self._send_views(self._unsent_ciphertext)

    def _receive_ciphertext(self) -> None:
        buffer = self._ciphertext_buffer
        self._incoming.write(buffer[: super()._read_into(buffer)])
