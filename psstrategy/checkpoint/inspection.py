"""Verifies and describes checkpoints, without writing to their directory."""

import dataclasses
from collections.abc import Iterator

from psstrategy.checkpoint.layout import TAGS_DIRECTORY_NAME, parse_sequence_number
from psstrategy.checkpoint.listing import list_tags
from psstrategy.checkpoint.location import CheckpointLocation
from psstrategy.checkpoint.manifest import Corruption, Manifest, Record
from psstrategy.checkpoint.non_finite import has_non_finite_value
from psstrategy.checkpoint.reader import plan_reads, read_blocks
from psstrategy.checkpoint.storage import Storage, Url
from psstrategy.tables import SparseSpec


class _FileVerifier:
    """Reads each file once, although every increment of a chain requires the files of its base."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._non_finite_blocks_per_path: dict[str, set[int]] = {}

    def find_non_finite_tables(self, manifest: Manifest) -> list[str]:
        """Raises `CorruptCheckpointError` if a checksum does not match."""
        reads = plan_reads(manifest)
        new_reads = [
            dataclasses.replace(read, blocks=dict(enumerate(read.file["blocks"])))
            for read in reads
            if read.path not in self._non_finite_blocks_per_path
        ]
        blocks = read_blocks(self._storage, new_reads)
        for read in new_reads:
            self._non_finite_blocks_per_path[read.path] = {
                index for index in read.blocks if has_non_finite_value(next(blocks)[1].values())
            }
        return sorted(
            {
                read.blocks[index]["table"]
                for read in reads
                for index in self._non_finite_blocks_per_path[read.path] & read.blocks.keys()
            }
        )


def _describe_tables(manifest: Manifest) -> Iterator[Record]:
    for spec in manifest.specs:
        description = spec.to_record()
        if isinstance(spec, SparseSpec):
            records = [part["sparse"][spec.name] for part in manifest.parts]
            for key in ("rows", "written", "removed"):
                description[key] = sum(record[key] for record in records)
        yield description


def is_valid(report: Record) -> bool:
    return not report["damage"] and not report["non_finite_tables"]


def _create_reports(location: CheckpointLocation) -> list[Record]:
    """Latest first."""
    verifier = _FileVerifier(location.storage)

    def create_report(manifest: Manifest) -> Record:
        return {
            "name": manifest.name,
            "damage": None,
            "non_finite_tables": verifier.find_non_finite_tables(manifest),
            "time": manifest.time,
            **{key: manifest.job.get(key) for key in ("step", "samples", "mode", "workers")},
            "servers": len(manifest.parts),
            "parent": manifest.parent.name if manifest.parent else None,
            "bytes": manifest.size_bytes,
            "tables": list(_describe_tables(manifest)),
        }

    reports: list[Record] = [
        {"name": result.name, "damage": result.reason, "non_finite_tables": []}
        if isinstance(result, Corruption)
        else result
        for result in location.read_checkpoints(create_report)
    ]
    if not location.checkpoint_name:
        reports.sort(key=lambda report: parse_sequence_number(report["name"]), reverse=True)
    return reports


def inspect_checkpoints(url: Url) -> Record:
    """Verify every checkpoint at `url`, and return the document that `inspect --json` prints."""
    location = CheckpointLocation(url)
    reports = _create_reports(location)
    tags = [] if location.checkpoint_name else list_tags(location.storage)
    return {
        "newest_sound": next((report["name"] for report in reports if is_valid(report)), None),
        "checkpoints": reports,
        "tags": {
            tag: _create_reports(location.get_subdirectory(f"{TAGS_DIRECTORY_NAME}/{tag}"))[0]
            for tag in tags
        },
        "unrecognized": [
            {"name": entry.name, "description": entry.description}
            for entry in location.list_unrecognized_entries()
        ],
    }
