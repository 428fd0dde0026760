"""Runs one read-only server: `psstrategy serve --follow`."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from psstrategy.runs.prometheus import MetricSample, MetricsServer
from psstrategy.serving.local_version import LocalVersion
from psstrategy.serving.model_reader import CheckpointFollower, validate_interval
from psstrategy.serving.remote.history import VersionHistory
from psstrategy.serving.remote.protocol import SERVICE_NAME
from psstrategy.serving.remote.service import ReaderService
from psstrategy.tables import preload
from psstrategy.transport.addresses import format_address, parse_address
from psstrategy.transport.rpc.server import HealthStatus, start_health_server, start_rpc_server
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.sockets.listener import DataSocketListener
from psstrategy.transport.sockets.ports import resolve_data_port

DEFAULT_REFRESH_INTERVAL_SECONDS = 0.2
_STOP_GRACE_SECONDS = 1.0

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReaderServerOptions:
    """`addresses` are those of all shards; `bind` is where to listen, if that differs."""

    checkpoint_dir: str
    addresses: Sequence[str]
    index: int
    connection_config: ConnectionConfig
    bind: str | None = None
    data_port: int | None = None
    health_port: int | None = None
    metrics_port: int | None = None
    refresh_interval_seconds: float = DEFAULT_REFRESH_INTERVAL_SECONDS

    def __post_init__(self) -> None:
        if not 0 <= self.index < len(self.addresses):
            raise ValueError(
                f"--index must be from 0 to {len(self.addresses) - 1}, not {self.index}"
            )
        validate_interval(self.refresh_interval_seconds)


def serve_reader(options: ReaderServerOptions) -> None:
    """Serve until SIGINT or SIGTERM."""

    async def serve_until_signal() -> None:
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        async with run_reader_server(options):
            await stop_event.wait()

    asyncio.run(serve_until_signal())


@contextlib.asynccontextmanager
async def run_reader_server(options: ReaderServerOptions) -> AsyncIterator[None]:
    """Listen at once. The health status is NOT_SERVING until a checkpoint is loaded."""
    loop, history = asyncio.get_running_loop(), VersionHistory()
    health = await HealthStatus.create([SERVICE_NAME], is_serving=False)

    def record_version(version: LocalVersion) -> None:
        is_first = not history.versions
        history.record_version(version)
        if is_first:
            _logger.info("serving step %d (%s)", version.step, version.checkpoint_name)
            asyncio.run_coroutine_threadsafe(health.set_serving(True), loop)

    shard = options.index, len(options.addresses)
    follower = CheckpointFollower(options.checkpoint_dir, *shard, record_version)
    listener = DataSocketListener(options.connection_config.tls)
    service = ReaderService(*shard, history, lambda: follower.error, listener)
    address = options.bind or options.addresses[options.index]
    host, _ = parse_address(address)
    async with contextlib.AsyncExitStack() as cleanup:
        rpc_server, port = await start_rpc_server(
            address, options.connection_config, service.bind_methods(), health
        )
        cleanup.push_async_callback(rpc_server.stop, _STOP_GRACE_SECONDS)
        cleanup.push_async_callback(service.close)
        cleanup.callback(listener.close)
        reserved_ports = {parse_address(address)[1] for address in options.addresses}
        listener.start(host, port, resolve_data_port(options.data_port), reserved_ports)
        if options.health_port:
            health_server = await start_health_server(
                format_address(host, options.health_port), health
            )
            cleanup.push_async_callback(health_server.stop, None)
        if options.metrics_port is not None:
            iter_samples = partial(_iter_samples, history, follower, service)
            metrics_server = MetricsServer(host, options.metrics_port, iter_samples)
            cleanup.callback(metrics_server.close)
            _logger.info("metrics are at %s", metrics_server.url)
        _logger.info("reader %d listens on %s", options.index, format_address(host, port))
        preload()
        follower.start_polling(options.refresh_interval_seconds)
        cleanup.push_async_callback(asyncio.to_thread, follower.stop_polling)
        yield


def _iter_samples(
    history: VersionHistory, follower: CheckpointFollower, service: ReaderService
) -> Iterator[MetricSample]:
    yield ("reader_requests", "counter", "Requests answered"), {}, service.request_count
    yield ("reader_ids", "counter", "Ids looked up"), {}, service.id_count
    yield ("reader_busy_seconds", "counter", "Time spent answering"), {}, service.busy_seconds
    yield ("reader_error", "gauge", "1 if the last refresh failed"), {}, int(bool(follower.error))
    if versions := list(history.versions.values()):
        latest = versions[-1]
        yield ("reader_step", "gauge", "The step of the latest version"), {}, latest.step
        lag_seconds = time.time() - latest.publish_time
        yield ("reader_lag_seconds", "gauge", "The age of the latest version"), {}, lag_seconds
        for name, rows in latest.rows_per_table.items():
            yield ("reader_table_rows", "gauge", "Rows stored"), {"table": name}, rows.row_count
