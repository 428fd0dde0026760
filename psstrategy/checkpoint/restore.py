"""Restores one shard from a checkpoint that was written with any shard count."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from psstrategy.checkpoint.manifest import Manifest, Record
from psstrategy.checkpoint.reader import plan_reads, read_blocks
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.tensor_file import Tensors
from psstrategy.errors import CheckpointError
from psstrategy.tables import DecayClock, DenseState, RowChunk


class RowSink(Protocol):
    """Receives a sparse table's content. It must copy the arrays, whose memory is reused."""

    update_count: int

    def reserve_rows(self, row_count: int, /) -> object: ...
    def load_rows(self, chunk: RowChunk, /) -> object: ...
    def remove(self, ids: np.ndarray, /) -> object: ...
    def load_admission_counts(self, admission_counts: Tensors, /) -> object: ...
    def load_decay_clock(self, clock: DecayClock, /) -> object: ...


def _get_table_records(manifest: Manifest, kind: str, table_name: str) -> list[Record]:
    records = [part[kind][table_name] for part in manifest.parts if table_name in part[kind]]
    if not records:
        raise CheckpointError(f"checkpoint {manifest.name} has no {kind} table {table_name!r}")
    return records


def read_decay_clock(manifest: Manifest, table_name: str) -> DecayClock:
    records = _get_table_records(manifest, "sparse", table_name)
    return max(DecayClock(*record.get("decay_clock", ())) for record in records)


def _allocate_dense_state(manifest: Manifest, table_name: str, value_count: int) -> DenseState:
    records = _get_table_records(manifest, "dense", table_name)
    return DenseState(
        np.empty(value_count, np.float32),
        np.empty((records[0]["slots"], value_count), np.float32),
        max(record["updates"] for record in records),
    )


def restore_shard(
    storage: Storage,
    manifest: Manifest,
    dense_ranges: Mapping[str, tuple[int, int]],
    row_sinks: Mapping[str, RowSink],
    *,
    shard_index: int = 0,
    shard_count: int = 1,
    mark_corruption: bool = False,
) -> dict[str, DenseState]:
    """Fill `row_sinks` and return the state of each (start, stop) range in `dense_ranges`.

    If `shard_count` equals the checkpoint's, rows are read only from the files of `shard_index`.
    """
    is_resharding = shard_count != len(manifest.parts)
    missing_counts = {name: stop - start for name, (start, stop) in dense_ranges.items()}
    states = {
        name: _allocate_dense_state(manifest, name, value_count)
        for name, value_count in missing_counts.items()
    }
    for name, sink in row_sinks.items():
        records = _get_table_records(manifest, "sparse", name)
        sink.update_count = max(record["updates"] for record in records)
        if "decay_clock" in records[0]:
            sink.load_decay_clock(read_decay_clock(manifest, name))
        sink.reserve_rows(sum(record["rows"] for record in records) // shard_count)

    def compute_overlap(block: Record) -> range:
        start, stop = dense_ranges.get(block["table"], (0, 0))
        return range(max(start, block["start"]), min(stop, block["stop"]))

    def is_required(writer_index: int, block: Record) -> bool:
        if block["kind"] == "dense":
            return bool(compute_overlap(block))
        return block["table"] in row_sinks and (writer_index == shard_index or is_resharding)

    reads = plan_reads(manifest, is_required)
    for block, tensors in read_blocks(storage, reads, mark_corruption=mark_corruption):
        name = block["table"]
        match block["kind"]:
            case "rows":
                chunk = RowChunk(tensors["ids"], tensors["rows"], tensors.get("stamps"))
                row_sinks[name].load_rows(chunk)
            case "removed":
                row_sinks[name].remove(tensors["ids"])
            case "sightings":
                row_sinks[name].load_admission_counts(tensors)
            case "dense":
                overlap, range_start = compute_overlap(block), dense_ranges[name][0]
                source = slice(overlap.start - block["start"], overlap.stop - block["start"])
                target = slice(overlap.start - range_start, overlap.stop - range_start)
                states[name].values[target] = tensors["values"][source]
                states[name].state[:, target] = tensors["state"][:, source]
                missing_counts[name] -= len(overlap)
    for name, missing_count in missing_counts.items():
        if missing_count:
            start, stop = dense_ranges[name]
            raise CheckpointError(
                f"checkpoint {manifest.name} does not contain values {start} to {stop} of dense "
                f"table {name!r}"
            )
    return states
