"""Messages that may exceed `MAX_MESSAGE_BYTES`, as streams of chunks that end with an empty one."""

from collections.abc import Awaitable, Callable, Iterator

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue

from psstrategy.transport.rpc.chunks import CHUNK_BYTES


def split_message(message: Message) -> Iterator[BytesValue]:
    serialized = message.SerializeToString()
    for offset in range(0, len(serialized), CHUNK_BYTES):
        yield BytesValue(value=serialized[offset : offset + CHUNK_BYTES])
    yield BytesValue()


def join_chunks(read_chunk: Callable[[], BytesValue]) -> bytes:
    return b"".join(iter(lambda: read_chunk().value, b""))


async def join_chunks_async(read_chunk: Callable[[], Awaitable[BytesValue]]) -> bytearray:
    serialized = bytearray()
    while chunk := (await read_chunk()).value:
        serialized += chunk
    return serialized
