"""The `Shard` service of the .proto."""

import asyncio
import os
import socket
import time
from typing import TYPE_CHECKING, Any

import psutil
from google.protobuf.empty_pb2 import Empty

from psstrategy.consistency.commit_scheduler import FencedError
from psstrategy.errors import CheckpointError, MismatchError, RefusedError
from psstrategy.server.options import ServerOptions
from psstrategy.server.shard.checkpointing import CheckpointPartWriter, restore_tables
from psstrategy.server.shard.lag_monitor import EventLoopLagMonitor
from psstrategy.server.shard.shard import Shard
from psstrategy.server.shard.stream_handler import StreamHandler
from psstrategy.server.shard.table_store import TableStore
from psstrategy.server.shard.warm_start import WarmStartLoader
from psstrategy.tables import DenseSpec, SparseSpec
from psstrategy.transport.errors import SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.checkpoint import encode_checkpoint_part
from psstrategy.transport.messages.consistency import decode_member
from psstrategy.transport.messages.settings import decode_settings
from psstrategy.transport.messages.tables import decode_table_spec
from psstrategy.transport.messages.telemetry import encode_text
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.methods import BoundMethod, ServerStream
from psstrategy.transport.server_connections import GrpcServerConnection
from psstrategy.transport.sockets.listener import DataSocketListener
from psstrategy.usage import count_usable_cores, get_peak_memory_bytes

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory

_COORDINATOR_CHECK_INTERVAL_SECONDS = 0.25


