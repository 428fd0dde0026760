"""One session: from a join until the worker leaves or is fenced, or the job rolls back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from psstrategy.consistency.mode_policy import CommunicatorKind, get_mode_policy
from psstrategy.strategy import Settings
from psstrategy.tables import KernelThreadPool
from psstrategy.transport.arena import Arena
from psstrategy.transport.client_connections import PollSet
from psstrategy.transport.errors import SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.security import get_transport
from psstrategy.transport.shard_stream import ShardStream
from psstrategy.transport.sockets.circuit_breaker import DataSocketCircuitBreaker
from psstrategy.transport.wire_dtype import parse_wire_dtype
from psstrategy.worker.client.packer import GradientPacker
from psstrategy.worker.client.shard_client import ShardClient
from psstrategy.worker.communicators.asynchronous import AsyncCommunicator
from psstrategy.worker.communicators.base import Communicator
from psstrategy.worker.communicators.blocking import BlockingCommunicator
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.communicators.geo import GeoCommunicator
from psstrategy.worker.protocol_hooks import ProtocolHook
from psstrategy.worker.session.coordinator_client import CoordinatorClient
from psstrategy.worker.session.heartbeat import HeartbeatClient
from psstrategy.worker.session.heartbeat_builder import HeartbeatBuilder
from psstrategy.worker.session.watchdog import SessionWatchdog
from psstrategy.worker.table_handles import Table


@dataclass(frozen=True)
class SessionContext:
    """What all of a worker's sessions share."""

    settings: Settings
    dense_cache: DenseCache
    heartbeat_builder: HeartbeatBuilder
    hooks: Sequence[ProtocolHook]
    get_table: Callable[[int], Table]
    circuit_breaker: DataSocketCircuitBreaker = field(default_factory=DataSocketCircuitBreaker)


class WorkerSession:
    """Owns a session's channels, streams, threads and shared memory.

    Operations use `coordinator`, `communicator` and `shard_client`. Any of their calls may raise
    `SessionInterruptedError`, after which only `close` may be called.
    """

    def __init__(
        self, context: SessionContext, channels: Sequence[Channel], join_response: pb.JoinResponse
    ) -> None:
        settings = context.settings
        self.join_response, self.channels = join_response, channels
        self.streams: list[ShardStream] = []
        self.arena = Arena(get_transport() == "auto", reuse_pages=settings.memory_optimize)
        self.coordinator = coordinator = CoordinatorClient(
            channels[0], join_response, context.hooks
        )
        self._context, self._is_closed = context, False
        self._thread_pool = KernelThreadPool(settings.send_thread_count)
        self.shard_client = self._create_shard_client(stream_index=0)
        self.shard_client.record_steps(0, join_response.worker_step)
        self.communicator = self._create_communicator()
        self._watchdog = SessionWatchdog(
            coordinator,
            channels[0],
            self.streams,
            settings.rpc_timeout_seconds,
            get_mode_policy(settings.mode).push_waits_for_workers,
        )
        self._heartbeat = HeartbeatClient(
            channels[0], coordinator.session_id, context.heartbeat_builder, self._watchdog
        )

    @property
    def needs_rejoin(self) -> bool:
        """Whether the script has caught an exception, such as Ctrl-C, in a push or a rejoin."""
        return self._is_closed or self.shard_client.has_in_doubt_push

    def leave_job(self, is_finished: bool) -> None:
        self.coordinator.leave_job(is_finished, self._heartbeat.build_final_heartbeat())

    def close(self) -> None:
        """Also frees the shared memory, unless the script holds a view of it. Idempotent."""
        self._is_closed = True
        self._watchdog.abort_session(SupersededError("the session is closed"))
        self._heartbeat.close()
        self.communicator.close()
        self.coordinator.close()
        self._thread_pool.close()
        for stream in self.streams:
            stream.close()
        for channel in self.channels:
            channel.close()
        self.arena.close()

    def _create_communicator(self) -> Communicator:
        context, client, coordinator = self._context, self.shard_client, self.coordinator
        settings, cache, allocate = context.settings, context.dense_cache, self.arena.allocate_array
        kind = get_mode_policy(settings.mode).communicator_kind
        if kind is CommunicatorKind.GEO:
            return GeoCommunicator(
                client,
                cache,
                settings,
                allocate,
                self._thread_pool,
                context.get_table,
                get_worker_count=lambda: coordinator.worker_count,
                has_checkpoints=self.join_response.is_recoverable,
            )
        packer = GradientPacker(client.shard_count, allocate, self._thread_pool)
        if kind is CommunicatorKind.ASYNC:
            push_client = self._create_shard_client(stream_index=1)
            return AsyncCommunicator(client, packer, cache, settings, allocate, push_client)
        return BlockingCommunicator(client, packer, cache, settings, allocate)

    def _create_shard_client(self, stream_index: int) -> ShardClient:
        context, poll_set = self._context, PollSet()
        settings = context.settings
        streams = [
            ShardStream(
                channel,
                self.coordinator.session_id,
                stream_index,
                self.arena,
                settings.rpc_retry_count,
                poll_set,
                context.circuit_breaker,
            )
            for channel in self.channels
        ]
        self.streams += streams
        wire_dtype = parse_wire_dtype(settings.wire_dtype)
        return ShardClient(streams, self.arena, wire_dtype, context.hooks)
