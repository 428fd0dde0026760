"""Inline arrays as the `chunk` field of consecutive gRPC messages, here called frames.

The frames are ordinary protobuf, but `chunk` is added and split off here, because a `bytes` field
would copy each array four more times.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from psstrategy.transport.serialization import Header, get_byte_views, parse_header

CHUNK_BYTES = 1 << 20
_CHUNK_TAG = b"\x0a"


def raise_malloc_thresholds() -> None:
    """Stop glibc from returning each chunk's pages to the system, which halves throughput.

    Freeing one large block raises its mmap and trim thresholds (see mallopt(3)).
    """
    np.empty(30 * CHUNK_BYTES, np.uint8)


def encode_frames(header: bytes, arrays: Iterable[np.ndarray]) -> Iterator[bytes]:
    """Yield the serialized `header` with the first chunk of `arrays`, then the other chunks."""
    views: list[memoryview] = []
    free_bytes = CHUNK_BYTES
    for view in get_byte_views(arrays):
        while len(view) > free_bytes:
            yield b"".join([_encode_prefix(CHUNK_BYTES), *views, view[:free_bytes], header])
            view, views, free_bytes, header = view[free_bytes:], [], CHUNK_BYTES, b""
        views.append(view)
        free_bytes -= len(view)
    yield b"".join([_encode_prefix(CHUNK_BYTES - free_bytes), *views, header]) if views else header


def decode_first_frame(frame: bytes, header_type: type[Header]) -> tuple[Header, memoryview]:
    """Return a message's header and its first chunk."""
    chunk, header = _split_frame(frame)
    return parse_header(header, header_type), chunk


class ChunkAssembler:
    """Copies the chunks of one message into the arrays that its header announced."""

    def __init__(self, arrays: Iterable[np.ndarray], first_chunk: memoryview) -> None:
        self._unfilled_views = deque(get_byte_views(arrays))
        self._copy_chunk(first_chunk)

    @property
    def is_complete(self) -> bool:
        return not self._unfilled_views

    def add_frame(self, frame: bytes) -> None:
        chunk, header = _split_frame(frame)
        if header or not chunk:
            raise ValueError("malformed message: fewer bytes were sent than announced")
        self._copy_chunk(chunk)

    def _copy_chunk(self, chunk: memoryview) -> None:
        while chunk:
            if not self._unfilled_views:
                raise ValueError("malformed message: more bytes were sent than announced")
            target = self._unfilled_views.popleft()
            size_bytes = min(len(target), len(chunk))
            target[:size_bytes], chunk = chunk[:size_bytes], chunk[size_bytes:]
            if size_bytes < len(target):
                self._unfilled_views.appendleft(target[size_bytes:])


def _encode_prefix(size_bytes: int) -> bytes:
    """The field's tag, and its length as a three-byte varint, which holds any chunk's."""
    varint = size_bytes & 0x7F | 0x80, size_bytes >> 7 & 0x7F | 0x80, size_bytes >> 14
    return _CHUNK_TAG + bytes(varint)


def _split_frame(frame: bytes) -> tuple[memoryview, memoryview]:
    """Return the chunk and the serialized header. Either may be empty."""
    view = memoryview(frame)
    if not frame.startswith(_CHUNK_TAG):
        return view[:0], view
    size_bytes = 0
    for index, byte in enumerate(frame[1:5]):
        size_bytes |= (byte & 0x7F) << 7 * index
        start = index + 2
        if byte < 0x80 and start + size_bytes <= len(frame):
            return view[start : start + size_bytes], view[start + size_bytes :]
        if byte < 0x80:
            break
    raise ValueError("malformed message: a chunk is longer than its frame")
