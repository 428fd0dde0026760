"""Turns checkpoints into versions, and reads only what the previous version lacks."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import xxhash

from psstrategy.checkpoint.manifest import CorruptCheckpointError, Manifest
from psstrategy.checkpoint.non_finite import describe_non_finite_tables, has_non_finite_value
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.weights import list_sparse_specs, read_dense_weights, read_sparse_weights
from psstrategy.serving.local_version import LocalVersion
from psstrategy.tables import SparseSpec, compute_shard_indices
from psstrategy.tables.sparse.versioned_rows import VersionedRows


class _TableWriter:
    """The `RowWriter` of one table: it keeps the rows that this shard owns."""

    def __init__(self, spec: SparseSpec, shard_index: int, shard_count: int) -> None:
        self.spec, self.rows = spec, VersionedRows(spec)
        self._shard_index, self._shard_count = shard_index, shard_count

    def reserve_rows(self, row_count: int) -> None:
        self.rows.reserve_rows(row_count)

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        if has_non_finite_value([values]):  # Release 0.1.0 published such checkpoints.
            raise CorruptCheckpointError(describe_non_finite_tables([self.spec.name]))
        if self._shard_count > 1:
            is_owned = compute_shard_indices(ids, self._shard_count) == self._shard_index
            if not is_owned.all():
                ids, values = ids[is_owned], values[is_owned]
        self.rows.write_rows(ids, values)

    def remove_rows(self, ids: np.ndarray) -> None:
        self.rows.remove_rows(ids)


class VersionBuilder:
    """For one thread. A failed build leaves every earlier version as it was."""

    def __init__(self, storage: Storage, shard_index: int, shard_count: int) -> None:
        self.manifest: Manifest | None = None
        """That of the latest version."""
        self._storage, self._shard_index, self._shard_count = storage, shard_index, shard_count
        self._writers: dict[str, _TableWriter] = {}
        self._partial_manifests: list[Manifest] = []
        """The checkpoints of which failed builds may have written rows."""

    def build_version(self, manifest: Manifest) -> LocalVersion:
        increments = self._select_increments(manifest)
        specs = {spec.name: spec for spec in list_sparse_specs(manifest)}
        writers, incremental_names = {}, set()
        for name, spec in specs.items():
            if (writer := self._writers.get(name)) is None or writer.spec != spec:
                writer = _TableWriter(spec, self._shard_index, self._shard_count)
            elif increments and _has_only_changes(increments, name):
                incremental_names.add(name)
            writers[name] = writer
        dense_tables, non_finite_tables = read_dense_weights(self._storage, manifest)
        if non_finite_tables:
            raise CorruptCheckpointError(describe_non_finite_tables(non_finite_tables))
        if manifest not in self._partial_manifests:
            self._partial_manifests.append(manifest)
        replaced = {name: writers[name] for name in specs if name not in incremental_names}
        for writer in replaced.values():
            writer.rows.begin_replacement()
        self._write_rows(manifest, replaced)
        if increments:
            self._write_rows(increments, {name: writers[name] for name in incremental_names})
        for values in dense_tables.values():
            values.flags.writeable = False
        rows_per_table = {name: writer.rows.publish_version() for name, writer in writers.items()}
        self.manifest, self._writers, self._partial_manifests = manifest, writers, []
        return LocalVersion(
            _compute_version_id(manifest),
            manifest.name,
            manifest.job["step"],
            manifest.time,
            MappingProxyType(specs),
            MappingProxyType(dense_tables),
            rows_per_table,
        )

    def _select_increments(self, manifest: Manifest) -> Manifest | None:
        """Return `manifest` with only the ancestors after the latest version, if that is one.

        Those increments must also overwrite whatever a failed build has written.
        """
        chain = manifest.get_chain()
        if self.manifest is None or self.manifest not in chain:
            return None
        new_checkpoints = chain[chain.index(self.manifest) + 1 :]
        if not all(partial in new_checkpoints for partial in self._partial_manifests):
            return None
        increments = None
        for checkpoint in new_checkpoints:
            increments = dataclasses.replace(checkpoint, parent=increments)
        return increments

    def _write_rows(self, manifest: Manifest, writers: Mapping[str, _TableWriter]) -> None:
        read_sparse_weights(self._storage, manifest, writers, self._shard_index, self._shard_count)


def _has_only_changes(increments: Manifest, table_name: str) -> bool:
    """With a decay clock, the rows that no increment has may have changed too."""
    return not any(
        part["sparse"][table_name]["full"] or "decay_clock" in part["sparse"][table_name]
        for checkpoint in increments.get_chain()
        for part in checkpoint.parts
    )


def _compute_version_id(manifest: Manifest) -> int:
    files = [file for checkpoint in manifest.get_chain() for file in checkpoint.iter_files()]
    text = " ".join([manifest.name, *(file["checksum"] for file in files)])
    return xxhash.xxh3_64_intdigest(text.encode()) | 1  # On the wire, 0 means "the latest".
