"""Serialization of optimizer state to one flat float32 array. Loading it executes no code.

The array has the length of a JSON document, that document, and the tensors that it references.
Finite float32 tensors are stored as they are, and all else as the words of `typed_values`.
"""

import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from psstrategy.tables import all_finite
from psstrategy.tables.typed_values import count_words, decode_words, encode_words

_LENGTH_WORD_COUNT = count_words("int64", ())
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_SEQUENCE_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, torch.Size)}

MISSING_PARAMETER = object()
"""Decoded in place of a parameter that the model lacks, or has with another shape."""


class StateEncoder:
    """A parameter is stored as a reference by name, and a repeated tensor only once."""

    def __init__(self, name_per_parameter: Mapping[torch.Tensor, str]) -> None:
        self._name_per_parameter = name_per_parameter
        self._tensors: list[torch.Tensor] = []
        self._index_per_tensor_id: dict[int, int] = {}

    def encode_value(self, value: Any) -> Any:
        """Return the JSON form of `value`. Raises TypeError for an unsupported type."""
        value_type = type(value)
        if value_type in _SCALAR_TYPES:
            return value
        if isinstance(value, torch.Tensor):
            if (name := self._name_per_parameter.get(value)) is not None:
                return ["parameter", name, value.shape]
            if id(value) not in self._index_per_tensor_id:
                self._index_per_tensor_id[id(value)] = len(self._tensors)
                self._tensors.append(value)
            return ["tensor", self._index_per_tensor_id[id(value)]]
        if isinstance(value, dict):
            return ["dict", *(self.encode_value(item) for pair in value.items() for item in pair)]
        if _SEQUENCE_TYPES.get(value_type.__name__) is value_type:
            return [value_type.__name__, *map(self.encode_value, value)]
        if value_type is deque:
            return ["deque", value.maxlen, *map(self.encode_value, value)]
        if isinstance(value, np.generic):
            return self.encode_value(value.item())
        if isinstance(value, np.ndarray):
            return ["array", self.encode_value(torch.tensor(value))]
        if isinstance(value, torch.Generator):
            return ["generator", value.device.type, self.encode_value(value.get_state())]
        raise TypeError(
            f"it holds a {value_type.__name__}; use numbers, strings, tensors, arrays, lists, "
            "tuples, sets, deques and dicts"
        )

    def list_parts(self, root: Any) -> list[np.ndarray]:
        """Return arrays to concatenate, which may alias the tensors. `root` is in JSON form."""
        descriptions, parts = [], []
        for tensor in self._tensors:
            dense_tensor = tensor.to_dense() if tensor.is_sparse else tensor
            values = dense_tensor.numpy(force=True) if tensor.dtype is torch.float32 else None
            is_native = values is not None and all_finite(values)
            parts.append(values if values is not None and is_native else _encode_bits(dense_tensor))
            sparse_dim = tensor.sparse_dim() if tensor.is_sparse else 0
            dtype = None if is_native else str(tensor.dtype).removeprefix("torch.")
            descriptions.append((tensor.shape, dtype, tensor.is_cpu, sparse_dim))
        document = json.dumps([root, descriptions], separators=(",", ":")).encode()
        length_words = encode_words(np.array(len(document), np.int64))
        return [length_words, encode_words(np.frombuffer(document, np.uint8)), *parts]


def decode_state(
    values: np.ndarray, parameter_per_name: Mapping[str, torch.Tensor], device: torch.device
) -> Any:
    """Return the encoded root, or None for zeros. `device` is for the non-CPU tensors."""
    if not (length := int(decode_words(values[:_LENGTH_WORD_COUNT], "int64", ()))):
        return None
    offset = _LENGTH_WORD_COUNT + count_words("uint8", (length,))
    document = decode_words(values[_LENGTH_WORD_COUNT:offset], "uint8", (length,))
    root, descriptions = json.loads(document.tobytes())
    tensors = []
    for shape, dtype_name, is_cpu, sparse_dim in descriptions:
        dtype = getattr(torch, dtype_name or "float32")
        byte_count = math.prod(shape) * dtype.itemsize
        size = count_words("uint8", (byte_count,)) if dtype_name else math.prod(shape)
        part, offset = values[offset : offset + size], offset + size
        content = decode_words(part, "uint8", (byte_count,)) if dtype_name else part.view(np.uint8)
        tensor = torch.empty(shape, dtype=dtype)
        tensor.view(-1).view(torch.uint8).numpy()[:] = content
        tensor = tensor.to_sparse(sparse_dim) if sparse_dim else tensor
        tensors.append(tensor if is_cpu else tensor.to(device))

    def decode_value(value: Any) -> Any:
        match value:
            case ["tensor", index]:
                return tensors[index]
            case ["parameter", name, shape]:
                parameter = parameter_per_name.get(name)
                is_same = parameter is not None and list(parameter.shape) == shape
                return parameter if is_same else MISSING_PARAMETER
            case ["dict", *items]:
                pairs = zip(map(decode_value, items[::2]), items[1::2], strict=True)
                return {
                    key: decode_value(item) for key, item in pairs if key is not MISSING_PARAMETER
                }
            case ["deque", max_length, *items]:
                return deque(map(decode_value, items), max_length)
            case ["array", item]:
                return decode_value(item).numpy()
            case ["generator", device_type, item]:
                generator = torch.Generator("cpu" if device_type == "cpu" else device)
                return generator.set_state(decode_value(item))
            case [type_name, *items]:
                return _SEQUENCE_TYPES[type_name]([decode_value(item) for item in items])
        return value

    return decode_value(root)


def _encode_bits(tensor: torch.Tensor) -> np.ndarray:
    return encode_words(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
