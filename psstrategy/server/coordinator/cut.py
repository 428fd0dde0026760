"""The consistent cut: changes the members, or snapshots the tables, at one point on all shards."""

import asyncio
from collections.abc import Callable

from psstrategy.consistency.commit_scheduler import merge_sequence_numbers
from psstrategy.consistency.membership import Membership
from psstrategy.server.coordinator.progress import ProgressReader
from psstrategy.server.coordinator.shard_group import METADATA_SHARD_INDEX, ShardGroup
from psstrategy.server.coordinator.task_scope import TaskScope
from psstrategy.server.coordinator.workers import WorkerRegistry
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import encode_member
from psstrategy.transport.rpc import methods

SnapshotCallback = Callable[[], pb.SnapshotSpec]
RowWriteCallback = Callable[[], pb.RowWriteCommit]


class CutCoordinator:
    """Runs one cut at a time. All requests that arrive during a cut share the next one."""

    def __init__(
        self,
        generation_id: int,
        shards: ShardGroup,
        tasks: TaskScope,
        membership: Membership,
        workers: WorkerRegistry,
        progress_reader: ProgressReader,
    ) -> None:
        self._generation_id, self._shards, self._tasks = generation_id, shards, tasks
        self._membership, self._workers = membership, workers
        self._progress_reader = progress_reader
        self._is_requested = asyncio.Event()
        self._next_cut: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._snapshot_callback: SnapshotCallback | None = None
        self._row_write_callbacks: list[RowWriteCallback] = []
        tasks.start_task(self._run_requested_cuts())

    def request_cut(self) -> None:
        self._is_requested.set()

    async def wait_for_cut(self, snapshot_callback: SnapshotCallback | None = None) -> None:
        """Request a cut, and return when one that began after this call has ended.

        `snapshot_callback` runs while the job's progress covers exactly the cut's pushes.
        """
        self._snapshot_callback = snapshot_callback or self._snapshot_callback
        self.request_cut()
        await self._tasks.wait_for_result(self._next_cut)

    async def commit_row_write(self, callback: RowWriteCallback) -> None:
        """Run `callback` in a cut, before its snapshot. Returns when the shards have the result."""
        self._row_write_callbacks.append(callback)
        await self.wait_for_cut()

    async def _run_requested_cuts(self) -> None:
        while True:
            await self._is_requested.wait()
            self._is_requested.clear()
            cut, self._next_cut = self._next_cut, asyncio.get_running_loop().create_future()
            snapshot_callback, self._snapshot_callback = self._snapshot_callback, None
            await self._run_cut(snapshot_callback)
            cut.set_result(None)

    async def _run_cut(self, snapshot_callback: SnapshotCallback | None) -> None:
        sequence_numbers = await self._pause_commits()
        await self._progress_reader.read_reports()
        # No await may separate the decisions from the members and the snapshot that are sent.
        results = [
            (self._workers.latest_record_per_rank[rank], result)
            for rank, result in self._membership.release_waiters().items()
        ]
        row_write_callbacks, self._row_write_callbacks = self._row_write_callbacks, []
        row_writes = [callback() for callback in row_write_callbacks]
        request = pb.ResumeCommitsRequest(
            row_writes=row_writes,
            generation=self._generation_id,
            applied_sequence_numbers=sequence_numbers,
            members=map(encode_member, self._membership.list_members()),
            snapshot=snapshot_callback() if snapshot_callback else None,
        )
        await self._shards.broadcast_request(methods.RESUME_COMMITS, request)
        for worker, result in results:
            worker.end_wait(result)

    async def _pause_commits(self) -> dict[int, int]:
        """Return the last push of each rank in the cut. Shard 0 has then applied exactly those."""
        responses = await self._shards.broadcast_request(
            methods.PAUSE_COMMITS, pb.PauseCommitsRequest(generation=self._generation_id)
        )
        per_shard = [dict(response.applied_sequence_numbers) for response in responses]
        sequence_numbers = merge_sequence_numbers(per_shard)
        if per_shard[METADATA_SHARD_INDEX] != sequence_numbers:
            request = pb.RollForwardRequest(
                generation=self._generation_id, applied_sequence_numbers=sequence_numbers
            )
            await self._shards.call_shard(METADATA_SHARD_INDEX, methods.ROLL_FORWARD, request)
        return sequence_numbers
