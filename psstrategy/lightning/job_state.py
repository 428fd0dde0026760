"""The job's checkpoint that accompanies a Lightning checkpoint, in the directory `FILE.job`.

A Lightning checkpoint has the weights, rows included, but the servers have the optimizer state.
The file names its directory's checkpoint, so replacing the file switches both at once.
"""

import os
import posixpath
from typing import Any

from psstrategy.checkpoint.layout import (
    INCOMPLETE_MARKER_NAME,
    MANIFEST_FILE_NAME,
    validate_checkpoint_name,
)
from psstrategy.checkpoint.listing import list_checkpoint_names
from psstrategy.checkpoint.manifest import read_manifest
from psstrategy.checkpoint.pruning import remove_checkpoint
from psstrategy.checkpoint.storage import READER_TIMEOUT_SECONDS, Storage
from psstrategy.errors import CheckpointError

TAG = "lightning"
CHECKPOINT_KEY = "psstrategy_checkpoint"
_WEIGHTS_ADVICE = "to start a new run from its weights, use load_from_checkpoint"


def copy_job_state(tag_path: str, file_path: str) -> str:
    """Copy the checkpoint in `tag_path` to the directory of `file_path`, and return its name."""
    source, target = Storage(tag_path, READER_TIMEOUT_SECONDS), _open_directory(file_path)
    if not (names := list_checkpoint_names(source)):
        raise CheckpointError(
            f"worker 0 cannot read the job's checkpoint in {tag_path}: pass a --checkpoint-dir "
            "that all hosts share, or ModelCheckpoint(save_weights_only=True)"
        )
    name = names[0]
    if MANIFEST_FILE_NAME in target.list_directory(name):
        return name
    target.create_directory(name)
    target.write_in_place(f"{name}/{INCOMPLETE_MARKER_NAME}", b"")
    shard_file_names = [file["name"] for file in read_manifest(source, name).iter_files()]
    for file_name in (*shard_file_names, MANIFEST_FILE_NAME):
        path = posixpath.join(name, file_name)
        target.write_atomically(path, [source.read_bytes(path)])
    target.remove_file(f"{name}/{INCOMPLETE_MARKER_NAME}")
    target.sync_directory()
    return name


def remove_job_states(file_path: str, retained_name: str = "") -> None:
    storage = _open_directory(file_path)
    for name in list_checkpoint_names(storage):
        if name != retained_name:
            remove_checkpoint(storage, name)
    storage.remove_directory_if_empty("")


def find_job_state(checkpoint: dict[str, Any], file_path: str) -> str:
    """Return the URL of the job's checkpoint for the Lightning `checkpoint` in `file_path`."""
    if not (name := checkpoint.get(CHECKPOINT_KEY)):
        raise CheckpointError(
            f"{file_path} has no optimizer state for the servers, because it was saved by another "
            "strategy, with save_weights_only or by a job without a checkpoint directory; "
            f"{_WEIGHTS_ADVICE}"
        )
    validate_checkpoint_name(name)
    if os.path.islink(file_path):  # noqa: PTH114
        file_path = os.path.realpath(file_path)
    storage = _open_directory(file_path)
    if MANIFEST_FILE_NAME not in storage.list_directory(name):
        raise CheckpointError(
            f"{storage.format_path(name)} is missing, and has the optimizer state of {file_path}: "
            f"copy or rename that directory together with the file; {_WEIGHTS_ADVICE}"
        )
    return f"{file_path}.job/{name}"


def _open_directory(file_path: str) -> Storage:
    return Storage(f"{file_path}.job", READER_TIMEOUT_SECONDS)
