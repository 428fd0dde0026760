"""Measure the cost of checkpoints and kills in a job with one large table. Linux only.

    python -m benchmarks.checkpoint [--rows 10000000] [--strategy sync] [--directory DIR]

One server holds the table (dim 16, Adagrad). A first job fills it and times `job.save()` against a
plain write and fsync. Loading is timed against a plain read into memory, both from a cold page
cache. A second job resumes with two workers and trains through periodic checkpoints, a killed
worker and a killed server. A stall is the longest time between two steps of a surviving worker.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from psstrategy.checkpoint import CheckpointDirectory
from psstrategy.launch import read_status
from psstrategy.tables import KernelThreadPool, SparseShard, warm_up
from tests.support.polling import wait_until

SCRIPT = Path(__file__).with_name("job.py")
TIMEOUT_SECONDS = 180


def build_job_command(
    args: argparse.Namespace, directory: Path, phase: str, *options: str
) -> list[str]:
    return [
        *(sys.executable, "-m", "psstrategy", "run", "--servers=1", f"--strategy={args.strategy}"),
        *(f"--run-dir={directory / phase}", f"--checkpoint-dir={directory / 'checkpoints'}"),
        *options,
        *map(str, (SCRIPT, phase, args.rows, directory, args.repeats)),
    ]


def measure_save(args: argparse.Namespace, directory: Path) -> dict[str, float]:
    command = build_job_command(args, directory, "fill", "--workers=1", "--checkpoint-every=86400")
    subprocess.run(command, check=True, stdout=sys.stderr)
    timings = json.loads((directory / "saves.json").read_text())
    return {key: median(timing[key] for timing in timings) for key in ("save", "write")}


def evict_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_load(args: argparse.Namespace, root: Path) -> dict[str, float]:
    checkpoints = CheckpointDirectory(root)
    manifest = next(checkpoints.list_candidates()).get_chain()[0]
    paths = [root / manifest.name / file["name"] for file in manifest.iter_files()]
    (spec,), thread_pool = manifest.specs, KernelThreadPool(12)  # A server's default size.

    def load_table() -> object:
        table = SparseShard(spec, thread_pool=thread_pool)
        checkpoints.restore(manifest, {}, {spec.name: table})
        if len(table) != args.rows:
            raise SystemExit(f"restored {len(table):,} rows, expected {args.rows:,}")
        return table

    def read_files() -> object:
        content, offset = np.empty(manifest.size_bytes, np.uint8), 0
        for path in paths:
            with path.open("rb", buffering=0) as file:
                offset += file.readinto(content[offset:])
        return content

    seconds: dict[str, list[float]] = {"load": [], "read": []}
    for _ in range(args.repeats):
        for name, operation in (("load", load_table), ("read", read_files)):
            evict_from_page_cache(paths)
            start_time = time.perf_counter()
            result = operation()  # Referenced until the timer stops, to exclude deallocation.
            seconds[name].append(time.perf_counter() - start_time)
            del result
    medians = {name: median(values) for name, values in seconds.items()}
    return medians | {"checkpoint_bytes": manifest.size_bytes}


class TrainingMonitor:
    """Observes the second job through its workers' step logs and its checkpoint directory."""

    def __init__(self, directory: Path, launcher: subprocess.Popen[bytes]) -> None:
        self._directory, self._launcher = directory, launcher

    def wait_for_event(self, description: str, condition: Callable[[], Any]) -> None:
        def is_done() -> bool:
            if self._launcher.poll() is not None:
                raise SystemExit(f"the job exited before {description}")
            return condition()

        # A long interval, because polling competes with the job for the cores.
        wait_until(is_done, TIMEOUT_SECONDS, interval_seconds=0.25)

    def read_server_status(self) -> dict[str, Any]:
        (server,) = read_status(self._directory / "train")["servers"]
        return server

    def list_worker_pids(self) -> list[int]:
        """Return the process ids of the workers that have completed a step."""
        logs = self._directory.glob("steps-*.txt")
        return [int(log.stem.removeprefix("steps-")) for log in logs if log.stat().st_size]

    def read_step_times(self, worker_pid: int) -> np.ndarray:
        lines = (self._directory / f"steps-{worker_pid}.txt").read_text().split("\n")
        return np.array(lines[:-1], float)

    def measure_stall(self, worker_pid: int, start_time: float) -> float:
        """Return the longest gap between steps, over at least 200 steps after `start_time`."""
        self.wait_for_event(
            "training resumed", lambda: (self.read_step_times(worker_pid) > start_time).sum() > 200
        )
        step_times = self.read_step_times(worker_pid)
        return float(np.diff(step_times[step_times > start_time], prepend=start_time).max())

    def wait_for_checkpoints(self, checkpoint_count: int) -> None:
        existing_manifests = self._list_manifests()
        new_manifests: set[Path] = set()  # Accumulated, because old checkpoints are pruned.

        def has_enough_checkpoints() -> bool:
            new_manifests.update(self._list_manifests() - existing_manifests)
            return len(new_manifests) >= checkpoint_count

        self.wait_for_event(f"{checkpoint_count} checkpoints", has_enough_checkpoints)

    def _list_manifests(self) -> set[Path]:
        return set((self._directory / "checkpoints").glob("*/manifest.json"))


