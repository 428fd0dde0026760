"""The cost of refreshes and look-ups, and the delay until an update is visible."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import psstrategy as ps
from benchmarks.serving.trainer import DIM, Trainer
from psstrategy.checkpoint.manifest import MAX_INCREMENT_COUNT
from psstrategy.serving import ModelReader, Reader, connect_reader
from psstrategy.transport.addresses import parse_address
from tests.cluster import reserve_address
from tests.support.chaos import MODES, run_chaos_job
from tests.support.polling import wait_until
from tests.support.reader_checker import ReaderChecker

_LOOKUP_ID_COUNT, _CHANGED_ROW_COUNT = 2600, 100_000
_NO_PERIODIC_CHECKPOINTS = 1e9


def measure_refreshes(directory: Path, args: argparse.Namespace) -> None:
    with ps.connect(checkpoint_dir=directory, checkpoint_every=_NO_PERIODIC_CHECKPOINTS) as job:
        trainer = Trainer(job, args.rows)
        start_time = time.perf_counter()
        reader = ModelReader(directory)
        print(f"first load: {time.perf_counter() - start_time:.2f} s")
        counts = [min(count, args.rows // 10) for count in (1000, 10_000, 100_000, 1_000_000)]
        for count in [*counts, *[counts[0]] * (MAX_INCREMENT_COUNT + 1 - len(counts))]:
            trainer.update_rows(count)
            job.save()
            print(f"{count:,} changed rows: {1000 * _time_call(reader.refresh):.1f} ms")
        print("The last checkpoint is a full one.")
        print(f"no new checkpoint: {1000 * _time_call(reader.refresh):.1f} ms")
    for label, offset in (("stored", 0), ("unseen", args.rows)):
        seconds = _time_lookups(lambda ids: reader.lookup("rows", ids), args.rows, 1, offset)
        print(f"{label} ids: {1e9 * np.median(seconds) / _LOOKUP_ID_COUNT:.0f} ns each")


def measure_lookups(directory: Path, args: argparse.Namespace) -> None:
    """No trainer runs: finished checkpoints are moved into the followed directory."""
    saved, followed = directory / "saved", directory / "followed"
    with ps.connect(checkpoint_dir=saved, checkpoint_every=_NO_PERIODIC_CHECKPOINTS) as job:
        trainer = Trainer(job, args.rows)
        for _ in range(MAX_INCREMENT_COUNT + 1):
            trainer.update_rows(min(_CHANGED_ROW_COUNT, args.rows // 100))
            job.save()
    base, *checkpoints = sorted(saved.glob("checkpoint-*"))
    followed.mkdir()
    base.rename(followed / base.name)
    with _start_reader_server(followed) as reader, _start_redis(reader, args.rows) as read_redis:
        seconds: dict[str, list[float]] = {"idle": [], "refreshing": [], "Redis": []}

        def read_rows(ids: np.ndarray) -> np.ndarray:
            return reader.lookup("rows", ids)

        for checkpoint in checkpoints:
            seconds["Redis"] += _time_lookups(read_redis, args.rows, 0.2)
            seconds["idle"] += _time_lookups(read_rows, args.rows, 0.3)
            checkpoint.rename(followed / checkpoint.name)
            seconds["refreshing"] += _time_lookups(read_rows, args.rows, 1)
            while reader.get_version().checkpoint_name != checkpoint.name:
                seconds["refreshing"] += _time_lookups(read_rows, args.rows, 0.1)
    for label, values in seconds.items():
        median, tail = 1000 * np.percentile(values, [50, 99])
        print(f"{label}: median {median:.3f} ms, 99th percentile {tail:.3f} ms")


def measure_freshness(directory: Path, args: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "benchmarks.serving.trainer", str(directory), str(args.rows)]
    log_path, seen_times = directory / "steps.txt", {}
    with log_path.open("w") as log, _run_process(command, stdout=log):
        wait_until(lambda: log_path.stat().st_size, timeout_seconds=300)
        with _start_reader_server(directory) as reader:
            time.sleep(5)
            deadline = time.monotonic() + 40
            while time.monotonic() < deadline:
                seen_times.setdefault(reader.step, time.time())
                time.sleep(0.02)
    steps, push_times = np.loadtxt(log_path, unpack=True)
    seen_steps, times = np.array(list(seen_times.items())).T
    is_measured = (steps > seen_steps[0]) & (steps <= seen_steps[-1])
    delays = times[seen_steps.searchsorted(steps[is_measured])] - push_times[is_measured]
    median, tail, maximum = np.percentile(delays, [50, 90, 100])
    print(
        f"{len(delays)} pushes in {len(seen_steps)} versions are visible after {median:.2f} s in "
        f"the median, {tail:.2f} s at the 90th percentile and {maximum:.2f} s at most; "
        f"{np.mean(delays <= 2):.0%} within 2 s"
    )


def check_under_chaos(directory: Path, args: argparse.Namespace) -> None:
    has_failed = False
    for mode in MODES:
        (run_directory := directory / mode.partition(":")[0]).mkdir()
        with ReaderChecker(run_directory / "checkpoints") as checker:
            result = run_chaos_job(mode, args.faults // len(MODES), 0, run_directory)
        summary = "; ".join(result.violations + checker.violations)
        has_failed |= bool(summary)
        counts = f"{result.injected_fault_count} faults, {checker.checked_count} versions"
        print(f"{mode}: {counts}, {summary or 'exact'}", flush=True)
    sys.exit(has_failed)


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _time_lookups(
    read_rows: Callable[[np.ndarray], object], row_count: int, seconds: float, offset: int = 0
) -> list[float]:
    generator, durations, deadline = np.random.default_rng(), [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        ids = offset + generator.integers(row_count, size=_LOOKUP_ID_COUNT)
        durations.append(_time_call(lambda ids=ids: read_rows(ids)))
    return durations


@contextlib.contextmanager
def _run_process(command: list[str], **options: object) -> Iterator[None]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _start_reader_server(directory: Path) -> Iterator[Reader]:
    with contextlib.ExitStack() as stack:
        address, token = reserve_address(stack), os.urandom(16).hex()
        command = [sys.executable, "-m", "psstrategy", "serve", "--follow", str(directory)]
        environment = os.environ | {"PSSTRATEGY_SERVING_TOKEN": token}
        stack.enter_context(_run_process([*command, "--servers", address], env=environment))
        yield stack.enter_context(connect_reader(address, token=token, timeout_seconds=120))


@contextlib.contextmanager
def _start_redis(reader: Reader, row_count: int) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    import redis

    with contextlib.ExitStack() as stack:
        host, port = parse_address(reserve_address(stack))
        command = ["redis-server", "--bind", host, "--port", str(port), "--save", ""]
        stack.enter_context(_run_process(command, stdout=subprocess.DEVNULL))
        time.sleep(1)
        client = stack.enter_context(redis.Redis(host, port))

        def to_keys(ids: np.ndarray) -> list[bytes]:
            return ids.view("V8").tolist()

        def read_rows(ids: np.ndarray) -> np.ndarray:
            return np.frombuffer(b"".join(client.mget(to_keys(ids))), np.float32).reshape(-1, DIM)

        for ids in np.array_split(np.arange(row_count), max(row_count // 20_000, 1)):
            rows = reader.lookup("rows", ids).view(f"V{4 * DIM}").ravel().tolist()
            client.mset(dict(zip(to_keys(ids), rows, strict=True)))
        np.testing.assert_array_equal(read_rows(ids), reader.lookup("rows", ids))
        yield read_rows
