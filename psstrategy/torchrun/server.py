"""The server process of a job that torchrun has started. Its options are one JSON line on stdin.

As torchrun expects of a worker group, the job ends for all workers when one of them fails.
"""

import asyncio
import fcntl
import json
import os
import select
import sys
from pathlib import Path

from psstrategy.errors import JobError
from psstrategy.server.coordinator.lifecycle import JobLifecycle
from psstrategy.server.options import ServerOptions
from psstrategy.server.process import RunningServer, run_server
from psstrategy.tables import preload
from psstrategy.transport.security import ConnectionConfig, TlsConfig, get_heartbeat_timeout

_CHECK_INTERVAL_SECONDS = 0.05


async def serve_job(
    address: str,
    worker_count: int,
    token: str,
    tls: dict[str, str] | None,
    checkpoint_directory: str | None,
    checkpoint_interval_seconds: float | None,
) -> bool:
    """Print the port, and serve until the job ends. Returns whether it has finished."""
    connection_config = ConnectionConfig(
        token, TlsConfig(**tls) if tls else None, heartbeat_timeout=get_heartbeat_timeout()
    )
    options = ServerOptions(
        index=0,
        servers=[address],
        workers=worker_count,
        access=connection_config,
        checkpoint_dir=checkpoint_directory,
        checkpoint_every=checkpoint_interval_seconds,
    )
    async with run_server(options, has_launcher=False) as server:
        print(server.port, flush=True)
        preload()
        monitor_task = asyncio.create_task(_stop_at_first_failure(server))
        failure_reason = await server.shard_service.wait_for_exit()
        monitor_task.cancel()
    return not failure_reason  # The coordinator has logged it.


async def _stop_at_first_failure(server: RunningServer) -> None:
    assert server.coordinator_service
    lifecycle = server.coordinator_service.lifecycle
    while not (reason := _find_worker_failure(lifecycle)):
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
    try:
        await lifecycle.stop_job(save_checkpoint=not lifecycle.failure, failure_reason=reason)
    except JobError as error:
        reason += f", and the last checkpoint failed: {error}"
        await lifecycle.stop_job(save_checkpoint=False, failure_reason=reason)


def _find_worker_failure(lifecycle: JobLifecycle) -> str | None:
    if generation := lifecycle.generation:
        for rank, worker in generation.workers.latest_record_per_rank.items():
            if worker.departure and not worker.progress.is_finished:
                return f"worker {rank} has stopped before the end of the job"
    is_stdin_closed = select.select([sys.stdin], [], [], 0)[0]
    return "worker 0 has stopped before the end of the job" if is_stdin_closed else None


def _wait_for_previous_server() -> None:
    """After a restart, the previous server of this torchrun may still be saving a checkpoint."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # It is RUN/attempt_N/LOCAL_RANK/error.json. The lock lasts until this process exits.
        fcntl.flock(os.open(Path(error_file).parents[2], os.O_RDONLY), fcntl.LOCK_EX)


def main() -> None:
    options = json.loads(sys.stdin.readline())
    if options["checkpoint_directory"]:
        _wait_for_previous_server()
    try:
        sys.exit(0 if asyncio.run(serve_job(**options)) else 1)
    except (JobError, ValueError) as error:
        sys.exit(f"psstrategy: {error}")


if __name__ == "__main__":
    main()
