"""Runs a server: as its own process, or on a thread of a script that has no servers."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from psstrategy import checkpoint
from psstrategy.errors import JobError
from psstrategy.executors import start_thread_pool
from psstrategy.server.coordinator.service import CoordinatorService
from psstrategy.server.coordinator.shard_group import (
    LocalShardStub,
    RemoteShardStub,
    ShardGroup,
    ShardStub,
)
from psstrategy.server.options import ServerOptions
from psstrategy.server.shard.service import ShardService
from psstrategy.server.shard.storage_relay import StorageRelay
from psstrategy.tables import preload
from psstrategy.transport.addresses import LAUNCHER_URL_PREFIX, format_address, parse_address
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.server import HealthStatus, start_health_server, start_rpc_server
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.sockets.listener import DataSocketListener
from psstrategy.transport.sockets.ports import resolve_data_port

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory

_STOP_GRACE_SECONDS = 1.0
_EMBEDDED_STORAGE_THREAD_COUNT = 4


class RunningServer(NamedTuple):
    shard_service: ShardService
    coordinator_service: CoordinatorService | None
    """Only server 0 has one."""
    port: int


def serve(options: ServerOptions, on_ready: Callable[[], None] = lambda: None) -> None:
    """Run one server until its job ends. Raises JobError if the job fails.

    On the main thread, SIGINT or SIGTERM to server 0 saves a checkpoint and stops all servers.
    They raise JobError too, so that a scheduler restarts the unfinished job.
    """
    asyncio.run(_serve_until_exit(options, on_ready))


async def _serve_until_exit(options: ServerOptions, on_ready: Callable[[], None]) -> None:
    async with run_server(options, has_launcher=options.supervised) as server:
        stop_tasks: set[asyncio.Task[None]] = set()

        def handle_signal(signal_name: str) -> None:
            reason = f"server {options.index} received {signal_name} before the job had finished"
            stop_tasks.add(asyncio.create_task(_stop_gracefully(server, options, reason)))

        # A launcher treats a signal to one server like any other crash.
        if threading.current_thread() is threading.main_thread() and not options.supervised:
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(
                    signal_number, handle_signal, signal_number.name
                )
        on_ready()
        preload()  # While the workers start, and not in their first step.
        failure_reason = await server.shard_service.wait_for_exit()
    if failure_reason:
        raise JobError(failure_reason)


async def _stop_gracefully(server: RunningServer, options: ServerOptions, reason: str) -> None:
    try:
        if server.coordinator_service:
            await server.coordinator_service.lifecycle.stop_job(
                save_checkpoint=True, failure_reason=reason
            )
        elif options.checkpoint_dir:
            # A cluster scheduler signals all servers at once, and the last checkpoint needs each.
            await asyncio.sleep(options.access.heartbeat_timeout)
        server.shard_service.request_exit(reason)
    except JobError as error:
        server.shard_service.request_exit(f"the last checkpoint failed: {error}")


@contextlib.asynccontextmanager
async def run_server(options: ServerOptions, has_launcher: bool) -> AsyncIterator[RunningServer]:
    """Listen until the context exits. With `has_launcher`, telemetry is kept until it is polled."""
    listener = DataSocketListener(options.access.tls)
    relay = StorageRelay()
    shard_service = ShardService(options, _open_checkpoint_directory(options, relay), listener)
    bound_methods = [*shard_service.bind_methods(), methods.RELAY_STORAGE.bind(relay.serve_stream)]
    shards = coordinator_service = None
    if options.index == 0:
        shards = _connect_shards(options, LocalShardStub(bound_methods))
        coordinator_service = CoordinatorService(
            options,
            shards,
            _open_checkpoint_directory(options, relay),
            options.owner_id,
            has_launcher,
        )
        bound_methods += coordinator_service.bind_methods()
    service_names = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
    health = await HealthStatus.create(service_names, is_serving=True)
    rpc_server, port = await start_rpc_server(
        options.listen_address, options.access, bound_methods, health
    )
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(shard_service.discard_generation)
        if shards:
            cleanup.push_async_callback(shards.close)
        cleanup.push_async_callback(rpc_server.stop, _STOP_GRACE_SECONDS)
        cleanup.callback(relay.close)
        cleanup.callback(listener.close)
        if coordinator_service:
            cleanup.push_async_callback(coordinator_service.lifecycle.close)
        else:
            cleanup.callback(asyncio.create_task(shard_service.monitor_coordinator()).cancel)
        host, _ = parse_address(options.listen_address)
        server_ports = {parse_address(address)[1] for address in options.servers}
        listener.start(host, port, resolve_data_port(options.data_port), server_ports)
        if options.health_port:
            health_server = await start_health_server(
                format_address(host, options.health_port), health
            )
            cleanup.push_async_callback(health_server.stop, None)
        yield RunningServer(shard_service, coordinator_service, port)


def _connect_shards(options: ServerOptions, local_stub: ShardStub) -> ShardGroup:
    return ShardGroup(
        [
            local_stub
            if index == options.index
            else RemoteShardStub(index, address, options.access)
            for index, address in enumerate(options.servers)
        ],
        coordinator_address=options.servers[0],
    )


def _open_checkpoint_directory(
    options: ServerOptions, relay: StorageRelay
) -> "CheckpointDirectory | None":
    url = options.checkpoint_dir
    if url and url.startswith(LAUNCHER_URL_PREFIX):
        from psstrategy.server.shard.relay_file_system import register_relay

        url = register_relay(relay, url.removeprefix(LAUNCHER_URL_PREFIX))
    return checkpoint.CheckpointDirectory(url) if url else None


class EmbeddedServer:
    """A job's only server, on a thread of its only worker."""

    def __init__(
        self, access: ConnectionConfig, checkpoint_dir: str | None, checkpoint_every: float | None
    ) -> None:
        options = ServerOptions(
            index=0,
            servers=["127.0.0.1:0"],
            workers=1,
            access=access,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
            supervised=True,
            data_port=0,
        )
        started_server: Future[RunningServer] = Future()
        self._thread = threading.Thread(
            target=self._run_event_loop, args=(options, started_server), name="server", daemon=True
        )
        self._thread.start()
        self._server = started_server.result()
        self.address = f"127.0.0.1:{self._server.port}"

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.shard_service.request_exit)
        self._thread.join()

    def _run_event_loop(
        self, options: ServerOptions, started_server: "Future[RunningServer]"
    ) -> None:
        runner = asyncio.Runner()
        runner.run(self._serve_until_closed(options, started_server))
        with contextlib.suppress(RuntimeError):  # It starts a thread, which fails at exit in 3.12.
            runner.close()

    async def _serve_until_closed(
        self, options: ServerOptions, started_server: "Future[RunningServer]"
    ) -> None:
        self._loop = asyncio.get_running_loop()
        if options.checkpoint_dir:  # An unclosed job saves at exit, when no thread can start.
            thread_pool = start_thread_pool(_EMBEDDED_STORAGE_THREAD_COUNT, "storage")
            self._loop.set_default_executor(thread_pool)
        try:
            async with run_server(options, has_launcher=False) as server:
                started_server.set_result(server)
                await server.shard_service.wait_for_exit()
        except Exception as error:
            if started_server.done():
                raise
            started_server.set_exception(error)
