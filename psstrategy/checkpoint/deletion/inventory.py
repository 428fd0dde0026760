"""Finds everything under a directory that psstrategy wrote and that may contain rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.export_file import ExportFile
from psstrategy.checkpoint.manifest import CorruptCheckpointError, Manifest, read_manifest
from psstrategy.checkpoint.reader import verify_file_sizes
from psstrategy.checkpoint.storage import Entry, Storage


@dataclass
class Inventory:
    """The entries of one directory."""

    storage: Storage
    manifests: list[Manifest] = field(default_factory=list)
    """The published checkpoints, under any name."""
    exports: list[ExportFile] = field(default_factory=list)
    incomplete_names: list[str] = field(default_factory=list)
    """Checkpoints that were being written or pruned when their job ended."""
    partial_file_names: list[str] = field(default_factory=list)
    """Exports that were being written."""
    subdirectory_names: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """The entries that may contain rows but cannot be rewritten, each with the reason."""


def iter_inventories(storage: Storage, root_path: Path | None = None) -> Iterator[Inventory]:
    """Yield the inventory of `storage`, then those of the directories below it.

    `root_path` is the local directory at which the traversal began.
    """
    root_path = root_path or Path(storage.get_full_path()).resolve()
    inventory = Inventory(storage)
    for name, entry in sorted(storage.list_directory().items()):
        try:
            if storage.is_local and entry.is_link:
                _inspect_link(inventory, name, root_path)
            elif entry.is_regular_file:
                _add_file(inventory, name)
            else:
                _add_directory(inventory, name, storage.list_directory(name))
        except CorruptCheckpointError as error:
            inventory.problems.append(f"{storage.format_path(name)} is corrupt: {error}")
    yield inventory
    for name in inventory.subdirectory_names:
        yield from iter_inventories(storage.get_subdirectory(name), root_path)


def _inspect_link(inventory: Inventory, name: str, root_path: Path) -> None:
    """A target inside `root_path` is found under its own name. Another may be another job's."""
    storage = inventory.storage
    target = Path(storage.get_full_path(name)).resolve()
    if target.is_relative_to(root_path):
        return
    if (target.is_file() and ExportFile.open(storage, name)) or (
        target.is_dir()
        and any(map(layout.SHARD_FILE_PATTERN.fullmatch, storage.list_directory(name)))
    ):
        inventory.problems.append(f"{storage.format_path(name)} is a symbolic link to {target}")


def _add_file(inventory: Inventory, name: str) -> None:
    if layout.SHARD_FILE_PATTERN.fullmatch(name) or layout.OWNER_NAME_PATTERN.fullmatch(name):
        return
    if export := ExportFile.open(inventory.storage, name):
        if name.endswith(".partial"):
            inventory.partial_file_names.append(name)
        else:
            export.verify_size()
            inventory.exports.append(export)


def _add_directory(inventory: Inventory, name: str, entries: dict[str, Entry]) -> None:
    storage = inventory.storage
    inventory.subdirectory_names.append(name)
    if not any(map(layout.SHARD_FILE_PATTERN.fullmatch, entries)):
        # An increment without changes has no files, but has the rows of its ancestors.
        if layout.MANIFEST_FILE_NAME in entries:
            with suppress(CorruptCheckpointError):  # It may be another program's manifest.
                inventory.manifests.append(read_manifest(storage, name))
    elif layout.MANIFEST_FILE_NAME in entries:
        manifest = read_manifest(storage, name)
        verify_file_sizes(storage, manifest)
        inventory.manifests.append(manifest)
    elif layout.INCOMPLETE_MARKER_NAME in entries:
        inventory.incomplete_names.append(name)
    else:
        inventory.problems.append(
            f"{storage.format_path(name)} has shard files but no {layout.MANIFEST_FILE_NAME}"
        )
