"""Rewrites an export without some rows, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from psstrategy.checkpoint.deletion.id_set import IdSet
from psstrategy.checkpoint.export_file import ExportFile
from psstrategy.checkpoint.export_names import find_row_keys, format_sparse_key
from psstrategy.checkpoint.tensor_file import METADATA_KEY, encode_header, parse_dtype


@dataclass(frozen=True)
class ExportEdit:
    export: ExportFile
    table_name: str
    row_indices: np.ndarray
    """The ascending indices of the rows to delete."""

    @classmethod
    def scan(cls, export: ExportFile, table_name: str, id_set: IdSet) -> "ExportEdit":
        index_arrays, offset = [np.empty(0, np.int64)], 0
        for ids in export.iter_slices(format_sparse_key(table_name, "ids")):
            indices = np.flatnonzero(id_set.contains(ids))
            id_set.record_rows(ids[indices])
            index_arrays.append(offset + indices)
            offset += len(ids)
        return cls(export, table_name, np.concatenate(index_arrays))

    def apply(self) -> None:
        if len(self.row_indices):
            self.export.storage.stream_atomically(self.export.path, self._iter_buffers)

    def _iter_buffers(self) -> Iterator[bytes | memoryview]:
        export, name = self.export, self.table_name
        table_keys = [format_sparse_key(name, "ids"), *find_row_keys(name, export.entries).values()]
        entries, data_bytes = {}, 0
        for key, entry in sorted(export.entries.items(), key=lambda item: item[1]["data_offsets"]):
            shape = list(entry["shape"])
            if key in table_keys:
                shape[0] -= len(self.row_indices)
            start = data_bytes
            data_bytes += math.prod(shape) * parse_dtype(entry["dtype"]).itemsize
            entries[key] = {**entry, "shape": shape, "data_offsets": (start, data_bytes)}
        yield encode_header({METADATA_KEY: export.metadata, **entries})
        for key in entries:
            offset = 0
            for tensor in export.iter_slices(key):
                bounds = self.row_indices.searchsorted([offset, offset + len(tensor)])
                indices = self.row_indices[slice(*bounds)] - offset
                offset += len(tensor)
                kept = np.delete(tensor, indices, axis=0) if key in table_keys else tensor
                yield kept.reshape(-1).view(np.uint8).data