def kill_process(pid: int) -> float:
    """Return the time of the kill."""
    os.kill(pid, signal.SIGKILL)
    return time.time()


def measure_stalls(monitor: TrainingMonitor, checkpoint_count: int) -> dict[str, float]:
    monitor.wait_for_event("both workers trained", lambda: len(monitor.list_worker_pids()) == 2)
    survivor_pid, victim_pid = monitor.list_worker_pids()
    start_time = time.time()
    monitor.wait_for_checkpoints(checkpoint_count)
    metrics = {"checkpoint_stall": monitor.measure_stall(survivor_pid, start_time)}
    metrics["step"] = float(np.median(np.diff(monitor.read_step_times(survivor_pid))))
    server = monitor.read_server_status()
    metrics["peak_bytes"] = server["peak_memory_bytes"]
    metrics["table_bytes"] = server["tables"]["table"]["bytes"]

    kill_time = kill_process(victim_pid)
    monitor.wait_for_event("the worker restarted", lambda: len(monitor.list_worker_pids()) == 3)
    metrics["worker_kill_stall"] = monitor.measure_stall(survivor_pid, kill_time)
    metrics["server_kill_stall"] = monitor.measure_stall(survivor_pid, kill_process(server["pid"]))
    return metrics


def measure_training(args: argparse.Namespace, directory: Path) -> dict[str, float]:
    # The first checkpoint after a resume is full, and the following ones are incremental.
    command = build_job_command(args, directory, "train", "--workers=2", "--checkpoint-every=4")
    with subprocess.Popen(command, stdout=sys.stderr) as launcher:
        try:
            return measure_stalls(TrainingMonitor(directory, launcher), args.repeats)
        finally:
            launcher.terminate()


def print_report(row_count: int, metrics: dict[str, float]) -> None:
    def print_row(label: str, value: float, limit: float, detail: str = "") -> None:
        result = "met" if value <= limit else "MISSED"
        print(f"{label:32} {value:6.2f}   limit {limit:4.1f}  {result:7} {detail}".rstrip())

    print(f"{row_count:,} rows; a full checkpoint has {metrics['checkpoint_bytes'] / 1e6:,.0f} MB")
    detail = f"median step {metrics['step'] * 1e3:.1f} ms"
    print_row("longest training pause, s", metrics["checkpoint_stall"], 0.5, detail)
    peak_bytes, table_bytes = metrics["peak_bytes"], metrics["table_bytes"]
    detail = f"{peak_bytes / 1e6:,.0f} MB against {table_bytes / 1e6:,.0f} MB"
    print_row("peak server memory / table", peak_bytes / table_bytes, 1.3, detail)
    for name, reference in (("save", "write"), ("load", "read")):
        detail = f"{metrics[name]:.2f} s against {metrics[reference]:.2f} s"
        print_row(f"{name} / plain {reference}", metrics[name] / metrics[reference], 2, detail)
    print_row("stall after a worker kill, s", metrics["worker_kill_stall"], 2)
    limit, detail = 5 + metrics["load"], "5 s plus the load time"
    print_row("stall after a server kill, s", metrics["server_kill_stall"], limit, detail)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.checkpoint",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--strategy", default="sync")
    parser.add_argument("--repeats", type=int, default=5, help="saves and loads per median")
    parser.add_argument("--directory", help="a directory on the disk to measure")
    args = parser.parse_args()
    warm_up()
    with tempfile.TemporaryDirectory(dir=args.directory) as scratch_directory:
        directory = Path(scratch_directory)
        metrics = measure_save(args, directory)
        metrics |= measure_load(args, directory / "checkpoints")
        metrics |= measure_training(args, directory)
    print_report(args.rows, metrics)


if __name__ == "__main__":
    main()
