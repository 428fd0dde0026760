"""A PushPull message's header and inline arrays, as both kinds of connection see them."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

MAX_MESSAGE_BYTES = 32 << 20
"""For one protobuf message. Only tracked state comes near it."""

POLL_PAGE_BYTES = 1 << 20
"""A poll's response takes records until it reaches this size. The launcher then polls again."""

Header = TypeVar("Header", bound=Message)


def parse_header(serialized: memoryview | bytearray, header_type: type[Header]) -> Header:
    try:
        return header_type.FromString(bytes(serialized))
    except DecodeError as error:
        raise ValueError(f"malformed message: {error}") from None


def get_byte_views(arrays: Iterable[np.ndarray]) -> list[memoryview]:
    """The memory of each non-empty array, without a copy."""
    return [array.data.cast("B") for array in arrays if array.size]
