"""A checkpoint or an export from which tables are loaded one declaration at a time.

The coordinator calls `open_source`, and passes the result's `version` to every shard, so that all
of them read the same checkpoint even if its job is still saving. Nothing is written to the source.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.export import resolve_export_path
from psstrategy.checkpoint.export_file import ExportFile
from psstrategy.checkpoint.listing import is_published, list_checkpoint_names
from psstrategy.checkpoint.location import CheckpointLocation
from psstrategy.checkpoint.manifest import (
    CorruptCheckpointError,
    Corruption,
    Manifest,
    read_manifest,
)
from psstrategy.checkpoint.restore import restore_shard
from psstrategy.checkpoint.storage import READER_TIMEOUT_SECONDS, MissingFileError, Storage, Url
from psstrategy.checkpoint.warm_start.loading import (
    RowConverter,
    convert_dense_dtype,
    convert_dense_state,
)
from psstrategy.checkpoint.warm_start.matching import TableSpec, is_state_compatible
from psstrategy.errors import CheckpointError
from psstrategy.tables import DenseSpec, DenseState, RowChunk, SparseShard, SparseSpec

DenseRanges = Mapping[DenseSpec, tuple[int, int]]


class WarmStartSource(ABC):
    has_optimizer_state: bool

    def __init__(self, description: str, version: str, specs: list[TableSpec]) -> None:
        self.description, self.version = description, version
        self.specs = {spec.name: spec for spec in specs}
        self.skipped: list[Corruption] = []
        """The later checkpoints that are corrupt."""

    @abstractmethod
    def count_rows(self, table_name: str) -> int: ...

    @abstractmethod
    def load_rows(self, table: SparseShard) -> None:
        """Fill the empty `table` with the rows that its shard owns."""

    @abstractmethod
    def read_dense_states(self, dense_ranges: DenseRanges) -> dict[str, DenseState]:
        """Return the state of each declared table's (start, stop) range."""

    def _get_dense_spec(self, table_name: str) -> DenseSpec:
        spec = self.specs[table_name]
        assert isinstance(spec, DenseSpec)
        return spec


class _CheckpointSource(WarmStartSource):
    has_optimizer_state = True

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        description = f"{storage.format_path(manifest.name)} (step {manifest.job.get('step')})"
        super().__init__(description, manifest.name, manifest.specs)
        self._storage, self._manifest = storage, manifest

    def count_rows(self, table_name: str) -> int:
        return sum(part["sparse"][table_name]["rows"] for part in self._manifest.parts)

    def load_rows(self, table: SparseShard) -> None:
        name = table.spec.name
        source_spec = self.specs[name]
        assert isinstance(source_spec, SparseSpec)
        converter = RowConverter(table, source_spec, is_state_compatible(source_spec, table.spec))
        restore_shard(
            self._storage,
            self._manifest,
            {},
            {name: converter},
            shard_index=table.shard_index,
            shard_count=table.shard_count,
        )

    def read_dense_states(self, dense_ranges: DenseRanges) -> dict[str, DenseState]:
        ranges = {}
        for spec, bounds in dense_ranges.items():
            source_spec = self._get_dense_spec(spec.name)
            ranges[spec.name] = bounds if spec.dtype == source_spec.dtype else (0, source_spec.size)
        states = restore_shard(self._storage, self._manifest, ranges, {})
        for spec, bounds in dense_ranges.items():
            state, source_spec = states[spec.name], self._get_dense_spec(spec.name)
            values, keeps_state = state.values, is_state_compatible(source_spec, spec)
            if spec.dtype != source_spec.dtype:
                values = convert_dense_dtype(spec, source_spec.decode_values(values), bounds)
                keeps_state = False
            states[spec.name] = convert_dense_state(spec, values, state if keeps_state else None)
        return states


class _ExportSource(WarmStartSource):
    has_optimizer_state = False

    def __init__(self, export: ExportFile) -> None:
        export.verify_size()
        version = export.metadata["psstrategy.checkpoint"]
        description = f"{export} (step {export.metadata['psstrategy.step']})"
        super().__init__(description, version, export.list_specs())
        self._export = export

    def count_rows(self, table_name: str) -> int:
        return self._export.count_rows(table_name)

    def load_rows(self, table: SparseShard) -> None:
        converter = RowConverter(table, table.spec, keeps_state=False)
        converter.reserve_rows(self.count_rows(table.spec.name) // table.shard_count)
        for ids, values in self._export.iter_rows(table.spec):
            converter.load_rows(RowChunk(ids, values))
        self._verify_version()

    def read_dense_states(self, dense_ranges: DenseRanges) -> dict[str, DenseState]:
        states = {
            spec.name: convert_dense_state(spec, self._read_stored_values(spec, bounds), None)
            for spec, bounds in dense_ranges.items()
        }
        self._verify_version()
        return states

    def _read_stored_values(self, spec: DenseSpec, bounds: tuple[int, int]) -> np.ndarray:
        if not (spec.dtype or self._get_dense_spec(spec.name).dtype):
            return self._export.read_values(spec.name, *bounds)
        values = self._export.read_values(spec.name, 0, spec.element_count)
        return convert_dense_dtype(spec, values, bounds)

    def _verify_version(self) -> None:
        """An export is replaced under its own name, and has no checksum."""
        if ExportFile.open(self._export.storage, self._export.path) != self._export:
            raise CheckpointError(f"{self._export} was replaced while the job was reading it")


def open_source(url: Url, version: str = "") -> WarmStartSource:
    """Open an export, one checkpoint, or the latest valid checkpoint of a directory.

    A directory without checkpoints stands for its export.safetensors. `version` is that of the
    source that another process has opened.
    """
    export_storage, file_name = resolve_export_path(url)
    storage = Storage(url, READER_TIMEOUT_SECONDS)
    if export_storage.get_full_path() == storage.get_full_path():
        entries = storage.list_directory()
        has_checkpoint = layout.MANIFEST_FILE_NAME in entries or any(
            is_published(storage, name) for name in list_checkpoint_names(storage)
        )
        if has_checkpoint or file_name not in entries:
            return _open_checkpoint(CheckpointLocation(url), version)
    display_path = export_storage.format_path(file_name)
    try:
        export = ExportFile.open(export_storage, file_name)
    except MissingFileError:
        raise CheckpointError(f"--init-from {display_path} does not exist") from None
    if not export:
        raise CheckpointError(
            f"--init-from {display_path} is not a checkpoint directory, a checkpoint, or a file "
            "from `psstrategy checkpoint export`"
        )
    source = _ExportSource(export)
    if version not in ("", source.version):
        raise CheckpointError(f"{export} differs between the servers, or was just replaced")
    return source


def _open_checkpoint(location: CheckpointLocation, version: str) -> WarmStartSource:
    storage, skipped = location.storage, []
    if version:
        if version != location.checkpoint_name:
            layout.validate_checkpoint_name(version)
        return _CheckpointSource(storage, read_manifest(storage, version))

    def reject_marked_checkpoint(manifest: Manifest) -> Manifest:
        for checkpoint in [] if location.checkpoint_name else manifest.get_chain():
            if layout.CORRUPTION_MARKER_NAME in storage.list_directory(checkpoint.name):
                raise CorruptCheckpointError(f"{checkpoint.name} has failed its checksum before")
        return manifest

    for candidate in location.read_checkpoints(reject_marked_checkpoint):
        if isinstance(candidate, Corruption):
            skipped.append(candidate)
            continue
        source = _CheckpointSource(storage, candidate)
        source.skipped = skipped
        return source
    raise CorruptCheckpointError(f"no checkpoint in {location} is valid: {skipped[0].reason}")
