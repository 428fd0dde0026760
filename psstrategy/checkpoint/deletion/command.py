"""Deletes rows from a directory: take its lease, verify every file, then rewrite."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.deletion.checkpoints import CheckpointEditor
from psstrategy.checkpoint.deletion.exports import ExportEdit
from psstrategy.checkpoint.deletion.id_set import IdSet
from psstrategy.checkpoint.deletion.inventory import Inventory, iter_inventories
from psstrategy.checkpoint.export_file import ExportFile
from psstrategy.checkpoint.location import CheckpointLocation
from psstrategy.checkpoint.manifest import CorruptCheckpointError
from psstrategy.checkpoint.ownership import DirectoryInUseError, DirectoryLease, OwnershipError
from psstrategy.checkpoint.pruning import remove_checkpoint
from psstrategy.checkpoint.storage import Storage, Url
from psstrategy.errors import CheckpointError
from psstrategy.ids import as_ids
from psstrategy.tables import DenseSpec, SparseSpec


@dataclass
class DeletionResult:
    id_count: int
    """The number of distinct ids."""
    found_count: int = 0
    """How many of them had a row in any checkpoint or export."""
    row_counts: dict[str, int] = field(default_factory=dict)
    """The number of rows that each checkpoint and export has lost, by its path."""
    removed_paths: list[str] = field(default_factory=list)
    """The incomplete checkpoints and exports that were removed."""


def delete_rows(url: Url, table_name: str, ids: ArrayLike) -> DeletionResult:
    """Delete `ids` of a sparse table from every checkpoint and export in and below `url`.

    Nothing is changed if a job is running there, or if a file that may contain the rows is corrupt.
    After a crash every checkpoint is valid, and a second call completes the deletion.
    """
    id_array = np.ravel(as_ids(ids, table_name))
    if not len(id_array):
        raise ValueError(f"table {table_name!r}: there are no ids to delete")
    id_set, storage = IdSet(id_array), _open_directory(url)
    with ExitStack() as stack:
        leases = {storage.get_full_path(): _acquire_lease(storage, stack)}
        inventories = _lock_inventories(storage, leases, stack)
        _validate_table_name(inventories, table_name)
        editors = [
            CheckpointEditor(inventory.storage, inventory.manifests, table_name, id_set)
            for inventory in inventories
        ]
        problems = [problem for inventory in inventories for problem in inventory.problems]
        try:
            for editor in [] if problems else editors:
                editor.scan()
        except CorruptCheckpointError as error:
            problems.append(str(error))
        if problems:
            raise CheckpointError(
                f"no rows were deleted, because some could remain: {'; '.join(problems)}. Repair "
                "or remove that checkpoint or export, then run the command again"
            )
        export_edits = [
            ExportEdit.scan(export, table_name, id_set)
            for inventory in inventories
            for export in inventory.exports
            if table_name in _list_sparse_names(export.list_specs())
        ]
        result = DeletionResult(len(id_set), id_set.count_ids_with_rows())

        def verify_leases() -> None:
            for lease in leases.values():
                lease.verify()

        for inventory, editor in zip(inventories, editors, strict=True):
            result.row_counts |= editor.apply(verify_leases)
            verify_leases()
            result.removed_paths += _remove_incomplete_entries(inventory)
        for edit in export_edits:
            edit.apply()
            result.row_counts[str(edit.export)] = len(edit.row_indices)
    return result


def _open_directory(url: Url) -> Storage:
    """Require a checkpoint or an export at the top level, so that a wrong path deletes nothing."""
    location = CheckpointLocation(url)
    storage = location.storage
    if location.checkpoint_name:
        raise CheckpointError(
            f"{location} is one checkpoint, which may share rows with others: pass the directory "
            f"that contains it, {storage.format_path()}"
        )
    if not any(
        ExportFile.open(storage, name)
        if entry.is_regular_file
        else layout.CHECKPOINT_NAME_PATTERN.fullmatch(name)
        for name, entry in storage.list_directory().items()
        if not (entry.is_link or layout.OWNER_NAME_PATTERN.fullmatch(name))
    ) and not any(entry.has_shard_files for entry in location.list_unrecognized_entries()):
        raise CheckpointError(
            f"{location} contains no checkpoint and no export: pass the job's --checkpoint-dir"
        )
    return storage


def _acquire_lease(storage: Storage, stack: ExitStack) -> DirectoryLease:
    lease = DirectoryLease(storage, secrets.token_hex(16))
    stack.callback(lease.release)
    try:
        lease.acquire()
    except DirectoryInUseError as error:
        raise OwnershipError(
            f"no rows were deleted from {storage.format_path()}, because it is in use by a running "
            f"job ({error.owner}): run the command when that job has ended"
        ) from None
    return lease


def _lock_inventories(
    storage: Storage, leases: dict[str, DirectoryLease], stack: ExitStack
) -> list[Inventory]:
    """Return inventories that were each read under the lease of their directory."""
    while True:
        inventories = list(iter_inventories(storage))
        unlocked_storages = [
            inventory.storage
            for inventory in inventories
            if (inventory.manifests or inventory.incomplete_names)
            and inventory.storage.get_full_path() not in leases
        ]
        if not unlocked_storages:
            return inventories
        for subdirectory in unlocked_storages:
            leases[subdirectory.get_full_path()] = _acquire_lease(subdirectory, stack)


def _list_sparse_names(specs: list[DenseSpec | SparseSpec]) -> set[str]:
    return {spec.name for spec in specs if isinstance(spec, SparseSpec)}


def _validate_table_name(inventories: list[Inventory], table_name: str) -> None:
    names: set[str] = set()
    for inventory in inventories:
        for manifest in inventory.manifests:
            names |= _list_sparse_names(manifest.specs)
        for export in inventory.exports:
            names |= _list_sparse_names(export.list_specs())
    if table_name not in names and not any(inventory.problems for inventory in inventories):
        raise ValueError(
            f"{inventories[0].storage.format_path()} has no sparse table {table_name!r}; it has "
            f"{sorted(names)}"
        )


def _remove_incomplete_entries(inventory: Inventory) -> list[str]:
    storage = inventory.storage
    for name in inventory.incomplete_names:
        remove_checkpoint(storage, name)
    for name in inventory.partial_file_names:
        storage.remove_file(name)
    names = [*inventory.incomplete_names, *inventory.partial_file_names]
    return [storage.format_path(name) for name in names]
