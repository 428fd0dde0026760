"""Messages on a socket, sent from their arrays and received into their arrays with no other copy.

A message is the length of its header (uint32) and of its arrays (uint64), then those two.
"""

import contextlib
import itertools
import socket
import struct
import weakref
from collections import deque
from collections.abc import Iterable

import numpy as np

from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.serialization import MAX_MESSAGE_BYTES, get_byte_views

_LENGTH_PREFIX = struct.Struct("<IQ")
_READ_AHEAD_BYTES = 16 << 10
_MAX_VIEWS_PER_SEND = 256


class FramedSocket:
    """Non-blocking: a call that would block raises BlockingIOError, and continues when repeated.

    Any other OSError, or a ConnectionClosedError, is final. One thread uses the socket, and any
    thread may call `shutdown`.
    """

    def __init__(self, raw_socket: socket.socket) -> None:
        raw_socket.setblocking(False)
        if raw_socket.family != socket.AF_UNIX:
            raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file_descriptor = raw_socket.fileno()
        self._socket = raw_socket
        self._unsent_views: deque[memoryview] = deque()
        self._unfilled_views: deque[memoryview] = deque()
        self._buffered_input = bytearray()
        self._read_ahead_view = memoryview(bytearray(_READ_AHEAD_BYTES))
        self._announced_array_bytes = 0
        # If it is closed only when unreferenced, no thread can use a reassigned descriptor.
        self.close = weakref.finalize(self, raw_socket.close)
        self.close.atexit = False

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._unsent_views)

    @property
    def has_buffered_input(self) -> bool:
        """Whether a read may succeed although the descriptor is not readable."""
        return bool(self._buffered_input)

    def queue_message(self, header: bytes, arrays: Iterable[np.ndarray] = ()) -> None:
        """`flush` sends the message. Until then, `arrays` must not be modified."""
        views = get_byte_views(arrays)
        prefix = _LENGTH_PREFIX.pack(len(header), sum(map(len, views)))
        self._unsent_views += (memoryview(prefix + header), *views)

    def flush(self) -> None:
        self._send_views(self._unsent_views)

    def read_header(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytearray:
        """Return the next message's header. `expect_arrays` and `read_arrays` must follow."""
        buffer = self._buffered_input
        while True:
            if len(buffer) >= _LENGTH_PREFIX.size:
                header_bytes, self._announced_array_bytes = _LENGTH_PREFIX.unpack_from(buffer)
                if header_bytes > max_bytes:
                    raise ValueError(f"malformed message: a header of {header_bytes:,} bytes")
                if len(buffer) >= (end := _LENGTH_PREFIX.size + header_bytes):
                    header = buffer[_LENGTH_PREFIX.size : end]
                    del buffer[:end]
                    return header
            buffer += self._read_ahead_view[: self._read_into(self._read_ahead_view)]

    def expect_arrays(self, arrays: Iterable[np.ndarray]) -> int:
        """Set the destination of `read_arrays`. Returns its size in bytes."""
        self._unfilled_views += get_byte_views(arrays)
        size_bytes = sum(map(len, self._unfilled_views))
        if size_bytes != self._announced_array_bytes:
            raise ValueError(
                f"malformed message: its arrays take {size_bytes:,} bytes, "
                f"not {self._announced_array_bytes:,}"
            )
        return size_bytes

    def read_arrays(self) -> None:
        views, buffer = self._unfilled_views, self._buffered_input
        while views:
            if size_bytes := min(len(buffer), len(views[0])):
                views[0][:size_bytes] = buffer[:size_bytes]
                del buffer[:size_bytes]
            consume_bytes(views, size_bytes or self._read_into(views[0]))

    def shutdown(self) -> None:
        with contextlib.suppress(OSError):  # The peer may have closed first.
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send_views(self, views: deque[memoryview]) -> None:
        while views:
            batch = itertools.islice(views, _MAX_VIEWS_PER_SEND)
            consume_bytes(views, self._socket.sendmsg(batch, (), socket.MSG_NOSIGNAL))

    def _read_into(self, target: memoryview) -> int:
        if size_bytes := self._socket.recv_into(target):
            return size_bytes
        raise ConnectionClosedError


def consume_bytes(views: deque[memoryview], size_bytes: int) -> None:
    """Remove the first `size_bytes` bytes from `views`."""
    while size_bytes:
        view = views.popleft()
        if size_bytes < len(view):
            views.appendleft(view[size_bytes:])
            return
        size_bytes -= len(view)
