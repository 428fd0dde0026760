"""The `Join`, `Heartbeat` and `Leave` RPCs: a worker's session from its start to its end."""

import asyncio
import time

from psstrategy.errors import RefusedError, ServerLostError
from psstrategy.server.coordinator import completion
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.lifecycle import JobLifecycle
from psstrategy.server.coordinator.status import build_timing_record
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.server.coordinator.worker_record import Departure, WorkerRecord
from psstrategy.server.options import ServerOptions
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import encode_loop_id
from psstrategy.transport.messages.positions import encode_data_position
from psstrategy.transport.messages.telemetry import encode_text
from psstrategy.transport.rpc.methods import ServerStream

# A running worker whose connection broke reconnects within this time.
_RECONNECT_TIMEOUT_SECONDS = 0.5
_RANK_POLL_INTERVAL_SECONDS = 0.05


class SessionCoordinator:
    """Refreshes the progress before a session begins or ends, to record earlier pushes first."""

    def __init__(
        self, options: ServerOptions, lifecycle: JobLifecycle, telemetry: TelemetryBuffer
    ) -> None:
        self.draining_ranks: set[int] = set()
        self.needs_restart = False
        """A worker cannot continue from the restored checkpoint, so the launcher must restart."""
        self._options, self._lifecycle, self._telemetry = options, lifecycle, telemetry
        self._counted_ranks = set(range(options.workers))
        self._pending_leave_count = 0

    @property
    def worker_count(self) -> int:
        """The workers' `job.num_workers`, which includes the finished and the lost."""
        return len(self._counted_ranks)

    async def join_worker(self, generation: Generation, request: pb.JoinRequest) -> pb.JoinResponse:
        await generation.catalog.warm_start.configure(self._options, request)
        is_rolled_back = not generation.workers.has_client(request.client_id)
        if is_rolled_back and generation.initial_state.global_step < request.required_global_step:
            raise await self._request_restart(generation, request.rank)
        await self._free_rank(generation, request)
        worker = generation.workers.add_worker(request)
        self._counted_ranks.add(worker.rank)
        self._require_heartbeat(generation, worker, self._options.access.heartbeat_timeout)
        await generation.cuts.wait_for_cut()
        await generation.progress_reader.refresh_progress()
        if worker.progress.push_count < request.required_push_count:
            if self._options.skips_checkpoints:
                raise await self._request_restart(generation, request.rank)
            self._remove_lost_worker(generation, worker)
            message = (
                f"worker {worker.rank} lost the connection to a server, and its latest pushes "
                "were lost. Only pushes in a complete job.batches loop are repeated "
                "automatically: start the job again"
            )
            if self._lifecycle.is_recoverable:
                message += ", which resumes from the last checkpoint"
            raise ServerLostError(message)
        self._telemetry.record_event("joined", f"worker {worker.rank} joined")
        return self._build_join_response(generation, worker)

    async def serve_heartbeats(
        self, stream: ServerStream[pb.HeartbeatRequest, pb.HeartbeatResponse]
    ) -> None:
        heartbeat = await stream.read()
        session = heartbeat.session
        generation = self._lifecycle.get_generation(session.generation)
        worker = generation.workers.get_connected(session)
        worker.heartbeat_stream_count += 1
        try:
            while True:
                self._record_heartbeat(generation, worker, heartbeat)
                await stream.write(
                    pb.HeartbeatResponse(
                        worker_count=self.worker_count,
                        should_drain=worker.rank in self.draining_ranks,
                        force_state_report=generation.checkpoints.forces_state_report,
                        has_checkpoint=generation.checkpoints.latest_manifest is not None,
                        idle_seconds=generation.progress.get_idle_seconds(),
                    )
                )
                heartbeat = await stream.read()
                self._lifecycle.get_generation(session.generation).workers.get_connected(session)
        finally:
            worker.heartbeat_stream_count -= 1
            self._require_heartbeat(generation, worker, _RECONNECT_TIMEOUT_SECONDS)

    async def end_session(self, generation: Generation, request: pb.LeaveRequest) -> None:
        await generation.progress_reader.refresh_progress()
        worker = generation.workers.get_connected(request.session)
        self._record_heartbeat(generation, worker, request.final_heartbeat)
        _remove_worker(generation, worker, "left", request.is_finished)
        error = completion.record_finish(generation, worker) if request.is_finished else None
        self._telemetry.record_event("left", f"worker {worker.rank} left")
        if worker.rank in self.draining_ranks:
            self._counted_ranks.discard(worker.rank)
        is_last_worker = not generation.workers.has_members()
        self._pending_leave_count += 1
        try:
            await generation.cuts.wait_for_cut()
            if is_last_worker and request.is_finished:
                generation.row_write_ledger.finish_job(generation.progress.counters.global_step)
            # Pushes outside a loop are in no checkpoint yet, and their worker cannot repeat them.
            if is_last_worker or request.is_finished:
                await generation.checkpoints.save_checkpoint(only_for_pushes=not is_last_worker)
            if is_last_worker:
                await generation.shard_monitor.refresh_stats()
        finally:
            self._pending_leave_count -= 1
            if not self._pending_leave_count:
                is_finished = request.is_finished and not completion.list_lost_loaders(generation)
                self._lifecycle.stop_if_empty(generation, is_finished)
        if request.is_finished and (error := error or completion.check_partial_batches(generation)):
            raise error

    def _build_join_response(self, generation: Generation, worker: WorkerRecord) -> pb.JoinResponse:
        member, initial_state = worker.member, generation.initial_state
        positions = generation.membership.positions
        response = pb.JoinResponse(
            session=pb.SessionId(
                generation=generation.id, rank=worker.rank, incarnation=member.incarnation
            ),
            worker_count=self.worker_count,
            is_recoverable=self._lifecycle.is_recoverable,
            is_late_joiner=member.is_late_joiner,
            may_repeat_pushes=generation.membership.has_pushed_outside_loop,
            push_count=worker.progress.push_count,
            worker_step=generation.progress.counters.worker_step,
            tracked_state=generation.tracked_states.get_starting_state(
                worker.rank, member.is_late_joiner
            ),
            next_loop_id=encode_loop_id(worker.next_loop_id),
            data_position=encode_data_position(positions.get_position(worker.rank)),
            unfinished_position=encode_data_position(positions.get_unfinished_segment()),
            warm_start_summary=encode_text(generation.catalog.warm_start.describe_source()),
            pending_warm_start_table_names=generation.catalog.warm_start.list_expected_tables(),
        )
        if initial_state.manifest and initial_state.global_step:
            response.restored_table_names.extend(spec.name for spec in initial_state.manifest.specs)
            response.initial_table_names.extend(generation.catalog.restored_initial_table_names)
        return response

    def _record_heartbeat(
        self, generation: Generation, worker: WorkerRecord, heartbeat: pb.HeartbeatRequest
    ) -> None:
        worker.record_heartbeat(heartbeat)
        generation.tracked_states.record_state(worker, heartbeat.tracked_state, is_ordered=False)
        self._telemetry.record_metrics(worker.rank, heartbeat.metrics)
        if heartbeat.has_progressed:
            generation.progress.record_activity()
        if heartbeat.HasField("timings"):
            record = build_timing_record(generation, worker.rank, heartbeat.timings)
            self._telemetry.record_timings(record)

    async def _request_restart(self, generation: Generation, rank: int) -> ServerLostError:
        """Block the worker until the launcher kills it. Returns the error for a timeout."""
        self.needs_restart, timeout_seconds = True, generation.settings.rpc_timeout_seconds
        await generation.tasks.sleep(timeout_seconds)
        return ServerLostError(
            f"worker {rank} cannot continue from the last checkpoint, and the launcher did not "
            f"restart the job within {timeout_seconds:g} s"
        )

    async def _free_rank(self, generation: Generation, request: pb.JoinRequest) -> None:
        """Return when the rank has no session, or raise `RefusedError`."""
        deadline = time.monotonic() + 2 * _RECONNECT_TIMEOUT_SECONDS
        while True:
            await generation.progress_reader.refresh_progress()
            if (worker := generation.workers.find_connected(request.rank)) is None:
                return
            if worker.client_id == request.client_id:
                _remove_worker(generation, worker, "lost", is_finished=False)
                return
            # A launcher starts a rank again only after it has declared the old process lost.
            if self._options.supervised and not request.is_rejoin and worker.pid != request.pid:
                self._remove_lost_worker(generation, worker)
                return
            if time.monotonic() > deadline:
                raise RefusedError(
                    f"rank {request.rank} is taken by process {worker.pid} on {worker.host}: give "
                    "each worker its own rank, and each job its own servers"
                )
            await generation.tasks.sleep(_RANK_POLL_INTERVAL_SECONDS)

    def _require_heartbeat(
        self, generation: Generation, worker: WorkerRecord, timeout_seconds: float
    ) -> None:
        """Fence the worker unless it has a heartbeat stream after `timeout_seconds`."""

        async def check_heartbeat() -> None:
            await asyncio.sleep(timeout_seconds)
            await generation.progress_reader.read_reports()
            if not worker.departure and not worker.heartbeat_stream_count:
                self._remove_lost_worker(generation, worker)
                self._lifecycle.stop_if_empty(generation, is_finished=False)

        generation.tasks.start_task(check_heartbeat())

    def _remove_lost_worker(self, generation: Generation, worker: WorkerRecord) -> None:
        if worker.departure:
            return
        _remove_worker(generation, worker, "lost", is_finished=False)
        generation.cuts.request_cut()
        message = f"worker {worker.rank} was lost; the other workers continue"
        self._telemetry.record_event("worker_lost", message)


def _remove_worker(
    generation: Generation, worker: WorkerRecord, departure: Departure, is_finished: bool
) -> None:
    generation.workers.remove_worker(worker, departure, is_finished)
    generation.progress.partial_batches.end_session(worker.member.incarnation)
