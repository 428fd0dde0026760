"""Lists the checkpoints in a directory that another process may be pruning."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from psstrategy.checkpoint.layout import (
    CHECKPOINT_NAME_PATTERN,
    MANIFEST_FILE_NAME,
    TAGS_DIRECTORY_NAME,
    parse_sequence_number,
)
from psstrategy.checkpoint.manifest import (
    CorruptCheckpointError,
    Corruption,
    Manifest,
    read_manifest,
)
from psstrategy.checkpoint.reader import verify_file_sizes
from psstrategy.checkpoint.storage import Storage

T = TypeVar("T")


def list_checkpoint_names(storage: Storage) -> list[str]:
    """Return the names of published and unpublished checkpoints, latest first."""
    names = [
        name
        for name, entry in storage.list_directory().items()
        if CHECKPOINT_NAME_PATTERN.fullmatch(name) and not entry.is_regular_file
    ]
    return sorted(names, key=lambda name: (parse_sequence_number(name), name), reverse=True)


def list_tags(storage: Storage) -> list[str]:
    """Return the tags that have a published checkpoint, in alphabetical order."""
    entry = storage.list_directory().get(TAGS_DIRECTORY_NAME)
    if entry is None or entry.is_regular_file:
        return []
    tags_storage = storage.get_subdirectory(TAGS_DIRECTORY_NAME)
    return sorted(
        tag
        for tag, tag_entry in tags_storage.list_directory().items()
        if not tag_entry.is_regular_file
        and any(
            is_published(tags_storage, f"{tag}/{name}")
            for name in list_checkpoint_names(tags_storage.get_subdirectory(tag))
        )
    )


def is_published(storage: Storage, name: str) -> bool:
    return MANIFEST_FILE_NAME in storage.list_directory(name)


def read_checkpoints(
    storage: Storage, names: Iterable[str], read_checkpoint: Callable[[Manifest], T]
) -> Iterator[T | Corruption]:
    """Yield `read_checkpoint(manifest)`, or the corruption, for each published one of `names`."""
    for name in names:
        if not is_published(storage, name):
            continue
        try:
            result = _read_current_version(storage, name, read_checkpoint)
        except CorruptCheckpointError as error:
            # Pruning removes a manifest before its files, and an increment before its parent. So
            # if the manifest still exists, pruning did not cause the error.
            if is_published(storage, name):
                yield Corruption(name, str(error))
        else:
            yield result


def _read_current_version(
    storage: Storage, name: str, read_checkpoint: Callable[[Manifest], T]
) -> T:
    """Start again if a deletion of rows replaces the checkpoint's files meanwhile."""
    manifest = read_manifest(storage, name)
    while True:
        try:
            verify_file_sizes(storage, manifest)
            return read_checkpoint(manifest)
        except CorruptCheckpointError:
            previous_manifest, manifest = manifest, read_manifest(storage, name)
            if manifest == previous_manifest:
                raise


def read_candidates(storage: Storage, names: Iterable[str]) -> Iterator[Manifest | Corruption]:
    """Yield the published checkpoints among `names`. Verifies file sizes but not checksums."""
    return read_checkpoints(storage, names, lambda manifest: manifest)
