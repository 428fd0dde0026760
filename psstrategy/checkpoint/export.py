"""Exports a checkpoint's weights to one safetensors file."""

import contextlib
import json
from dataclasses import dataclass

from psstrategy.checkpoint.export_content import ExportContent
from psstrategy.checkpoint.export_names import validate_export_name
from psstrategy.checkpoint.layout import DEFAULT_EXPORT_NAME
from psstrategy.checkpoint.location import CheckpointLocation
from psstrategy.checkpoint.manifest import CorruptCheckpointError, Corruption, Manifest
from psstrategy.checkpoint.non_finite import describe_non_finite_tables
from psstrategy.checkpoint.row_encoding import EXPORT_DTYPES
from psstrategy.checkpoint.storage import READER_TIMEOUT_SECONDS, Storage, Url
from psstrategy.checkpoint.unrecognized import UnrecognizedEntry
from psstrategy.checkpoint.weights import list_dense_specs, list_sparse_specs
from psstrategy.errors import CheckpointError

TABLES_METADATA_KEY = "psstrategy.tables"


@dataclass(frozen=True)
class ExportResult:
    """The output path, the exported checkpoint, and the later checkpoints that were skipped."""

    path: str
    checkpoint_name: str
    step: int
    skipped: list[Corruption]
    non_finite_tables: list[str]
    """Empty unless the URL names one checkpoint."""
    unrecognized_checkpoints: list[UnrecognizedEntry]


def resolve_export_path(url: Url) -> tuple[Storage, str]:
    """Return the directory and the file name for `url`, which is a file or a directory."""
    storage = Storage(url, READER_TIMEOUT_SECONDS)
    parent_storage, name = storage.split_root()
    # Credentials that can read a remote file may not be allowed to list.
    is_remote_file = not storage.is_local and name.endswith(".safetensors")
    if str(url).endswith("/") or (not is_remote_file and storage.is_directory()):
        return storage, DEFAULT_EXPORT_NAME
    return parent_storage, name


def export_checkpoint(
    url: Url, output_path: Url | None = None, *, dtype: str = "float32"
) -> ExportResult:
    """Write the weights of the latest valid checkpoint at `url` to one safetensors file.

    `output_path` is a file or a directory, and defaults to the checkpoint directory. `dtype` is
    that of the sparse tables' rows. Non-finite weights are exported only if `url` names their
    checkpoint.
    """
    if dtype not in EXPORT_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(EXPORT_DTYPES)}, not {dtype!r}")
    location = CheckpointLocation(url)
    if output_path is None:
        output_storage, file_name = location.storage, DEFAULT_EXPORT_NAME
    else:
        output_storage, file_name = resolve_export_path(output_path)

    def write_export(manifest: Manifest) -> tuple[Manifest, list[str]]:
        metadata = _build_metadata(manifest)
        output_storage.create_directory()
        # The system's temporary directory may be small, or in memory.
        spill_directory = output_storage.get_full_path() if output_storage.is_local else None
        content = ExportContent(location.storage, manifest, dtype, spill_directory)
        with contextlib.closing(content):
            if content.non_finite_tables and not location.checkpoint_name:
                raise CorruptCheckpointError(
                    f"{describe_non_finite_tables(content.non_finite_tables)}; to export them, "
                    f"pass {location.storage.format_path(manifest.name)}"
                )
            output_storage.stream_atomically(file_name, lambda: content.iter_buffers(metadata))
        return manifest, content.non_finite_tables

    skipped = []
    for result in location.read_checkpoints(write_export):
        if isinstance(result, Corruption):
            skipped.append(result)
            continue
        manifest, non_finite_tables = result
        return ExportResult(
            output_storage.format_path(file_name),
            manifest.name,
            manifest.job["step"],
            skipped,
            non_finite_tables,
            [entry for entry in location.list_unrecognized_entries() if entry.has_shard_files],
        )
    raise CorruptCheckpointError(f"no checkpoint in {location} is valid: {skipped[0].reason}")


def _build_metadata(manifest: Manifest) -> dict[str, str]:
    specs_by_name = {spec.name: spec for spec in manifest.specs}
    try:
        for spec in manifest.specs:
            validate_export_name(spec, specs_by_name)
    except ValueError as error:
        raise CheckpointError(f"cannot export {manifest.name}: {error}") from None
    records = [
        spec.to_record() for spec in list_dense_specs(manifest) + list_sparse_specs(manifest)
    ]
    return {
        TABLES_METADATA_KEY: json.dumps(records),
        "psstrategy.checkpoint": manifest.name,
        "psstrategy.step": str(manifest.job["step"]),
    }
