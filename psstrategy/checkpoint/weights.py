"""Reads the model of a checkpoint without optimizer state, for exports and for serving."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from psstrategy.checkpoint.manifest import Manifest
from psstrategy.checkpoint.restore import read_decay_clock, restore_shard
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.tensor_file import Tensors
from psstrategy.tables import DecayClock, DenseSpec, RowChunk, SparseSpec
from psstrategy.tables.sparse.decay import compute_decayed_values, decay_spec
from psstrategy.tables.typed_values import OPAQUE_DTYPE


class RowWriter(Protocol):
    """Receives a table's rows in order. It must copy the arrays, whose memory is reused."""

    def reserve_rows(self, row_count: int, /) -> None: ...
    def write_rows(self, ids: np.ndarray, values: np.ndarray, /) -> None: ...
    def remove_rows(self, ids: np.ndarray, /) -> None: ...


class _WeightSink:
    """A `RowSink` that passes on the values which a pull would have returned."""

    def __init__(self, spec: SparseSpec, writer: RowWriter) -> None:
        self.update_count = 0
        self._spec, self._writer, self._decay_clock = spec, writer, DecayClock()

    def reserve_rows(self, row_count: int) -> None:
        self._writer.reserve_rows(row_count)

    def load_rows(self, chunk: RowChunk) -> None:
        values = compute_decayed_values(self._spec, chunk.rows, self._decay_clock)
        self._writer.write_rows(chunk.ids, values)

    def remove(self, ids: np.ndarray) -> None:
        self._writer.remove_rows(ids)

    def load_admission_counts(self, admission_counts: Tensors) -> None:
        """Inference does not use admission counts."""

    def load_decay_clock(self, clock: DecayClock) -> None:
        self._decay_clock = clock


def list_dense_specs(manifest: Manifest) -> list[DenseSpec]:
    """Opaque tables are omitted: they hold optimizer state."""
    return [
        spec
        for spec in manifest.specs
        if isinstance(spec, DenseSpec) and spec.dtype != OPAQUE_DTYPE
    ]


def list_sparse_specs(manifest: Manifest) -> list[SparseSpec]:
    """The specs' initial values include the weight decay so far."""
    return [
        decay_spec(spec, read_decay_clock(manifest, spec.name))
        for spec in manifest.specs
        if isinstance(spec, SparseSpec)
    ]


def read_dense_weights(storage: Storage, manifest: Manifest) -> tuple[Tensors, list[str]]:
    """Return the dense tables, and the names of those that have a NaN or infinite weight."""
    specs = list_dense_specs(manifest)
    states = restore_shard(storage, manifest, {spec.name: (0, spec.size) for spec in specs}, {})
    return (
        {spec.name: spec.decode_values(states[spec.name].values) for spec in specs},
        [name for name, state in states.items() if not np.isfinite(state.values).all()],
    )


def read_sparse_weights(
    storage: Storage,
    manifest: Manifest,
    writers: Mapping[str, RowWriter],
    shard_index: int = 0,
    shard_count: int = 1,
) -> None:
    """Unless the checkpoint has `shard_count` shards, a writer also gets other shards' rows."""
    sinks = {
        spec.name: _WeightSink(spec, writers[spec.name])
        for spec in manifest.specs
        if isinstance(spec, SparseSpec) and spec.name in writers
    }
    restore_shard(storage, manifest, {}, sinks, shard_index=shard_index, shard_count=shard_count)
