"""The representation of a typed table's values in float32 storage.

Each 16 bits of the little-endian values are one float32 from 0 to 65535, called a word. Words are
always finite, so storage, transport and checkpoints need no special case for typed tables.
"""

import math

import numpy as np

OPAQUE_DTYPE = "opaque"
"""The dtype of float32 data that only workers interpret. It is not part of the model."""

TYPED_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
ADDITIVE_DTYPES = ("int32", "int64", "float64")
"""The dtypes of the tables to which a push may add."""


def count_words(dtype: str, shape: tuple[int, ...]) -> int:
    if dtype == OPAQUE_DTYPE:
        return math.prod(shape)
    return -(-math.prod(shape) * np.dtype(dtype).itemsize // 2)


def encode_words(values: np.ndarray) -> np.ndarray:
    content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if len(content) % 2:
        content = np.append(content, np.uint8(0))
    return content.view(np.uint16).astype(np.float32)


def decode_words(words: np.ndarray, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if dtype == OPAQUE_DTYPE:
        return words.reshape(shape)
    return words.astype(np.uint16).view(dtype)[: math.prod(shape)].reshape(shape)