class ShardService:
    def __init__(
        self,
        options: ServerOptions,
        checkpoint_directory: "CheckpointDirectory | None",
        data_socket_listener: DataSocketListener,
    ) -> None:
        self.shard: Shard | None = None
        """Of the current generation."""
        self._options, self._checkpoint_directory = options, checkpoint_directory
        self._data_socket_listener = data_socket_listener
        self._exit_reason: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._reset_lock = asyncio.Lock()
        self._stream_tasks: dict[tuple[int, int], asyncio.Task[Any]] = {}
        """By rank and stream index."""
        self._part_writer: CheckpointPartWriter | None = None
        self._last_coordinator_call_time = 0.0
        self._coordinator_address: str | None = None
        self._lag_monitor = EventLoopLagMonitor()
        self._warm_start_loader = WarmStartLoader(options)

    def bind_methods(self) -> list[BoundMethod]:
        return [
            methods.PUSH_PULL.bind(self.push_pull),
            methods.RESET.bind(self.reset),
            methods.ADD_TABLE.bind(self.add_table),
            methods.PAUSE_COMMITS.bind(self.pause_commits),
            methods.ROLL_FORWARD.bind(self.roll_forward),
            methods.RESUME_COMMITS.bind(self.resume_commits),
            methods.READ_PROGRESS.bind(self.read_progress),
            methods.LIST_PENDING_PUSHES.bind(self.list_pending_pushes),
            methods.WAIT_FOR_CHECKPOINT_PART.bind(self.wait_for_checkpoint_part),
            methods.GET_STATS.bind(self.get_stats),
            methods.SAMPLE_GRADIENT_NOISE.bind(self.sample_gradient_noise),
            methods.SHUTDOWN.bind(self.shutdown),
        ]

    def request_exit(self, failure_reason: str = "") -> None:
        if not self._exit_reason.done():
            self._exit_reason.set_result(failure_reason)

    async def wait_for_exit(self) -> str:
        """Return the job's failure reason, or an empty string, when the server should exit."""
        return await self._exit_reason

    def discard_generation(self) -> None:
        """Free the tables at once, because those of the next generation need their memory."""
        if self._part_writer:
            self._part_writer.close()
        if self.shard:
            self.shard.close()
        self.shard = self._part_writer = None
        for task in self._stream_tasks.values():
            task.cancel()

    async def monitor_coordinator(self) -> None:
        """Request an exit if the coordinator stops calling, and no launcher will restart it."""
        options = self._options
        while not options.supervised:
            await asyncio.sleep(_COORDINATOR_CHECK_INTERVAL_SECONDS)
            if self.shard is None:
                continue
            timeout_seconds = self.shard.rpc_timeout_seconds
            if not self._checkpoint_directory:
                timeout_seconds = min(timeout_seconds, 2 * options.access.heartbeat_timeout)
            if time.monotonic() - self._last_coordinator_call_time > timeout_seconds:
                self.request_exit(
                    f"server 0 at {options.servers[0]} sent no request for {timeout_seconds:g} s"
                )

    async def push_pull(self, stream: ServerStream[bytes, bytes]) -> None:
        connection = GrpcServerConnection(stream)
        handshake = (await connection.receive_request()).handshake
        session = handshake.session
        shard = self._get_shard(session.generation)
        if not session.incarnation:  # That is the incarnation of a worker that has not joined.
            raise ValueError("malformed message: the handshake has no incarnation")
        stream_key, task = (session.rank, handshake.stream_index), asyncio.current_task()
        assert task is not None
        try:
            shard.get_member(session.rank, session.incarnation)
            # The replaced stream could otherwise write to memory that the worker has reused.
            if replaced_task := self._stream_tasks.get(stream_key):
                replaced_task.cancel()
            self._stream_tasks[stream_key] = task
            handler = StreamHandler(shard, handshake)
            await handler.serve_requests(connection, self._data_socket_listener)
        except FencedError as error:
            raise SupersededError(str(error)) from None
        finally:
            if self._stream_tasks.get(stream_key) is task:
                del self._stream_tasks[stream_key]

    async def reset(self, request: pb.ResetRequest) -> pb.ResetResponse:
        async with self._reset_lock:
            settings, directory = decode_settings(request.settings), self._checkpoint_directory
            if directory:
                directory.set_timeout(settings.rpc_timeout_seconds)
            await self._validate_setup(request)
            self.discard_generation()
            store = TableStore(settings, request.shard_index, request.shard_count)
            for assignment in request.tables:
                store.add_table(*_decode_assignment(assignment))
            if directory and request.checkpoint_name:
                corruption_reason = await asyncio.to_thread(
                    restore_tables, directory, request.checkpoint_name, store
                )
                if corruption_reason:
                    store.close()
                    return pb.ResetResponse(corruption_reason=encode_text(corruption_reason))
            step_counters = request.step_counters if request.HasField("step_counters") else None
            self.shard = Shard(request.generation, settings, store, step_counters)
            self._last_coordinator_call_time = time.monotonic()
            return pb.ResetResponse()

    async def add_table(self, request: pb.AddTableRequest) -> Empty:
        shard, assignment = self._get_shard(request.generation), _decode_assignment(request.table)
        if request.HasField("warm_start"):
            await self._warm_start_loader.add_table(shard, *assignment, request.warm_start)
        else:
            shard.store.add_table(*assignment)
        return Empty()

    async def pause_commits(self, request: pb.PauseCommitsRequest) -> pb.PauseCommitsResponse:
        sequence_numbers = self._get_shard(request.generation).pause_commits()
        return pb.PauseCommitsResponse(applied_sequence_numbers=sequence_numbers)

    async def roll_forward(self, request: pb.RollForwardRequest) -> Empty:
        self._get_shard(request.generation).roll_forward(dict(request.applied_sequence_numbers))
        return Empty()

    async def resume_commits(self, request: pb.ResumeCommitsRequest) -> Empty:
        shard, snapshot_spec = self._get_shard(request.generation), request.snapshot
        shard.roll_forward(dict(request.applied_sequence_numbers))
        shard.flush_row_updates()
        shard.row_write_stage.commit_writes(request.row_writes)
        shard.row_write_stage.retain_workers({member.incarnation for member in request.members})
        checkpoint_name, directory = snapshot_spec.checkpoint_name, self._checkpoint_directory
        is_retry = self._part_writer and self._part_writer.checkpoint_name == checkpoint_name
        if directory and checkpoint_name and not is_retry:
            self._part_writer = CheckpointPartWriter(directory, snapshot_spec, shard.store)
        shard.resume_commits(map(decode_member, request.members))
        return Empty()

    async def read_progress(self, request: pb.ReadProgressRequest) -> pb.ReadProgressResponse:
        reporter = self._get_shard(request.generation).progress_reporter
        if reporter is None:
            raise ValueError(f"server {self._options.index} was reset without step_counters")
        reports = reporter.read_reports(request.acknowledged_sequence_number)
        return pb.ReadProgressResponse(reports=reports)

    async def list_pending_pushes(
        self, request: pb.ListPendingPushesRequest
    ) -> pb.ListPendingPushesResponse:
        pushes = self._get_shard(request.generation).list_pending_pushes()
        return pb.ListPendingPushesResponse(pushes=pushes)

    async def wait_for_checkpoint_part(
        self, request: pb.WaitForCheckpointPartRequest
    ) -> pb.WaitForCheckpointPartResponse:
        self._get_shard(request.generation)
        if self._part_writer is None:
            raise CheckpointError(f"server {self._options.index} is writing no checkpoint")
        record = await self._part_writer.wait_for_part()
        return pb.WaitForCheckpointPartResponse(part=encode_checkpoint_part(record))

    async def get_stats(self, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
        shard, options = self._get_shard(request.generation), self._options
        self._last_coordinator_call_time = time.monotonic()
        shard.memory_budget.expire_measurement()
        shard.record_idle_time(request.idle_seconds)
        stats = pb.ServerStats(
            server_index=options.index,
            address=options.servers[options.index],
            pid=os.getpid(),
            host=socket.gethostname(),
            memory_bytes=psutil.Process().memory_info().rss,
            peak_memory_bytes=get_peak_memory_bytes(),
            busy_seconds=shard.busy_seconds,
            stalled_seconds=self._lag_monitor.read_lag_seconds(),
            cpu_seconds=time.process_time(),
            core_count=count_usable_cores(),
            noise_estimate=shard.noise_sampler.get_estimate(),
            received_bytes=shard.received_bytes,
            sent_bytes=shard.sent_bytes,
        )
        for table_id, spec in shard.store.specs.items():
            stats.tables.add(name=spec.name, usage=shard.get_table_usage(table_id))
        return pb.GetStatsResponse(stats=stats)

    async def sample_gradient_noise(
        self, request: pb.SampleGradientNoiseRequest
    ) -> pb.SampleGradientNoiseResponse:
        sampler = self._get_shard(request.generation).noise_sampler
        sampler.set_interval(request.sampling_interval, request.round_count)
        return pb.SampleGradientNoiseResponse(estimate=sampler.get_estimate())

    async def shutdown(self, request: pb.ShutdownRequest) -> Empty:
        self.request_exit(request.failure_reason)
        return Empty()

    def _get_shard(self, generation: int) -> Shard:
        if self.shard is None or self.shard.generation != generation:
            index = self._options.index
            raise SupersededError(
                f"server {index} at {self._options.servers[index]} has been restarted or reset"
            )
        return self.shard

    async def _validate_setup(self, request: pb.ResetRequest) -> None:
        """Verify that the coordinator has the same server list and checkpoint directory."""
        options, directory = self._options, self._checkpoint_directory
        if (request.shard_index, request.shard_count) != (options.index, len(options.servers)):
            raise MismatchError(
                f"the server at {options.servers[options.index]} was started as server "
                f"{options.index} of {len(options.servers)}, but server 0 lists it as "
                f"{request.shard_index} of {request.shard_count}: give all servers the same list"
            )
        if self._coordinator_address not in (None, request.coordinator_address):
            raise RefusedError(
                f"the server at {options.servers[options.index]} belongs to the job whose server 0 "
                f"is at {self._coordinator_address}: give each job its own ports"
            )
        self._coordinator_address = request.coordinator_address
        if not (probe_name := request.probe_file_name):
            return
        if directory is None or not await asyncio.to_thread(directory.has_probe, probe_name):
            raise CheckpointError(
                f"server {options.index} does not see server 0's checkpoint directory: start every "
                "server with the same --checkpoint-dir, on storage that they all share"
            )


def _decode_assignment(
    assignment: pb.TableAssignment,
) -> tuple[int, DenseSpec | SparseSpec, tuple[int, int] | None]:
    dense_range = None
    if assignment.HasField("dense_slice"):
        dense_range = assignment.dense_slice.start, assignment.dense_slice.stop
    return assignment.table_id, decode_table_spec(assignment.spec), dense_range
