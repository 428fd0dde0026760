"""Rewrites the checkpoints of one directory without some rows.

A checkpoint changes in one atomic step: its affected files are written under new names, its
manifest is replaced, and then the old files are removed. An increment also has the rows of its
ancestors, so there are two passes:

1. From descendants to ancestors, drop the rows and the admission counts. An increment also lists
   the ids as removed, which hides the older values that its ancestors still have.
2. Now that no checkpoint has the rows, drop the ids from the `removed` blocks.

After a crash, each checkpoint therefore has either all of those rows, unchanged, or none, and a
second run completes the deletion.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.deletion.id_set import IdSet
from psstrategy.checkpoint.manifest import Manifest, Record, write_manifest
from psstrategy.checkpoint.reader import FileRead, plan_reads, read_blocks
from psstrategy.checkpoint.storage import Storage
from psstrategy.checkpoint.tensor_file import Tensors
from psstrategy.checkpoint.writer import write_shard_file

_COUNT_KEY_PER_KIND = {"rows": "written", "removed": "removed"}
_NO_IDS = np.empty(0, np.int64)


class CheckpointEditor:
    """Call `scan`, which only reads, then `apply`."""

    def __init__(
        self, storage: Storage, manifests: list[Manifest], table_name: str, id_set: IdSet
    ) -> None:
        self._storage, self._table_name, self._id_set = storage, table_name, id_set
        self._manifests = sorted(manifests, key=lambda manifest: -len(manifest.get_chain()))
        self._matches: dict[tuple[str, str], dict[int, np.ndarray]] = {}
        """By checkpoint and file name, the ids to delete in each block that has any."""

    def scan(self) -> None:
        """Find the ids in every file of the table. Raises `CorruptCheckpointError`."""
        reads = [
            FileRead(manifest.name, file, blocks)
            for manifest in self._manifests
            for file in manifest.iter_files()
            if (blocks := self._select_blocks(file))
        ]
        keys = ((read, block_index) for read in reads for block_index in read.blocks)
        for (read, block_index), (block, tensors) in zip(
            keys, read_blocks(self._storage, reads), strict=True
        ):
            ids = np.concatenate([tensors[name] for name in _group_fields(block, tensors)])
            if len(matches := ids[self._id_set.contains(ids)]):
                file_key = read.checkpoint_name, read.file["name"]
                self._matches.setdefault(file_key, {})[block_index] = matches
                if block["kind"] == "rows":
                    self._id_set.record_rows(matches)

    def apply(self, verify_ownership: Callable[[], None]) -> dict[str, int]:
        """Return how many rows each checkpoint has lost, by its path."""
        row_counts, manifests = {}, []
        for manifest in self._manifests:
            live_ids = [self._find_live_ids(manifest, part["shard"]) for part in manifest.parts]
            row_counts[self._storage.format_path(manifest.name)] = sum(map(len, live_ids))
            verify_ownership()
            manifests.append(self._rewrite_checkpoint(manifest, ("rows", "sightings"), live_ids))
        for manifest in manifests:
            verify_ownership()
            self._rewrite_checkpoint(manifest, ("removed",), [_NO_IDS] * len(manifest.parts))
        return row_counts

    def _select_blocks(self, file: Record) -> dict[int, Record]:
        return {
            block_index: block
            for block_index, block in enumerate(file["blocks"])
            if block["table"] == self._table_name and block["kind"] != "dense"
        }

    def _find_live_ids(self, manifest: Manifest, shard_index: int) -> np.ndarray:
        """Return the ids to delete that have a row when that shard is restored from `manifest`."""
        live_ids = _NO_IDS
        for read in plan_reads(manifest, lambda index, block: index == shard_index):
            matches = self._matches.get((read.checkpoint_name, read.file["name"]), {})
            for block_index in sorted(matches.keys() & read.blocks.keys()):
                match read.blocks[block_index]["kind"]:
                    case "rows":
                        live_ids = np.concatenate([live_ids, matches[block_index]])
                    case "removed":
                        live_ids = live_ids[~np.isin(live_ids, matches[block_index])]
        return np.unique(live_ids)

    def _rewrite_checkpoint(
        self, manifest: Manifest, kinds: Collection[str], live_ids_per_shard: list[np.ndarray]
    ) -> Manifest:
        """Drop the ids from the blocks of `kinds`, and count `live_ids_per_shard` as removed."""
        storage, parts = self._storage, copy.deepcopy(manifest.parts)
        listing = storage.list_directory(manifest.name)
        old_names = list(filter(layout.SHARD_FILE_PATTERN.fullmatch, listing))
        file_indices = itertools.count(
            1 + max(map(layout.parse_shard_file_index, old_names), default=0)
        )
        for part, live_ids in zip(parts, live_ids_per_shard, strict=True):
            if self._table_name in part["sparse"]:
                self._rewrite_part(manifest.name, part, kinds, live_ids, file_indices)
        if parts != manifest.parts:
            manifest = dataclasses.replace(manifest, parts=parts)
            storage.sync_directory(manifest.name)
            write_manifest(storage, manifest)
        # An interrupted run may have left files too.
        if unused_names := set(old_names) - {file["name"] for file in manifest.iter_files()}:
            for name in sorted(unused_names):
                storage.remove_file(f"{manifest.name}/{name}")
            storage.sync_directory(manifest.name)
        return manifest

    def _rewrite_part(
        self,
        checkpoint_name: str,
        part: Record,
        kinds: Collection[str],
        live_ids: np.ndarray,
        file_indices: Iterator[int],
    ) -> None:
        table_record = part["sparse"][self._table_name]
        files = []

        def append_file(
            blocks: list[Record], tensors: Tensors, matches: dict[int, np.ndarray]
        ) -> None:
            name = layout.format_shard_file_name(part["shard"], next(file_indices))
            file, sync_file = write_shard_file(
                self._storage, f"{checkpoint_name}/{name}", blocks, tensors
            )
            sync_file()
            files.append(file)
            self._matches[checkpoint_name, name] = matches

        for file in part["files"]:
            matches = self._matches.get((checkpoint_name, file["name"]), {})
            edited_indices = {index for index in matches if file["blocks"][index]["kind"] in kinds}
            if not edited_indices:
                files.append(file)
                continue
            for index in edited_indices:
                if count_key := _COUNT_KEY_PER_KIND.get(file["blocks"][index]["kind"]):
                    table_record[count_key] -= len(matches[index])
            tensors = self._filter_file(checkpoint_name, file, edited_indices)
            other_matches = {index: matches[index] for index in matches.keys() - edited_indices}
            # A file of only empty `removed` blocks has no purpose.
            if "removed" not in kinds or len(file["blocks"]) > 1 or len(tensors["0.ids"]):
                append_file(file["blocks"], tensors, other_matches)
        table_record["rows"] -= len(live_ids)
        if len(live_ids) and not table_record["full"]:
            block = {"table": self._table_name, "kind": "removed"}
            append_file([block], {"0.ids": live_ids}, {0: live_ids})
            table_record["removed"] += len(live_ids)
        part["files"] = files

    def _filter_file(self, checkpoint_name: str, file: Record, edited_indices: set[int]) -> Tensors:
        """Return the tensors, with the ids dropped from the blocks at `edited_indices`."""
        read = FileRead(checkpoint_name, file, dict(enumerate(file["blocks"])))
        file_tensors: Tensors = {}
        for block_index, (block, tensors) in enumerate(read_blocks(self._storage, [read])):
            if block_index in edited_indices:
                for id_field, fields in _group_fields(block, tensors).items():
                    is_kept = ~self._id_set.contains(tensors[id_field])
                    tensors.update({field: tensors[field][is_kept] for field in fields})
            file_tensors |= {f"{block_index}.{field}": tensors[field] for field in tensors}
        return file_tensors


def _group_fields(block: Record, tensors: Tensors) -> dict[str, list[str]]:
    """Return each field of ids, with the fields that have one element for each of those ids."""
    if block["kind"] != "sightings":
        return {"ids": list(tensors)}
    return {
        field: [field, field.replace("_ids", "_counts")]
        for field in tensors
        if field.endswith("_ids")
    }
