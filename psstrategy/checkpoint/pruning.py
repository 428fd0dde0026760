"""Removes superseded and abandoned checkpoints, and only files that psstrategy wrote."""

from contextlib import suppress

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.layout import parse_sequence_number
from psstrategy.checkpoint.listing import list_checkpoint_names, read_candidates
from psstrategy.checkpoint.manifest import Corruption, Manifest
from psstrategy.checkpoint.storage import Storage, StorageError
from psstrategy.checkpoint.unrecognized import find_referenced_checkpoints


def prune_checkpoints(storage: Storage, latest: Manifest) -> None:
    """Keep the chain of `latest`, and the latest valid chain that is disjoint from it."""
    latest_chain = {checkpoint.name for checkpoint in latest.get_chain()}
    older_names = [
        name
        for name in list_checkpoint_names(storage)
        if parse_sequence_number(name) < parse_sequence_number(latest.name)
        and name not in latest_chain
    ]
    fallback_chain = _find_fallback_chain(storage, older_names, latest_chain)
    if len(older_names) == len(fallback_chain):
        return
    # The target of a symbolic link may belong to another job.
    link_names = {name for name, entry in storage.list_directory().items() if entry.is_link}
    retained_names = {*fallback_chain, *link_names, *find_referenced_checkpoints(storage)}
    for name in older_names:  # Latest first, so that an increment never outlives its parent.
        if name in retained_names:
            continue
        file_names = storage.list_directory(name)
        if layout.MANIFEST_FILE_NAME in file_names:
            # A corrupt checkpoint is kept for diagnosis until two valid chains follow it.
            is_removable = bool(fallback_chain) and (
                parse_sequence_number(name) < parse_sequence_number(fallback_chain[-1])
            )
        else:
            is_removable = not layout.has_unmarked_shard_files(file_names)
        if is_removable:
            remove_checkpoint(storage, name)


def prune_tag_directory(storage: Storage, latest: Manifest) -> None:
    """Keep only `latest`, which is a full checkpoint."""
    entries = storage.list_directory()
    for name in list_checkpoint_names(storage):
        is_older = parse_sequence_number(name) < parse_sequence_number(latest.name)
        if is_older and not entries[name].is_link:
            remove_checkpoint(storage, name)


def _find_fallback_chain(storage: Storage, names: list[str], latest_chain: set[str]) -> list[str]:
    for candidate in read_candidates(storage, names):
        if isinstance(candidate, Corruption):
            continue
        chain = [checkpoint.name for checkpoint in candidate.get_chain()]
        if latest_chain.isdisjoint(chain) and not any(
            layout.CORRUPTION_MARKER_NAME in storage.list_directory(name) for name in chain
        ):
            return chain
    return []


def remove_checkpoint(storage: Storage, name: str) -> None:
    """Remove the files in an order that lets a later pruning complete an interrupted removal."""
    file_names = storage.list_directory(name)
    marker_path = f"{name}/{layout.INCOMPLETE_MARKER_NAME}"
    if layout.MANIFEST_FILE_NAME in file_names:
        with suppress(StorageError):  # A full disk must not prevent the removal.
            storage.write_in_place(marker_path, b"")
        storage.remove_file(f"{name}/{layout.MANIFEST_FILE_NAME}")
        storage.sync_directory(name)
    for file_name in file_names:
        if (
            file_name == layout.CORRUPTION_MARKER_NAME
            or layout.SHARD_FILE_PATTERN.fullmatch(file_name)
            or layout.TEMPORARY_FILE_PATTERN.fullmatch(file_name)
        ):
            storage.remove_file(f"{name}/{file_name}")
    storage.remove_file(marker_path)
    storage.remove_directory_if_empty(name)


def remove_late_files(storage: Storage, name: str) -> None:
    """Remove what a shard wrote after checkpoint `name` was discarded for another's failure.

    Both that shard and the coordinator call this last, so one of them sees the files.
    """
    if layout.has_unmarked_shard_files(storage.list_directory(name)):
        remove_checkpoint(storage, name)
