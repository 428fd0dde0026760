"""The tensors of an export, staged on disk, because a safetensors header needs their sizes."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from psstrategy.checkpoint.export_names import format_sparse_key
from psstrategy.checkpoint.manifest import Manifest
from psstrategy.checkpoint.non_finite import has_non_finite_value
from psstrategy.checkpoint.row_encoding import encode_rows
from psstrategy.checkpoint.row_sorter import Extent, RowSorter, SpillFile
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.tensor_file import encode_layout, get_tensor_bytes
from psstrategy.checkpoint.weights import list_sparse_specs, read_dense_weights, read_sparse_weights
from psstrategy.errors import CheckpointError
from psstrategy.tables import SparseSpec


@dataclass
class _StagedTensor:
    dtype: np.dtype
    shape: tuple[int, ...]
    extents: list[Extent] = field(default_factory=list)


class ExportContent:
    """Reads `manifest`. Sparse tables pass through two temporary files in `spill_directory`."""

    def __init__(
        self, storage: Storage, manifest: Manifest, dtype: str, spill_directory: str | None
    ) -> None:
        self._dense_tables, self.non_finite_tables = read_dense_weights(storage, manifest)
        self._dtype = dtype
        self._staged_tensors: dict[str, _StagedTensor] = {}
        self._spill_file = SpillFile(spill_directory)
        specs = list_sparse_specs(manifest)
        try:
            with contextlib.closing(SpillFile(spill_directory)) as run_file:
                sorters = {spec.name: RowSorter(run_file, spec.dim) for spec in specs}
                read_sparse_weights(storage, manifest, sorters)
                for spec in specs:
                    self._stage_table(spec, sorters[spec.name])
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not isinstance(error, CheckpointError):
                directory = spill_directory or tempfile.gettempdir()
                raise CheckpointError(f"cannot stage the export in {directory}: {error}") from error
            raise

    def iter_buffers(self, metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
        header, keys = encode_layout({**self._dense_tables, **self._staged_tensors}, metadata)
        yield header
        for key in keys:
            if key in self._dense_tables:
                yield get_tensor_bytes(self._dense_tables[key])
            else:
                for extent in self._staged_tensors[key].extents:
                    yield self._spill_file.read_array(extent).data

    def close(self) -> None:
        self._spill_file.close()

    def _stage_table(self, spec: SparseSpec, sorter: RowSorter) -> None:
        self._stage_rows(spec, np.empty(0, np.int64), np.empty((0, spec.dim), np.float32))
        for ids, values in sorter.iter_sorted_rows():
            self._stage_rows(spec, ids, values)

    def _stage_rows(self, spec: SparseSpec, ids: np.ndarray, values: np.ndarray) -> None:
        fields = encode_rows(values, self._dtype)
        if has_non_finite_value([values]):
            if spec.name not in self.non_finite_tables:
                self.non_finite_tables.append(spec.name)
        elif self._dtype == "float16" and np.isinf(fields["values"]).any():
            raise CheckpointError(
                f"table {spec.name!r} has the value {np.abs(values).max():g}, beyond the range of "
                "float16: use --dtype float32 or int8"
            )
        for field_name, array in {"ids": ids, **fields}.items():
            key = format_sparse_key(spec.name, field_name)
            if key in self._dense_tables:
                raise CheckpointError(
                    f"dense table {key!r} and sparse table {spec.name!r} would both be exported as "
                    f"tensor {key!r}: use another --dtype"
                )
            tensor = self._staged_tensors.setdefault(key, _StagedTensor(array.dtype, array.shape))
            tensor.shape = (tensor.shape[0] + len(array), *array.shape[1:])
            tensor.extents.append(self._spill_file.append_array(array))
