"""Checkpoints of the whole job."""

import asyncio
import operator
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from psstrategy import checkpoint
from psstrategy.errors import CheckpointError
from psstrategy.server.coordinator.cut import CutCoordinator
from psstrategy.server.coordinator.job_snapshot import JobSnapshot, JobSnapshotter, StateVersion
from psstrategy.server.coordinator.restore import InitialState
from psstrategy.server.coordinator.shard_group import ShardGroup
from psstrategy.server.coordinator.task_scope import TaskScope
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.checkpoint import decode_checkpoint_part
from psstrategy.transport.rpc import methods

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory, Manifest

BATCH_END_TIMEOUT_SECONDS = 10.0
"""How long to wait for a worker to end its batch and report its tracked state."""
SHUTDOWN_BATCH_END_TIMEOUT_SECONDS = 2.0
"""The same after a signal, which a cluster scheduler soon follows with a kill."""


class CheckpointCoordinator:
    """Writes one checkpoint at a time, and none if the latest is current or `directory` is None."""

    def __init__(
        self,
        directory: "CheckpointDirectory | None",
        initial_state: InitialState,
        shards: ShardGroup,
        tasks: TaskScope,
        cuts: CutCoordinator,
        snapshotter: JobSnapshotter,
        telemetry: TelemetryBuffer,
    ) -> None:
        self.latest_manifest = initial_state.manifest
        self._directory, self._generation_id = directory, initial_state.generation_id
        self._shards, self._tasks, self._cuts = shards, tasks, cuts
        self._snapshotter, self._telemetry = snapshotter, telemetry
        self._parent_manifest: Manifest | None = None
        self._saved_version = snapshotter.get_version()
        self._saved_version_per_tag: dict[str, StateVersion] = {}
        self._batch_end_deadlines: list[float] = []
        self._lock = asyncio.Lock()

    @property
    def is_saving(self) -> bool:
        return self._lock.locked()

    @property
    def forces_state_report(self) -> bool:
        """Whether workers must report their tracked state before the end of their batch."""
        return any(time.monotonic() > deadline for deadline in self._batch_end_deadlines)

    async def save_checkpoint(
        self,
        only_for_pushes: bool = False,
        batch_end_timeout_seconds: float = BATCH_END_TIMEOUT_SECONDS,
    ) -> None:
        """Return when a checkpoint of the current state, or of a later one, is published.

        With `only_for_pushes`, new tables and tracked states alone cause no checkpoint.
        """
        await self._run_save(self._save_if_changed(only_for_pushes), batch_end_timeout_seconds)

    async def save_tagged_checkpoint(self, tag: str, is_replay: Callable[[], bool]) -> str:
        """Replace the tag's checkpoint, and return the path of its directory.

        Nothing is saved if its tables are current, or if `is_replay()` at the snapshot.
        """
        directory = self._require_directory().open_tag(tag)
        await self._run_save(self._save_tag(directory, is_replay), BATCH_END_TIMEOUT_SECONDS)
        return directory.format_path()

    def get_latest_path(self) -> str:
        manifest = self.latest_manifest
        return self._require_directory().format_path(manifest.name if manifest else "")

    async def save_row_writes(self) -> None:
        """Return when a checkpoint has every write of rows that was applied before this call."""
        if self._snapshotter.get_version().row_write_count > self._saved_version.row_write_count:
            await self.save_checkpoint(only_for_pushes=True)

    async def save_periodically(self, interval_seconds: float) -> CheckpointError:
        """Return only with an error that no later checkpoint can recover from."""
        while True:
            await asyncio.sleep(interval_seconds)
            try:
                await self._save_if_changed(only_for_pushes=False)
            except checkpoint.NonFiniteCheckpointError as error:
                return error
            except CheckpointError:  # It is recorded as an event, and the next one may succeed.
                continue

    def _require_directory(self) -> "CheckpointDirectory":
        if self._directory is None:
            raise CheckpointError("the job has no checkpoint directory")
        return self._directory

    async def _run_save(self, save: Coroutine[Any, Any, None], timeout_seconds: float) -> None:
        """After `timeout_seconds`, workers report their tracked state in the middle of a batch."""
        self._batch_end_deadlines.append(deadline := time.monotonic() + timeout_seconds)
        try:
            await self._tasks.run_task(save)
        finally:
            self._batch_end_deadlines.remove(deadline)

    async def _save_tag(
        self, directory: "CheckpointDirectory", is_replay: Callable[[], bool]
    ) -> None:
        # Each worker that calls reports its tracked state, which must not cause another write.
        version = (await self._snapshotter.read_version())._replace(tracked_state_change_count=0)
        async with self._lock:
            saved_version = self._saved_version_per_tag.get(directory.tag)
            if is_replay() or (saved_version and all(map(operator.le, version, saved_version))):
                return
            # The shards' change sets restart at every snapshot, so the next checkpoint is full too.
            self._parent_manifest = None
            if result := await self._write_checkpoint(directory, None, is_replay):
                self._saved_version_per_tag[directory.tag] = result[1]

    async def _save_if_changed(self, only_for_pushes: bool) -> None:
        if self._directory is None:
            return
        version = await self._snapshotter.read_version()
        async with self._lock:
            if only_for_pushes:
                is_saved = version.applied_group_count <= self._saved_version.applied_group_count
                is_saved &= version.row_write_count <= self._saved_version.row_write_count
                is_saved &= (
                    version.position_change_count <= self._saved_version.position_change_count
                )
            else:
                is_saved = all(map(operator.le, version, self._saved_version))
            if is_saved:
                return
            # If this attempt fails, its changes are in no checkpoint, so the next must be full.
            parent, self._parent_manifest = self._parent_manifest, None
            if result := await self._write_checkpoint(self._directory, parent):
                self.latest_manifest, self._saved_version = result
                self._parent_manifest = self.latest_manifest

    async def _write_checkpoint(
        self,
        directory: "CheckpointDirectory",
        parent: "Manifest | None",
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> "tuple[Manifest, StateVersion] | None":
        """Returns None, and publishes nothing, if `is_cancelled()` right after the snapshot."""
        name = ""
        try:
            name = await asyncio.to_thread(
                directory.create_name, self._snapshotter.get_global_step()
            )
            is_incremental = parent is not None and not parent.needs_full_checkpoint()
            snapshot = await self._snapshot_job(name, directory.tag, is_incremental)
            should_discard = is_cancelled()
            responses = await self._shards.broadcast_request(
                methods.WAIT_FOR_CHECKPOINT_PART,
                pb.WaitForCheckpointPartRequest(generation=self._generation_id),
            )
            if should_discard:
                await asyncio.to_thread(directory.discard, name)
                return None
            job_record = await self._snapshotter.complete_record(snapshot)
            manifest = await asyncio.to_thread(
                directory.publish,
                name,
                parent=parent,
                specs=[entry.spec for entry in snapshot.tables],
                job=job_record,
                parts=[decode_checkpoint_part(response.part) for response in responses],
            )
        except CheckpointError as error:
            if name:
                await asyncio.to_thread(directory.discard, name)
            self._telemetry.record_event("checkpoint_failed", f"a checkpoint failed: {error}")
            raise
        label = f"tag {directory.tag!r}" if directory.tag else name
        self._telemetry.record_event("checkpoint", f"saved step {job_record['step']} as {label}")
        return manifest, snapshot.version

    async def _snapshot_job(
        self, checkpoint_name: str, tag: str, is_incremental: bool
    ) -> JobSnapshot:
        """Snapshot the coordinator and the shards in one cut. The shards then write their parts."""
        snapshots: list[JobSnapshot] = []

        def create_snapshot() -> pb.SnapshotSpec:
            snapshots.append(snapshot := self._snapshotter.create_snapshot())
            return pb.SnapshotSpec(
                checkpoint_name=checkpoint_name,
                tag=tag,
                is_incremental=is_incremental,
                table_ids=[entry.table_id for entry in snapshot.tables],
            )

        await self._cuts.wait_for_cut(create_snapshot)
        return snapshots[0]
