"""Finds the entries of a checkpoint directory that a job neither resumes from nor prunes."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.listing import list_checkpoint_names, read_candidates
from psstrategy.checkpoint.manifest import (
    CorruptCheckpointError,
    Manifest,
    Record,
    read_manifest,
    read_manifest_body,
)
from psstrategy.checkpoint.storage import Storage, StorageError
from psstrategy.errors import CheckpointError

_RECOGNIZED_PATTERNS = (
    layout.PROBE_NAME_PATTERN,
    layout.OWNER_NAME_PATTERN,
    layout.TEMPORARY_FILE_PATTERN,
)
_MAX_LISTED_ENTRY_COUNT = 10


@dataclass(frozen=True)
class UnrecognizedEntry:
    name: str
    has_shard_files: bool = False
    manifest_body: Record | None = None

    @property
    def description(self) -> str:
        if self.manifest_body:
            return "a renamed checkpoint"
        if self.has_shard_files:
            return f"a checkpoint without a valid {layout.MANIFEST_FILE_NAME}"
        return "not a checkpoint"


def format_entries(entries: list[UnrecognizedEntry]) -> str:
    """Return a list of bounded length in which checkpoints come first."""
    listed = sorted(entries, key=lambda entry: not entry.has_shard_files)[:_MAX_LISTED_ENTRY_COUNT]
    text = ", ".join(f"{entry.name!r} ({entry.description})" for entry in listed)
    return text if len(listed) == len(entries) else f"{text} and {len(entries) - len(listed)} more"


def find_unrecognized_entries(storage: Storage) -> Iterator[UnrecognizedEntry]:
    for name, entry in sorted(storage.list_directory().items()):
        if name == layout.DEFAULT_EXPORT_NAME or any(
            pattern.fullmatch(name) for pattern in _RECOGNIZED_PATTERNS
        ):
            continue
        if entry.is_regular_file:
            yield UnrecognizedEntry(name)
        elif not layout.CHECKPOINT_NAME_PATTERN.fullmatch(name):
            unknown_entry = _inspect_directory(storage, name)
            if name != layout.TAGS_DIRECTORY_NAME or unknown_entry.has_shard_files:
                yield unknown_entry
        # A listing is not atomic: beside a running job, one can miss both marker and manifest.
        elif all(layout.has_unmarked_shard_files(storage.list_directory(name)) for _ in range(2)):
            yield UnrecognizedEntry(name, has_shard_files=True)


def _inspect_directory(storage: Storage, name: str) -> UnrecognizedEntry:
    """Look for checkpoint files by name, because an unknown directory may be too large to list."""
    try:
        with suppress(CorruptCheckpointError):
            return UnrecognizedEntry(name, True, read_manifest_body(storage, name))
        storage.get_size(posixpath.join(name, layout.format_shard_file_name(0, 0)))
    except StorageError as error:
        if error.is_transient:
            raise
        return UnrecognizedEntry(name)
    return UnrecognizedEntry(name, has_shard_files=True)


def find_referenced_checkpoints(storage: Storage) -> set[str]:
    """Return the ancestors of renamed increments, which cannot be restored without them."""
    names = set()
    for name, entry in storage.list_directory().items():
        if entry.is_regular_file or layout.CHECKPOINT_NAME_PATTERN.fullmatch(name):
            continue
        body = _inspect_directory(storage, name).manifest_body
        if body and body["parent"]:
            with suppress(CorruptCheckpointError):
                names |= {
                    parent.name for parent in read_manifest(storage, body["parent"]).get_chain()
                }
    return names


def validate_contents(storage: Storage) -> list[UnrecognizedEntry]:
    """Return the unrecognized entries. Raise if a job would disregard trained work in them."""
    entries = list(find_unrecognized_entries(storage))
    parent_storage, root_name = storage.split_root()
    is_one_checkpoint = layout.CHECKPOINT_NAME_PATTERN.fullmatch(root_name) or (
        entries and _inspect_directory(storage, "").has_shard_files
    )
    if not is_one_checkpoint and not any(entry.has_shard_files for entry in entries):
        return entries
    names = list_checkpoint_names(storage)
    candidates = read_candidates(storage, names)
    latest = next((candidate for candidate in candidates if isinstance(candidate, Manifest)), None)
    if is_one_checkpoint and not latest:
        raise CheckpointError(
            f"--checkpoint-dir {storage.format_path()} names one checkpoint, expected a directory "
            f"of checkpoints: pass {parent_storage.format_path()} to resume from the latest one. "
            "To resume from this one, pass a copy of that directory without the later checkpoints"
        )
    for entry in entries:
        path, body = storage.format_path(entry.name), entry.manifest_body
        if body and (not latest or body["time"] > latest.time):
            sequence_number = 1 + max(map(layout.parse_sequence_number, names), default=0)
            valid_name = layout.create_checkpoint_name(sequence_number, body["job"]["step"])
            raise CheckpointError(
                f"{path} is {entry.description}, and the job would start from an earlier state: "
                f"rename it to {valid_name} to resume from it, or move it to another directory"
            )
        if entry.has_shard_files and not latest:
            raise CheckpointError(
                f"{path} is {entry.description}, and the job would start from step 0: "
                "restore the manifest to resume from it, or move it to another directory"
            )
    return entries
