"""`connect`: join the job that the environment names, or run one inside this process."""

import contextlib
import dataclasses
import functools
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType

from psstrategy.job_environment import claim_rank, discard_ancestor_job, get_torchrun_rank
from psstrategy.kernels.runtime.cache import is_compiled
from psstrategy.strategy import (
    DistributeTranspilerConfig,
    Strategy,
    StrategyFactory,
    as_strategy,
    parse_strategy,
)
from psstrategy.tables import preload, warm_up
from psstrategy.transport.security import ConnectionConfig, generate_token
from psstrategy.validation import resolve_url, validate_patterns
from psstrategy.worker import Job, WorkerConfig


def connect(
    strategy: Strategy | DistributeTranspilerConfig | None = None,
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    init_from: str | os.PathLike[str] | None = None,
    init_exclude: str | Iterable[str] = (),
    worker_config: WorkerConfig | None = None,
) -> Job:
    """Join a job as a worker.

    The launcher's `--strategy` overrides `strategy`; with neither, the job is sync. `worker_config`
    overrides the environment. If neither names any servers, the job gets an embedded server, which
    saves to `checkpoint_dir` every `checkpoint_every` seconds and resumes from there. Separate
    servers get those two settings when they start. Under torchrun, all ranks join one such job.

    A new job's tables start from the checkpoint directory, checkpoint or export `init_from`, except
    those that match a glob in `init_exclude`. The servers' `--init-from` overrides `init_from`.
    """
    init_url = resolve_url("init_from", init_from)
    add_warm_start = functools.partial(
        dataclasses.replace,
        init_from=init_url,
        init_exclude=validate_patterns("init_exclude", init_exclude),
    )
    discard_ancestor_job()
    claim_rank()
    strategy = _select_strategy(strategy)
    worker_config = worker_config or WorkerConfig.from_env()
    if worker_config is None:
        directory = os.fspath(checkpoint_dir or os.environ.get("PSSTRATEGY_CHECKPOINT_DIR", ""))
        if checkpoint_every is None and (text := os.environ.get("PSSTRATEGY_CHECKPOINT_EVERY")):
            checkpoint_every = float(text)
        _, worker_count = get_torchrun_rank() or (0, 1)
        arguments = strategy, directory or None, checkpoint_every, add_warm_start
        if worker_count > 1:
            return _start_torchrun_job(*arguments, init_url)
        return _start_embedded_job(*arguments)
    preload()  # While the servers start, instead of in the first step.
    # A launcher starts servers and workers at the same time, so its workers always wait.
    wait_for_servers = strategy.resolve().wait_port or "PSSTRATEGY_LAUNCHED" in os.environ
    job = Job(add_warm_start(worker_config), strategy, wait_for_servers)
    # The script expects a resume, which the launcher's default directory would not give it.
    has_default_checkpoints = os.environ.get("PSSTRATEGY_DEFAULT_CHECKPOINTS") == "1"
    if checkpoint_dir and (has_default_checkpoints or not job.has_checkpoints):
        job.close()
        raise ValueError(
            "checkpoint_dir is only for an embedded server: start this job's servers with "
            f"--checkpoint-dir {checkpoint_dir}"
        )
    return job


def _select_strategy(argument: Strategy | DistributeTranspilerConfig | None) -> Strategy:
    strategy = StrategyFactory.create_sync_strategy() if argument is None else as_strategy(argument)
    override = os.environ.get("PSSTRATEGY_STRATEGY", "").strip()
    if override.startswith("{"):
        return Strategy.from_dict(json.loads(override))
    return parse_strategy(override) if override else strategy


def _start_embedded_job(
    strategy: Strategy,
    checkpoint_directory: str | None,
    checkpoint_interval_seconds: float | None,
    add_warm_start: Callable[[WorkerConfig], WorkerConfig],
) -> Job:
    from psstrategy.server import EmbeddedServer

    if not is_compiled():
        print("psstrategy: compiling kernels (first run only)", file=sys.stderr, flush=True)
        warm_up()
    connection_config, job_resources = ConnectionConfig(generate_token()), contextlib.ExitStack()
    with contextlib.ExitStack() as cleanup:
        server = EmbeddedServer(
            connection_config, checkpoint_directory, checkpoint_interval_seconds
        )
        cleanup.callback(server.close)
        worker_config = WorkerConfig([server.address], 0, 1, connection_config)
        job = Job(add_warm_start(worker_config), strategy, resources=job_resources)
        job_resources.push(cleanup.pop_all())
    if checkpoint_directory and threading.current_thread() is threading.main_thread():
        _install_signal_handlers(job, job_resources)
        # Saving needs threads, and Python starts none once `atexit` handlers run.
        threading._register_atexit(job.close_at_exit)  # type: ignore[attr-defined]
    return job


def _start_torchrun_job(
    strategy: Strategy,
    checkpoint_directory: str | None,
    checkpoint_interval_seconds: float | None,
    add_warm_start: Callable[[WorkerConfig], WorkerConfig],
    init_url: str,
) -> Job:
    from psstrategy.torchrun.worker import locate_server

    preload()
    resources, timeout_seconds = contextlib.ExitStack(), strategy.resolve().rpc_timeout_seconds
    with locate_server(
        checkpoint_directory, checkpoint_interval_seconds, init_url, timeout_seconds
    ) as config:
        job = Job(add_warm_start(config), strategy, resources=resources)
    # torchrun stops workers with SIGTERM, and must not exit before the checkpoint is published.
    if checkpoint_directory and threading.current_thread() is threading.main_thread():
        _install_signal_handlers(job, resources)
    return job


def _install_signal_handlers(job: Job, resources: contextlib.ExitStack) -> None:
    """Defer SIGINT and SIGTERM to the end of the batch, and raise there, so that closing saves."""

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        is_interrupt = signal_number == signal.SIGINT
        reason = KeyboardInterrupt() if is_interrupt else SystemExit(128 + signal_number)
        if not job.request_stop(reason):
            raise reason

    def restore_handler(signal_number: int, handler: "signal._HANDLER") -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal_number) is handle_signal:
            signal.signal(signal_number, handler)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler):
            previous_handler = signal.signal(signal_number, handle_signal)
            resources.callback(restore_handler, signal_number, previous_handler)
