"""Loads an export for inference, with no server."""

import json

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.checkpoint.export import TABLES_METADATA_KEY, resolve_export_path
from psstrategy.checkpoint.export_names import find_row_keys, format_sparse_key
from psstrategy.checkpoint.row_encoding import EncodedRows
from psstrategy.checkpoint.storage import Storage, Url
from psstrategy.checkpoint.tensor_file import METADATA_KEY, Tensors, decode_header, decode_tensors
from psstrategy.errors import CheckpointError
from psstrategy.ids import as_ids
from psstrategy.tables import DenseSpec, SparseSpec, spec_from_record
from psstrategy.tables.sparse.versioned_rows import RowsVersion, VersionedRows


class ExportedModel:
    """Trained weights, mapped from their file.

    `dense` maps table names to arrays. `sparse` maps table names to (ascending ids, rows), and
    `sparse_specs` to their definitions. Rows in float16 or int8 become float32 when indexed.
    """

    def __init__(self, specs: list[DenseSpec | SparseSpec], tensors: Tensors) -> None:
        self.sparse_specs = {spec.name: spec for spec in specs if isinstance(spec, SparseSpec)}
        self.dense = {
            spec.name: tensors[spec.name] for spec in specs if isinstance(spec, DenseSpec)
        }
        self.sparse = {
            name: (tensors[format_sparse_key(name, "ids")], _select_rows(name, tensors))
            for name in self.sparse_specs
        }
        self._empty_tables: dict[str, RowsVersion] = {}
        """They give initial rows, to any number of threads."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_empty_tables": {}}

    def lookup(self, table: str, ids: ArrayLike) -> np.ndarray:
        """Return rows of shape `ids.shape + (dim,)`. An id with no row gets its initial row."""
        if table not in self.sparse:
            raise ValueError(
                f"the export has no sparse table {table!r}; it has {sorted(self.sparse)}"
            )
        id_array = as_ids(ids, table)
        flat_ids = id_array.ravel()
        stored_ids, stored_rows = self.sparse[table]
        indices = np.searchsorted(stored_ids, flat_ids)
        is_stored = indices < len(stored_ids)
        is_stored[is_stored] = stored_ids[indices[is_stored]] == flat_ids[is_stored]
        rows = np.empty((len(flat_ids), stored_rows.shape[1]), np.float32)
        if not is_stored.all():
            if table not in self._empty_tables:
                self._empty_tables[table] = VersionedRows(
                    self.sparse_specs[table]
                ).publish_version()
            self._empty_tables[table].read_rows(flat_ids, rows.ravel())
        rows[is_stored] = stored_rows[indices[is_stored]]
        return rows.reshape(*id_array.shape, rows.shape[1])


def _select_rows(table_name: str, tensors: Tensors) -> np.ndarray | EncodedRows:
    fields = {name: tensors[key] for name, key in find_row_keys(table_name, tensors).items()}
    if "values" in fields and fields["values"].dtype == np.float32:
        return fields["values"]
    return EncodedRows(fields)


def load_export(path: Url) -> ExportedModel:
    """Load a file that `export_checkpoint` wrote, or export.safetensors in a directory.

    `path` is a local path, which is mapped into memory, or an fsspec URL, which is downloaded.
    """
    storage, file_name = resolve_export_path(path)
    display_path = storage.format_path(file_name)
    try:
        content = _map_file(storage, file_name)
        metadata = decode_header(content.data)[0].get(METADATA_KEY) or {}
        if TABLES_METADATA_KEY not in metadata:
            raise CheckpointError(
                f"{display_path} was not written by `psstrategy checkpoint export`"
            )
        tensors = decode_tensors(content)
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"{display_path} is truncated or is not safetensors") from error
    specs = [spec_from_record(record) for record in json.loads(metadata[TABLES_METADATA_KEY])]
    return ExportedModel(specs, tensors)


def _map_file(storage: Storage, file_name: str) -> np.ndarray:
    """Writes to the result never reach the file."""
    if storage.is_local:
        return np.asarray(np.memmap(storage.get_full_path(file_name), np.uint8, mode="c"))
    content = np.empty(storage.get_size(file_name), np.uint8)
    storage.read_with_checksum(file_name, content.data)
    return content
