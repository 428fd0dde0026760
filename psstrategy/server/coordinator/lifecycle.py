"""A job from its first worker to its end, across rollbacks."""

import asyncio
import contextlib
from collections.abc import Collection, Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from psstrategy.errors import JobError, ServerLostError
from psstrategy.server.coordinator.checkpointer import SHUTDOWN_BATCH_END_TIMEOUT_SECONDS
from psstrategy.server.coordinator.completion import check_absent_ranks
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.restore import JobRestorer
from psstrategy.server.coordinator.shard_group import ShardGroup
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.server.options import ServerOptions
from psstrategy.strategy import Settings
from psstrategy.transport.errors import SessionInterruptedError, SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.telemetry import encode_text
from psstrategy.transport.rpc import methods

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory

_SHUTDOWN_TIMEOUT_SECONDS = 2.0
# After a failure, server 0 keeps serving for this long so that every worker receives the reason.
_FAILURE_GRACE_SECONDS = 2.0


class JobLifecycle:
    """The first generation starts when a worker joins, because only workers have the strategy."""

    def __init__(
        self,
        options: ServerOptions,
        shards: ShardGroup,
        directory: "CheckpointDirectory | None",
        telemetry: TelemetryBuffer,
        job_id: str,
    ) -> None:
        self.generation: Generation | None = None
        self.failure: Exception | None = None
        self.is_recoverable = directory is not None
        self._options, self._shards = options, shards
        self._directory, self._telemetry = directory, telemetry
        self._restorer = JobRestorer(shards, telemetry, directory, job_id)
        self._expected_ranks = list(range(options.workers))
        self._absent_ranks: set[int] = set()
        self._start_task: asyncio.Task[None] | None = None
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._has_rolled_back = False

    @property
    def state(self) -> str:
        if self.failure:
            return "failed"
        if self.generation:
            return "running"
        return "recovering" if self._has_rolled_back else "starting"

    def get_generation(self, generation_id: int) -> Generation:
        """Raises unless that generation is running."""
        if self.failure:
            raise self.failure
        if self.generation is None or self.generation.id != generation_id:
            raise SupersededError("the job has rolled back")
        return self.generation

    async def wait_for_generation(self, request: pb.JoinRequest, settings: Settings) -> Generation:
        """Return the running generation, which this may start. Fails a job that has lost state."""
        is_known = self.generation and self.generation.workers.has_client(request.client_id)
        if request.is_rejoin and not is_known and not self.is_recoverable:
            self._fail_job(
                ServerLostError(
                    f"server 0 at {self._options.servers[0]} has restarted and lost its tables, "
                    "and the job has no checkpoint directory to restore them from"
                )
            )
        while self.generation is None and not self.failure:
            if self._start_task is None or self._start_task.done():
                self._start_task = self._run_in_background(
                    self._start_generation(settings, is_restart=request.is_rejoin)
                )
            await asyncio.shield(self._start_task)
        generation = self.get_generation(self.generation.id if self.generation else 0)
        if request.has_checkpoint and not generation.checkpoints.latest_manifest:
            error = ServerLostError(
                f"the job's checkpoints are not in {self._directory} after a restart, so it would "
                "start from step 0: keep --checkpoint-dir on storage that outlives a server's host"
            )
            self._fail_job(error)
            raise error
        return generation

    def set_absent_ranks(self, ranks: Collection[int]) -> None:
        """Stop waiting for `ranks`, which will get no process."""
        self._absent_ranks, generation = set(ranks), self.generation
        if generation and not self.failure and generation.workers.remove_expected(ranks):
            generation.cuts.request_cut()
        if generation and (error := check_absent_ranks(generation, self._absent_ranks)):
            self._fail_job(error)

    def stop_if_empty(self, generation: Generation, is_finished: bool) -> None:
        """Without a launcher, end the job with its last worker, unless a lost one is replaced."""
        if not self._options.supervised and not generation.workers.has_members():
            self._run_in_background(self._stop_empty_job(generation, is_finished))

    async def save_for_shutdown(self) -> None:
        if self.generation:
            await self.generation.checkpoints.save_checkpoint(
                batch_end_timeout_seconds=SHUTDOWN_BATCH_END_TIMEOUT_SECONDS
            )

    async def stop_job(self, save_checkpoint: bool, failure_reason: str = "") -> None:
        """With a `failure_reason`, every server exits with a non-zero status."""
        if save_checkpoint:
            await self.save_for_shutdown()
        if failure_reason:
            self._fail_job(JobError(failure_reason))
        await self._shut_down_servers(failure_reason)

    async def close(self) -> None:
        self._end_generation(JobError("the job has ended"))
        await self._restorer.release_directory()

    async def _start_generation(self, settings: Settings, is_restart: bool) -> None:
        try:
            initial_state = await self._restorer.restore_job(settings)
        except Exception as error:
            self._fail_job(error)
            return
        self.generation = generation = Generation(
            initial_state,
            [rank for rank in self._expected_ranks if rank not in self._absent_ranks],
            self._shards,
            self._directory,
            self._telemetry,
            self._handle_task_failure,
        )
        if self.is_recoverable:
            generation.tasks.start_task(self._save_periodically(generation))
        if is_restart and not self._options.supervised:
            generation.tasks.start_task(self._expire_expected_workers(generation))

    async def _save_periodically(self, generation: Generation) -> None:
        interval_seconds = self._options.checkpoint_interval_seconds
        self._fail_job(await generation.checkpoints.save_periodically(interval_seconds))

    async def _expire_expected_workers(self, generation: Generation) -> None:
        """After a restart without a launcher, it is unknown which workers had already left."""
        await asyncio.sleep(2 * self._options.access.heartbeat_timeout)
        if generation.workers.remove_expected(generation.workers.list_member_ranks()):
            generation.cuts.request_cut()
        self.stop_if_empty(generation, is_finished=True)

    async def _stop_empty_job(self, generation: Generation, is_finished: bool) -> None:
        timeout_seconds = generation.settings.rpc_timeout_seconds
        if not is_finished:
            with contextlib.suppress(JobError):  # It is recorded as an event.
                await self.save_for_shutdown()
            await asyncio.sleep(timeout_seconds)
        if self.generation is not generation or generation.workers.has_members():
            return
        if is_finished:
            await self._shut_down_servers("")
        else:
            self._fail_job(
                JobError(f"the last worker was lost, and none joined within {timeout_seconds:g} s")
            )

    def _handle_task_failure(self, error: Exception) -> None:
        """Roll back if a server was lost and the job is recoverable. Otherwise fail the job."""
        generation = self.generation
        assert generation is not None
        if not isinstance(error, SessionInterruptedError):
            self._fail_job(error)
        elif not self.is_recoverable:
            self._fail_job(
                ServerLostError(
                    f"{error}, and the job has no checkpoint directory to restore it from "
                    "(--checkpoint-dir)"
                )
            )
        else:
            message = f"{error}; rolling back to the last checkpoint"
            self._telemetry.record_event("server_lost", message, error.server_index)
            self._expected_ranks = generation.workers.list_member_ranks()
            self._end_generation(SupersededError("the job has rolled back"))
            self.generation, self._has_rolled_back = None, True
            self._start_task = self._run_in_background(
                self._start_generation(generation.settings, is_restart=True)
            )

    def _fail_job(self, error: Exception) -> None:
        if self.failure:
            return
        self.failure = error
        self._telemetry.record_event("failed", str(error))
        self._end_generation(error)
        if not self._options.supervised:
            self._run_in_background(self._shut_down_servers(str(error)))

    def _end_generation(self, reason: Exception) -> None:
        if self.generation:
            self.generation.tasks.close(reason)

    async def _shut_down_servers(self, failure_reason: str) -> None:
        """Server 0 is last, because its process runs the coordinator."""
        self._end_generation(JobError("the job has ended"))
        request = pb.ShutdownRequest(failure_reason=encode_text(failure_reason))
        await self._send_shutdown(range(1, self._shards.shard_count), request)
        if failure_reason:
            await asyncio.sleep(_FAILURE_GRACE_SECONDS)
        await self._send_shutdown([0], request)

    async def _send_shutdown(
        self, shard_indices: Iterable[int], request: pb.ShutdownRequest
    ) -> None:
        """An unreachable server is skipped. It exits when the coordinator stops calling it."""
        calls = [
            self._shards.call_shard(shard_index, methods.SHUTDOWN, request, retry_seconds=0)
            for shard_index in shard_indices
        ]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                await asyncio.gather(*calls, return_exceptions=True)

    def _run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task
