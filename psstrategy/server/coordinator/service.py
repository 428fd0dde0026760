"""The `Coordinator` service of the .proto. Each handler finds the generation and delegates."""

import contextlib
from typing import TYPE_CHECKING

from google.protobuf.empty_pb2 import Empty

from psstrategy.server.coordinator import (
    batch_leases,
    row_writes,
    split_leases,
    sync_points,
    table_declaration,
)
from psstrategy.server.coordinator.checkpoint_throttle import CheckpointThrottle
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.join_validation import JoinValidator
from psstrategy.server.coordinator.lifecycle import JobLifecycle
from psstrategy.server.coordinator.save_requests import save_for_worker
from psstrategy.server.coordinator.sessions import SessionCoordinator
from psstrategy.server.coordinator.shard_group import ShardGroup
from psstrategy.server.coordinator.status import build_job_status
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.server.options import ServerOptions
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.evaluation import decode_evaluation_call, encode_plan
from psstrategy.transport.messages.telemetry import encode_text
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.methods import BoundMethod

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory


class CoordinatorService:
    """`job_id` differs between jobs, and is the same in a replacement of server 0."""

    def __init__(
        self,
        options: ServerOptions,
        shards: ShardGroup,
        directory: "CheckpointDirectory | None",
        job_id: str,
        has_launcher: bool,
    ) -> None:
        self._shards = shards
        self._telemetry = TelemetryBuffer(has_launcher)
        self._throttle = CheckpointThrottle(options.skips_checkpoints)
        self._join_validator = JoinValidator(options)
        self.lifecycle = JobLifecycle(options, shards, directory, self._telemetry, job_id)
        self._sessions = SessionCoordinator(options, self.lifecycle, self._telemetry)

    def bind_methods(self) -> list[BoundMethod]:
        return [
            methods.JOIN.bind(self.join),
            methods.HEARTBEAT.bind(self._sessions.serve_heartbeats),
            methods.DECLARE_TABLE.bind(self.declare_table),
            methods.WAIT_AT_SYNC_POINT.bind(self.wait_at_sync_point),
            methods.WAIT_AT_COLLECTIVE.bind(self.wait_at_sync_point),
            methods.RESTORE_COLLECTIVE_RESULTS.bind(self.restore_collective_results),
            methods.LEASE_BATCHES.bind(self.lease_batches),
            methods.COMMIT_ROW_WRITE.bind(self.commit_row_write),
            methods.DECLARE_SOURCE.bind(self.declare_source),
            methods.LEASE_SPLITS.bind(self.lease_splits),
            methods.DECLARE_EVALUATION.bind(self.declare_evaluation),
            methods.GET_EVALUATION_PLAN.bind(self.get_evaluation_plan),
            methods.LEAVE.bind(self.leave),
            methods.SAVE_CHECKPOINT.bind(self.save_checkpoint),
            methods.POLL.bind(self.poll),
            methods.STOP_JOB.bind(self.stop_job),
        ]

    async def join(self, request: pb.JoinRequest) -> pb.JoinResponse:
        has_generation = self.lifecycle.generation is not None
        settings = self._join_validator.validate_request(request, has_generation)
        generation = await self.lifecycle.wait_for_generation(request, settings)
        return await self._sessions.join_worker(generation, request)

    async def declare_table(self, request: pb.DeclareTableRequest) -> pb.DeclareTableResponse:
        generation = self._get_generation(request.session)
        return await table_declaration.declare_table(generation, self._shards, request)

    async def wait_at_sync_point(
        self, request: pb.WaitAtSyncPointRequest
    ) -> pb.WaitAtSyncPointResponse:
        generation = self._get_generation(request.session)
        response = await sync_points.wait_at_sync_point(generation, request, self._throttle)
        response.worker_count = self._sessions.worker_count
        return response

    async def restore_collective_results(
        self, request: pb.RestoreCollectiveResultsRequest
    ) -> Empty:
        sync_points.restore_collective_results(self._get_generation(request.session), request)
        return Empty()

    async def lease_batches(self, request: pb.LeaseBatchesRequest) -> pb.LeaseBatchesResponse:
        return await batch_leases.lease_batches(self._get_generation(request.session), request)

    async def commit_row_write(
        self, request: pb.CommitRowWriteRequest
    ) -> pb.CommitRowWriteResponse:
        return await row_writes.commit_row_write(self._get_generation(request.session), request)

    async def declare_source(self, request: pb.DeclareSourceRequest) -> pb.DeclareSourceResponse:
        return split_leases.declare_source(self._get_generation(request.session), request)

    async def lease_splits(self, request: pb.LeaseSplitsRequest) -> pb.LeaseSplitsResponse:
        return split_leases.lease_splits(self._get_generation(request.session), request)

    async def declare_evaluation(self, request: pb.DeclareEvaluationRequest) -> Empty:
        planner = self._get_generation(request.session).membership.evaluations
        planner.record_call(request.session.rank, decode_evaluation_call(request))
        return Empty()

    async def get_evaluation_plan(self, request: pb.GetEvaluationPlanRequest) -> pb.EvaluationPlan:
        planner = self._get_generation(request.session).membership.evaluations
        return encode_plan(planner.get_result(request.session.rank))

    async def leave(self, request: pb.LeaveRequest) -> Empty:
        await self._sessions.end_session(self._get_generation(request.session), request)
        return Empty()

    async def save_checkpoint(self, request: pb.SaveCheckpointRequest) -> pb.SaveCheckpointResponse:
        if not request.HasField("session"):
            await self.lifecycle.save_for_shutdown()
            return pb.SaveCheckpointResponse()
        generation = self._get_generation(request.session)
        await generation.progress_reader.refresh_progress()
        worker = generation.workers.get_connected(request.session)
        generation.tracked_states.record_state(worker, request.tracked_state, is_ordered=True)
        return pb.SaveCheckpointResponse(path=await save_for_worker(generation, request))

    async def poll(self, request: pb.PollRequest) -> pb.PollResponse:
        lifecycle = self.lifecycle
        lifecycle.set_absent_ranks(request.absent_ranks)
        self._sessions.draining_ranks = set(request.draining_ranks)
        pending_pushes: dict[int, pb.PendingPush] = {}
        if generation := lifecycle.generation:
            # These raise only the reason why the generation ended, which the status reports.
            with contextlib.suppress(Exception):
                pending_pushes = await generation.shard_monitor.read_pending_pushes()
                await generation.progress_reader.refresh_progress()
        status = pb.JobStatus()
        if generation := lifecycle.generation:
            status = build_job_status(generation, pending_pushes)
        needs_restart = self._sessions.needs_restart and not lifecycle.failure
        status.state = "restarting" if needs_restart else lifecycle.state
        status.failure_reason = encode_text(str(lifecycle.failure or ""))
        status.strategy_document = self._join_validator.strategy_document
        return self._telemetry.pop_records(status)

    async def stop_job(self, request: pb.StopJobRequest) -> Empty:
        await self.lifecycle.stop_job(request.save_checkpoint and not self.lifecycle.failure)
        return Empty()

    def _get_generation(self, session: pb.SessionId) -> Generation:
        """Raises unless the session is current."""
        generation = self.lifecycle.get_generation(session.generation)
        generation.workers.get_connected(session)
        return generation
