"""The manifest: a checkpoint's tables, files and parent checkpoint."""

import errno
import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash

from psstrategy.checkpoint.layout import MANIFEST_FILE_NAME
from psstrategy.checkpoint.storage import MissingFileError, Storage, StorageError
from psstrategy.errors import CheckpointError
from psstrategy.optim.update_rules import CATCH_UP_DECAY_KEY
from psstrategy.tables import DenseSpec, SparseSpec, spec_from_record

FORMAT_NAME = "psstrategy-checkpoint"
FORMAT_VERSION = 2
MAX_INCREMENT_COUNT = 16

Record = dict[str, Any]


class CorruptCheckpointError(CheckpointError):
    """A checkpoint file is missing or differs from what was written. The message names it."""


@dataclass(frozen=True)
class Corruption:
    """A published checkpoint that cannot be restored."""

    name: str
    reason: str


@dataclass(frozen=True)
class Manifest:
    """A published checkpoint. `parts` has one record per shard, in shard order."""

    name: str
    time: float
    specs: list[DenseSpec | SparseSpec] = field(repr=False)
    job: Record = field(repr=False)
    parts: list[Record] = field(repr=False)
    parent: "Manifest | None" = field(repr=False)

    def get_chain(self) -> list["Manifest"]:
        """Return the full base checkpoint, then each increment up to and including this one."""
        return [*self.parent.get_chain(), self] if self.parent else [self]

    def iter_files(self) -> Iterator[Record]:
        for part in self.parts:
            yield from part["files"]

    @property
    def size_bytes(self) -> int:
        """The total size of this checkpoint's files, excluding those of its ancestors."""
        return sum(file["bytes"] for file in self.iter_files())

    def needs_full_checkpoint(self) -> bool:
        """Whether another increment would exceed `MAX_INCREMENT_COUNT` or the size of the base.

        The next increment is assumed to be as large as the last one.
        """
        base_size, *increment_sizes = (manifest.size_bytes for manifest in self.get_chain())
        projected_size = sum(increment_sizes + increment_sizes[-1:])
        return len(increment_sizes) >= MAX_INCREMENT_COUNT or projected_size > base_size


def _compute_checksum(body: Record) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())


def write_manifest(storage: Storage, manifest: Manifest) -> None:
    body = {
        "time": manifest.time,
        "parent": manifest.parent.name if manifest.parent else None,
        "tables": [spec.to_record() for spec in manifest.specs],
        "job": manifest.job,
        "parts": manifest.parts,
    }
    # The lowest version that has all the keys, so that older releases read what they can.
    has_version_2_keys = any(
        spec.dtype
        if isinstance(spec, DenseSpec)
        else spec.initializer or CATCH_UP_DECAY_KEY in spec.optimizer
        for spec in manifest.specs
    )
    document = {
        "format": FORMAT_NAME,
        "version": 2 if has_version_2_keys else 1,
        "checksum": _compute_checksum(body),
        "body": body,
    }
    content = json.dumps(document).encode() + b"\n"
    storage.write_atomically(f"{manifest.name}/{MANIFEST_FILE_NAME}", [content])


def read_manifest_body(storage: Storage, name: str) -> Record:
    path = posixpath.join(name, MANIFEST_FILE_NAME)
    display_path = storage.format_path(path)
    try:
        document = json.loads(storage.read_bytes(path))
        if document["format"] == FORMAT_NAME and document["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{display_path} has format version {document['version']}, but this release "
                f"reads up to version {FORMAT_VERSION}: upgrade psstrategy"
            )
        checksum_matches = document["checksum"] == _compute_checksum(document["body"])
    except StorageError as error:
        raise classify_read_error(storage, path, error) from None
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"{display_path} is truncated or is not a manifest") from error
    if not checksum_matches:
        raise CorruptCheckpointError(f"{display_path} does not match its checksum")
    return document["body"]


def read_manifest(storage: Storage, name: str, descendants: tuple[str, ...] = ()) -> Manifest:
    """Read the manifest of checkpoint `name` and those of its ancestors."""
    if name in descendants:
        raise CorruptCheckpointError(
            f"{storage.format_path(name)} was renamed to the name of one of its ancestors"
        )
    body = read_manifest_body(storage, name)
    parent_name = body["parent"]
    return Manifest(
        name=name,
        time=body["time"],
        specs=[spec_from_record(record) for record in body["tables"]],
        job=body["job"],
        parts=body["parts"],
        parent=read_manifest(storage, parent_name, (*descendants, name)) if parent_name else None,
    )


def classify_read_error(storage: Storage, path: str, error: StorageError) -> CheckpointError:
    """Return `CorruptCheckpointError` only if `error` shows that the file itself is corrupt.

    A permission error or an outage does not. Treating it as corruption would restore an older
    checkpoint and later prune the valid one.
    """
    display_path = storage.format_path(path)
    if isinstance(error, MissingFileError):
        return CorruptCheckpointError(f"{display_path} is missing")
    if storage.is_local and error.error_number == errno.EIO:
        return CorruptCheckpointError(str(error))
    return error
