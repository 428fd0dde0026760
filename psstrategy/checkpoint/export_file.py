"""Reads parts of an export by byte range, so that memory does not grow with the file."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from psstrategy.checkpoint.export import TABLES_METADATA_KEY
from psstrategy.checkpoint.export_names import find_row_keys, format_sparse_key
from psstrategy.checkpoint.manifest import CorruptCheckpointError
from psstrategy.checkpoint.row_encoding import decode_rows
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.tensor_file import (
    LENGTH_PREFIX_BYTES,
    METADATA_KEY,
    decode_data_offset,
    decode_header,
    parse_dtype,
)
from psstrategy.tables import DenseSpec, SparseSpec, spec_from_record

CHUNK_BYTES = 16 << 20
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


@dataclass(frozen=True)
class ExportFile:
    storage: Storage = field(compare=False)
    path: str
    size_bytes: int
    metadata: dict[str, str]
    entries: dict[str, dict[str, Any]]
    """The header's `dtype`, `shape` and `data_offsets` of each tensor."""
    data_offset: int

    @classmethod
    def open(cls, storage: Storage, path: str) -> "ExportFile | None":
        """Return None if the file does not start with the header of an export."""
        size_bytes = storage.get_size(path)
        prefix = storage.read_range(path, 0, min(LENGTH_PREFIX_BYTES, size_bytes))
        if (data_offset := decode_data_offset(prefix)) > min(size_bytes, _MAX_HEADER_BYTES):
            return None
        try:
            header, _ = decode_header(storage.read_range(path, 0, data_offset))
            if TABLES_METADATA_KEY not in header[METADATA_KEY]:
                return None
        except (ValueError, KeyError, TypeError):
            return None
        return cls(storage, path, size_bytes, header.pop(METADATA_KEY), header, data_offset)

    def __str__(self) -> str:
        return self.storage.format_path(self.path)

    def list_specs(self) -> list[DenseSpec | SparseSpec]:
        return list(map(spec_from_record, json.loads(self.metadata[TABLES_METADATA_KEY])))

    def verify_size(self) -> None:
        data_bytes = max((entry["data_offsets"][1] for entry in self.entries.values()), default=0)
        if self.size_bytes != (expected_bytes := self.data_offset + data_bytes):
            raise CorruptCheckpointError(
                f"{self} has {self.size_bytes:,} bytes, expected {expected_bytes:,}"
            )

    def read_values(self, key: str, start: int, stop: int) -> np.ndarray:
        """Return the range `start:stop` of the flattened tensor `key`, read-only."""
        dtype = parse_dtype(self.entries[key]["dtype"])
        offset = self.data_offset + self.entries[key]["data_offsets"][0]
        content = self.storage.read_range(
            self.path, offset + start * dtype.itemsize, offset + stop * dtype.itemsize
        )
        if len(content) != (stop - start) * dtype.itemsize:
            raise CorruptCheckpointError(f"{self} was truncated while it was read")
        return np.frombuffer(content, dtype)

    def iter_slices(self, key: str, slice_length: int | None = None) -> Iterator[np.ndarray]:
        """Yield consecutive slices of tensor `key` along its first axis."""
        length, *element_shape = self.entries[key]["shape"] or [1]
        element_size = math.prod(element_shape)
        slice_length = slice_length or _compute_slice_length(element_size)
        for start in range(0, length, slice_length):
            stop = min(start + slice_length, length)
            values = self.read_values(key, start * element_size, stop * element_size)
            yield values.reshape(stop - start, *element_shape)

    def count_rows(self, table_name: str) -> int:
        return self.entries[format_sparse_key(table_name, "ids")]["shape"][0]

    def iter_rows(self, spec: SparseSpec) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (ids, values) chunks of a sparse table."""
        slice_length = _compute_slice_length(spec.dim + 2)
        keys = {"ids": format_sparse_key(spec.name, "ids")} | find_row_keys(spec.name, self.entries)
        for chunks in zip(
            *(self.iter_slices(key, slice_length) for key in keys.values()), strict=True
        ):
            fields = dict(zip(keys, chunks, strict=True))
            yield fields["ids"], decode_rows(fields)


def _compute_slice_length(floats_per_element: int) -> int:
    return max(CHUNK_BYTES // (4 * max(floats_per_element, 1)), 1)
