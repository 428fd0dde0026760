"""A directory of checkpoints: the operations of a running job.

A checkpoint is published when its manifest exists. Files are immutable, the manifest is written
last and removed first, and pruning starts only after a newer checkpoint is durable. A crash or a
full disk at any point therefore leaves every published checkpoint complete.
"""

import copy
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from psstrategy.checkpoint import layout
from psstrategy.checkpoint.listing import is_published, list_checkpoint_names, read_candidates
from psstrategy.checkpoint.manifest import (
    CorruptCheckpointError,
    Corruption,
    Manifest,
    Record,
    read_manifest,
    write_manifest,
)
from psstrategy.checkpoint.non_finite import NonFiniteCheckpointError, describe_non_finite_tables
from psstrategy.checkpoint.ownership import DirectoryLease, OwnershipError
from psstrategy.checkpoint.pruning import (
    prune_checkpoints,
    prune_tag_directory,
    remove_checkpoint,
    remove_late_files,
)
from psstrategy.checkpoint.reader import verify_file_sizes
from psstrategy.checkpoint.restore import RowSink, restore_shard
from psstrategy.checkpoint.storage import CLEANUP_TIMEOUT_SECONDS, Storage, StorageError, Url
from psstrategy.checkpoint.unrecognized import format_entries, validate_contents
from psstrategy.checkpoint.writer import ChunkedSnapshot, write_part
from psstrategy.errors import CheckpointError
from psstrategy.tables import DenseSpec, DenseState, SparseSpec

DEFAULT_TIMEOUT_SECONDS = 180.0
"""The default `rpc_deadline`."""

_logger = logging.getLogger(__name__)


