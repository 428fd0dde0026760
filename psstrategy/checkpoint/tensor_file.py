"""Zero-copy encoding and decoding of the safetensors format.

The safetensors library copies every tensor when it saves or loads, which costs a server too much
memory and time. The tests verify this module's output with the library.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

Tensors = dict[str, np.ndarray]

METADATA_KEY = "__metadata__"
LENGTH_PREFIX_BYTES = 8
_CODE_PREFIX_PER_KIND = {"f": "F", "i": "I", "u": "U"}


def _format_dtype(dtype: np.dtype) -> str:
    if dtype.kind == "b":
        return "BOOL"
    return f"{_CODE_PREFIX_PER_KIND[dtype.kind]}{dtype.itemsize * 8}"


def parse_dtype(code: str) -> np.dtype:
    return np.dtype(bool if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}")


class TensorLayout(Protocol):
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def encode_layout(
    tensors: Mapping[str, TensorLayout], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[str]]:
    """Return the start of a file, and the order in which the tensors must follow it."""
    header: dict[str, object] = {METADATA_KEY: dict(metadata)} if metadata else {}
    # The format allows no padding, so descending item size keeps every tensor aligned.
    names, offset = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0
    for name in names:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        offsets = offset, (offset := offset + math.prod(shape) * dtype.itemsize)
        header[name] = {"dtype": _format_dtype(dtype), "shape": shape, "data_offsets": offsets}
    return encode_header(header), names


def encode_tensors(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> list[memoryview]:
    """Return the buffers of a file in order. Contiguous tensors are not copied."""
    header, names = encode_layout(tensors, metadata)
    return [memoryview(header), *(get_tensor_bytes(tensors[name]) for name in names)]


def get_tensor_bytes(tensor: np.ndarray) -> memoryview:
    flat_tensor = np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).reshape(-1)
    return flat_tensor.view(np.uint8).data


def encode_header(header: Mapping[str, object]) -> bytes:
    header_json = json.dumps(header, separators=(",", ":")).encode()
    header_json += b" " * (-len(header_json) % LENGTH_PREFIX_BYTES)
    return len(header_json).to_bytes(LENGTH_PREFIX_BYTES, "little") + header_json


def decode_data_offset(content: bytes | memoryview) -> int:
    """Return the offset of the first tensor, from the first bytes of a file."""
    return LENGTH_PREFIX_BYTES + int.from_bytes(content[:LENGTH_PREFIX_BYTES], "little")


def decode_header(content: bytes | memoryview) -> tuple[dict[str, Any], int]:
    """Return the header of a valid file, and the offset of its first tensor."""
    data_offset = decode_data_offset(content)
    return json.loads(bytes(content[LENGTH_PREFIX_BYTES:data_offset])), data_offset


def decode_tensors(content: np.ndarray) -> Tensors:
    """Return the tensors as views of `content`, the bytes of a file."""
    header, data_offset = decode_header(content.data)
    header.pop(METADATA_KEY, None)
    return {
        name: content[data_offset:][slice(*entry["data_offsets"])]
        .view(parse_dtype(entry["dtype"]))
        .reshape(entry["shape"])
        for name, entry in header.items()
    }
