"""Selects the blocks of a checkpoint from its chain, and reads them with checksum verification."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from psstrategy.checkpoint.layout import CORRUPTION_MARKER_NAME
from psstrategy.checkpoint.manifest import (
    CorruptCheckpointError,
    Manifest,
    Record,
    classify_read_error,
)
from psstrategy.checkpoint.storage import CLEANUP_TIMEOUT_SECONDS, Storage, StorageError
from psstrategy.checkpoint.tensor_file import Tensors, decode_tensors


@dataclass(frozen=True)
class FileRead:
    """A file to read, and the required blocks by their index in the file."""

    checkpoint_name: str
    file: Record
    blocks: dict[int, Record]

    @property
    def path(self) -> str:
        return f"{self.checkpoint_name}/{self.file['name']}"


def plan_reads(
    manifest: Manifest,
    is_required: Callable[[int, Record], bool] = lambda shard_index, block: True,
) -> list[FileRead]:
    """Return the files to apply in order, with the blocks that `is_required` selects.

    Rows and removals are applied from each table's last full snapshot on that shard. Every
    checkpoint has all dense values and admission counts, so those of its ancestors are skipped.
    """
    reads = []
    for shard_index, latest_part in enumerate(manifest.parts):
        incomplete_tables = set(latest_part["sparse"])
        for checkpoint in reversed(manifest.get_chain()):
            part = checkpoint.parts[shard_index]
            for file in reversed(part["files"]):
                blocks = {
                    block_index: block
                    for block_index, block in enumerate(file["blocks"])
                    if (checkpoint is manifest or _changes_rows(block, incomplete_tables))
                    and is_required(shard_index, block)
                }
                if blocks:
                    reads.append(FileRead(checkpoint.name, file, blocks))
            incomplete_tables &= {
                table_name for table_name, record in part["sparse"].items() if not record["full"]
            }
    return reads[::-1]


def _changes_rows(block: Record, table_names: set[str]) -> bool:
    return block["kind"] in ("rows", "removed") and block["table"] in table_names


def verify_file_sizes(storage: Storage, manifest: Manifest) -> None:
    """Raise `CorruptCheckpointError` if a required file is missing or has the wrong size."""
    listings = {
        checkpoint.name: storage.list_directory(checkpoint.name)
        for checkpoint in manifest.get_chain()
    }
    for read in plan_reads(manifest):
        display_path = storage.format_path(read.path)
        entry = listings[read.checkpoint_name].get(read.file["name"])
        if entry is None:
            raise CorruptCheckpointError(f"{display_path} is missing")
        if entry.size_bytes != read.file["bytes"]:
            raise CorruptCheckpointError(
                f"{display_path} has {entry.size_bytes:,} bytes, expected {read.file['bytes']:,}"
            )


def _read_file(
    storage: Storage, read: FileRead, buffer: np.ndarray, mark_corruption: bool
) -> Tensors:
    content = buffer[: read.file["bytes"]]
    try:
        checksum = storage.read_with_checksum(read.path, content.data)
    except StorageError as error:
        raise classify_read_error(storage, read.path, error) from None
    if checksum != read.file["checksum"]:
        reason = f"{storage.format_path(read.path)} does not match its checksum"
        if mark_corruption:
            marker_path = f"{read.checkpoint_name}/{CORRUPTION_MARKER_NAME}"
            with suppress(StorageError):
                storage.with_timeout(CLEANUP_TIMEOUT_SECONDS).write_atomically(
                    marker_path, [reason.encode()]
                )
        raise CorruptCheckpointError(reason)
    return decode_tensors(content)


def read_blocks(
    storage: Storage, reads: Sequence[FileRead], *, mark_corruption: bool = False
) -> Iterator[tuple[Record, Tensors]]:
    """Yield each block with its tensors, which are valid only until the next iteration.

    A file's checksum is verified before any of its blocks is yielded. With `mark_corruption`, a
    mismatch writes a marker file, so that pruning never keeps that checkpoint as the fallback.
    """
    if not reads:
        return
    max_file_size = max(read.file["bytes"] for read in reads)
    buffers = [np.empty(max_file_size, np.uint8) for _ in range(2)]
    with ThreadPoolExecutor(1, "checkpoint-read") as executor:

        def prefetch_file(read_index: int) -> Future[Tensors]:
            buffer = buffers[read_index % len(buffers)]
            return executor.submit(_read_file, storage, reads[read_index], buffer, mark_corruption)

        prefetched = prefetch_file(0)
        for read_index, read in enumerate(reads):
            tensors_per_block: list[Tensors] = [{} for _ in read.file["blocks"]]
            for key, tensor in prefetched.result().items():
                index_text, _, field = key.partition(".")
                tensors_per_block[int(index_text)][field] = tensor
            if read_index + 1 < len(reads):
                prefetched = prefetch_file(read_index + 1)
            for block_index, block in read.blocks.items():
                yield block, tensors_per_block[block_index]