class CheckpointDirectory:
    """The checkpoints of one job, at any fsspec URL. Every method blocks.

    Each shard calls `has_probe`, `write_part` and `restore`. The coordinator calls the others.
    """

    def __init__(self, url: Url, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.tag = ""
        """Not empty in the result of `open_tag`."""
        self._storage = self._root_storage = Storage(url, timeout_seconds)
        self._lease: DirectoryLease | None = None
        self._is_validated = False
        self._last_sequence_number = 0
        self._known_names: set[str] | None = None
        """The checkpoints that existed at the first probe, and those named since."""

    def __str__(self) -> str:
        return self._storage.format_path()

    def format_path(self, name: str = "") -> str:
        return self._storage.format_path(name)

    def open_tag(self, tag: str) -> "CheckpointDirectory":
        """Return the tag's directory, under the same lease. It keeps only its latest checkpoint."""
        directory = copy.copy(self)
        directory.tag = layout.validate_tag(tag)
        directory._storage = self._storage.get_subdirectory(f"{layout.TAGS_DIRECTORY_NAME}/{tag}")
        directory._known_names, directory._last_sequence_number = None, 0
        return directory

    def set_timeout(self, timeout_seconds: float) -> None:
        """Set how long each file operation retries transient storage errors."""
        self._storage.timeout_seconds = timeout_seconds

    def validate_contents(self) -> str | None:
        """Return a warning that lists any unrecognized entries. Later calls return None.

        Raises if the job would disregard trained work in them. Unless the caller has called this,
        `acquire_ownership` and `write_probe` do, and log the warning.
        """
        if self._is_validated:
            return None
        entries = validate_contents(self._storage)
        self._is_validated = True
        if not entries:
            return None
        return f"entries of {self} that are neither restored nor pruned: {format_entries(entries)}"

    def _validate_and_log(self) -> None:
        if warning := self.validate_contents():
            _logger.warning("%s", warning)

    def acquire_ownership(self, job_id: str) -> None:
        """Become the directory's only writer, or raise `OwnershipError`. Idempotent.

        `job_id` differs between jobs and is the same in a replacement of server 0, which takes
        over at once. Only its hash is stored. After a crash on another host, this blocks for up
        to `ownership.LEASE_SECONDS`.
        """
        if self._lease:
            return
        self._lease = lease = DirectoryLease(self._storage, job_id)
        try:
            self._validate_and_log()
            lease.acquire()
        except BaseException:
            self.release_ownership()
            raise

    def release_ownership(self) -> None:
        """Let the next job start at once. Cancels a waiting `acquire_ownership`. Never raises."""
        lease, self._lease = self._lease, None
        if lease:
            lease.release()

    def write_probe(self) -> str:
        """Return the name of an entry that every shard must be able to list, or "" for none.

        Only a job's first call writes a file, so that a rollback succeeds on a full disk.
        """
        self._validate_and_log()
        self._verify_single_writer()
        names = list_checkpoint_names(self._storage)
        if self._lease and self._lease.record_name:
            probe_name = self._lease.record_name
        elif self._known_names is not None or (self._lease and self._lease.is_inherited):
            probe_name = next((name for name in names if is_published(self._storage, name)), "")
        else:
            probe_name = f".probe-{secrets.token_hex(8)}"
            self._storage.create_directory()
            try:
                self._storage.write_in_place(probe_name, b"psstrategy\n")
            except StorageError:
                self.remove_probe(probe_name)
                raise
        if self._known_names is None:
            self._known_names = set(names)
        return probe_name

    def has_probe(self, probe_name: str) -> bool:
        return probe_name in self._storage.list_directory()

    def remove_probe(self, probe_name: str) -> None:
        """Remove the file that `write_probe` wrote, if it wrote one."""
        if layout.PROBE_NAME_PATTERN.fullmatch(probe_name):
            with suppress(StorageError):
                self._storage.with_timeout(CLEANUP_TIMEOUT_SECONDS).remove_file(probe_name)

    def create_name(self, step: int) -> str:
        """Begin a checkpoint. Its name sorts last, even if a rollback has decreased `step`."""
        names = list_checkpoint_names(self._storage)
        self._last_sequence_number = 1 + max(
            [self._last_sequence_number, *map(layout.parse_sequence_number, names)]
        )
        name = layout.create_checkpoint_name(self._last_sequence_number, step)
        if self._known_names is not None:
            self._known_names = self._known_names.intersection(names) | {name}
        self._storage.create_directory(name)
        self._storage.write_in_place(f"{name}/{layout.INCOMPLETE_MARKER_NAME}", b"")
        return name

    def _verify_single_writer(self) -> None:
        """Raise if another job has taken over, or has published here since the first probe.

        Two jobs would prune each other's files and roll back to each other's weights. The lease
        alone misses a job that came and went while this one was suspended.
        """
        if lease := self._lease:
            lease.verify()
        if self._known_names is None:
            return
        for name in set(list_checkpoint_names(self._storage)) - self._known_names:
            if is_published(self._storage, name):
                raise OwnershipError(
                    f"another job has saved {name} in {self}: use a separate --checkpoint-dir "
                    "for each job"
                )

    def write_part(
        self,
        name: str,
        shard_index: int,
        dense_states: Mapping[str, tuple[int, DenseState]],
        snapshots: Mapping[str, ChunkedSnapshot],
    ) -> Record:
        """Write one shard's tables durably, and return the part record for `publish`.

        `dense_states` maps a table name to (offset in the flattened tensor, this shard's state).
        """
        layout.validate_checkpoint_name(name)
        try:
            return write_part(self._storage, name, int(shard_index), dense_states, snapshots)
        finally:
            with suppress(StorageError):
                remove_late_files(self._storage.with_timeout(CLEANUP_TIMEOUT_SECONDS), name)

    def publish(
        self,
        name: str,
        *,
        parent: Manifest | None,
        specs: Iterable[DenseSpec | SparseSpec],
        job: Record,
        parts: Iterable[Record],
    ) -> Manifest:
        """Write the manifest for `parts`, then prune the superseded checkpoints.

        `parent` is the base of the incremental snapshots. If this raises, their changes are in no
        checkpoint, so the next checkpoint must be full. Raises `NonFiniteCheckpointError` if a
        part has a NaN or infinite value.
        """
        layout.validate_checkpoint_name(name)
        parts = sorted(parts, key=lambda part: part["shard"])
        if tables := {table for part in parts for table in part.get("non_finite_tables", ())}:
            raise NonFiniteCheckpointError(
                f"step {job.get('step')} was not saved: {describe_non_finite_tables(tables)}. The "
                f"earlier checkpoints in {self} are kept; lower the learning rate or clip the "
                "gradients, then resume"
            )
        if all(record["full"] for part in parts for record in part["sparse"].values()):
            parent = None
        elif parent is None or len(parent.parts) != len(parts):
            raise CheckpointError(
                f"{name} is incremental, so it requires a parent with {len(parts)} shards"
            )
        manifest = Manifest(name, time.time(), list(specs), job, parts, parent)
        _verify_completeness(manifest)
        try:
            verify_file_sizes(self._storage, manifest)
            if parent:
                read_manifest(self._storage, parent.name)
        except CorruptCheckpointError as error:
            raise CheckpointError(f"cannot publish {name}: {error}") from error
        self._verify_single_writer()
        write_manifest(self._storage, manifest)
        self._storage.sync_directory()
        if self.tag:  # Its directories may be new.
            self._root_storage.sync_directory(layout.TAGS_DIRECTORY_NAME)
            self._root_storage.sync_directory()
        try:
            self._storage.remove_file(f"{name}/{layout.INCOMPLETE_MARKER_NAME}")
            (prune_tag_directory if self.tag else prune_checkpoints)(self._storage, manifest)
        except CheckpointError as error:  # The next publication prunes again.
            _logger.warning("old checkpoints were not pruned: %s", error)
        return manifest

    def discard(self, name: str) -> None:
        """Remove a checkpoint that failed to publish. Pruning removes any remaining files."""
        layout.validate_checkpoint_name(name)
        storage = self._storage.with_timeout(CLEANUP_TIMEOUT_SECONDS)
        with suppress(StorageError):
            remove_checkpoint(storage, name)
            remove_late_files(storage, name)

    def read_manifest(self, name: str) -> Manifest:
        layout.validate_checkpoint_name(name)
        return read_manifest(self._storage, name)

    def list_candidates(self) -> Iterator[Manifest | Corruption]:
        """Yield published checkpoints, latest first. Verifies file sizes but not checksums."""
        return read_candidates(self._storage, list_checkpoint_names(self._storage))

    def restore(
        self,
        manifest: Manifest,
        dense_ranges: Mapping[str, tuple[int, int]],
        row_sinks: Mapping[str, RowSink],
        *,
        shard_index: int = 0,
        shard_count: int = 1,
    ) -> dict[str, DenseState]:
        """Restore one shard: fill the empty `row_sinks`, and return the state of `dense_ranges`.

        After a `CorruptCheckpointError` the sinks are partly filled and must be discarded.
        """
        return restore_shard(
            self._storage,
            manifest,
            dense_ranges,
            row_sinks,
            shard_index=shard_index,
            shard_count=shard_count,
            mark_corruption=True,
        )


def _verify_completeness(manifest: Manifest) -> None:
    """Reject parts that cannot be restored, before they cause a valid checkpoint to be pruned."""
    shard_indices = [part["shard"] for part in manifest.parts]
    if not shard_indices or shard_indices != list(range(len(shard_indices))):
        raise CheckpointError(
            f"{manifest.name} requires one part from each shard, got shards {shard_indices}"
        )
    value_counts: Counter[str] = Counter()
    for file in manifest.iter_files():
        for block in file["blocks"]:
            if block["kind"] == "dense":
                value_counts[block["table"]] += block["stop"] - block["start"]
    for spec in manifest.specs:
        if isinstance(spec, DenseSpec):
            is_complete = value_counts[spec.name] == spec.size
        else:
            is_complete = all(spec.name in part["sparse"] for part in manifest.parts)
        if not is_complete:
            raise CheckpointError(f"table {spec.name!r} is incomplete in {manifest.name}")
