"""Train with frequent faults, and check the long-lived processes for resource leaks. Linux only.

    python -m benchmarks.recovery.soak [--minutes 30] [--strategy async]

Every few seconds a worker is killed or stopped, server 1 is killed, or the job is scaled. Server 0,
worker 0, the launcher and its agent are never targeted. Their usage in the second quarter of the
run is compared with that in the last quarter.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import psutil

from psstrategy.launch import JobSpec, read_status, request_workers, run_job
from psstrategy.strategy import parse_strategy

FAULT_INTERVAL_SECONDS = 5
# Usage is sampled only at this worker count, because a server's usage grows with its workers.
WORKER_COUNT = 3
# The relative and the absolute growth that each metric may have without counting as a leak.
TOLERANCES = {"MB": (0.05, 4), "threads": (0, 3), "descriptors": (0, 3), "shared segments": (0, 2)}


def read_resource_usage(process: psutil.Process) -> dict[str, float]:
    memory_maps = Path(f"/proc/{process.pid}/maps").read_text()
    return {
        "MB": process.memory_info().rss / 1e6,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "shared segments": memory_maps.count("/memfd:") + memory_maps.count("/dev/shm/"),
    }


def resume_process(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # The job may already have ended.
        os.kill(pid, signal.SIGCONT)


class SoakDriver:
    """Samples the resource usage and injects one fault per interval."""

    def __init__(self, run_directory: Path) -> None:
        self.samples_per_process: dict[str, list[dict[str, float]]] = defaultdict(list)
        self.fault_counts: Counter[str] = Counter()
        self._run_directory, self._rng = run_directory, random.Random(0)
        self._last_fault_time = time.monotonic()

    def handle_poll(self, _: object) -> None:
        if time.monotonic() - self._last_fault_time < FAULT_INTERVAL_SECONDS:
            return
        self._last_fault_time, status = time.monotonic(), read_status(self._run_directory)
        if status["state"] != "running" or len(status["workers"]) < 2:
            return
        if len(status["workers"]) == WORKER_COUNT:
            self._sample_usage(status)
        with contextlib.suppress(ProcessLookupError):
            self._inject_fault(status)

    def _sample_usage(self, status: dict) -> None:
        server = psutil.Process(status["servers"][0]["pid"])
        processes = {"launcher": psutil.Process(), "agent": server.parent(), "server 0": server}
        processes["worker 0"] = psutil.Process(status["workers"][0]["pid"])
        for name, process in processes.items():
            self.samples_per_process[name].append(read_resource_usage(process))

    def _inject_fault(self, status: dict) -> None:
        fault = self._rng.choice(["worker kills", "worker stops", "server kills", "scalings"])
        worker_pid = self._rng.choice(status["workers"][1:])["pid"]
        if fault == "scalings":
            # `request_workers` waits for the launcher, whose thread is running this callback.
            arguments = (self._run_directory, self._rng.randint(2, 4))
            threading.Thread(target=request_workers, args=arguments, daemon=True).start()
        elif fault == "worker stops":
            os.kill(worker_pid, signal.SIGSTOP)
            threading.Timer(1, resume_process, (worker_pid,)).start()
        else:
            target_pid = worker_pid if fault == "worker kills" else status["servers"][1]["pid"]
            os.kill(target_pid, signal.SIGKILL)
        self.fault_counts[fault] += 1


def report_growth(process_name: str, samples: list[dict[str, float]]) -> bool:
    """Print the early and the late usage, and return whether a metric exceeds its tolerance."""
    quarter_length = len(samples) // 4
    if not quarter_length:
        sys.exit(f"got {len(samples)} usage samples, need at least 4: increase --minutes")
    has_leak, cells = False, []
    for metric, (relative_tolerance, absolute_tolerance) in TOLERANCES.items():
        values = [sample[metric] for sample in samples]
        early = median(values[quarter_length : 2 * quarter_length])
        late = median(values[-quarter_length:])
        has_grown = late > early * (1 + relative_tolerance) + absolute_tolerance
        has_leak |= has_grown
        cells.append(f"{early:.0f} -> {late:.0f} {metric}" + " GROWS" * has_grown)
    print(f"{process_name:9}", ", ".join(cells))
    return has_leak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--strategy", type=parse_strategy, default="async")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        spec = JobSpec(
            Path(__file__).with_name("soak_job.py"),
            workers=WORKER_COUNT,
            servers=2,
            strategy=args.strategy,
            run_dir=Path(directory, "run"),
            checkpoint_dir=Path(directory, "checkpoints"),
            checkpoint_every=2,
            max_restarts=10**6,
        )
        driver = SoakDriver(spec.run_dir)
        outcome = run_job(
            spec, quiet=True, time_limit=60 * args.minutes, on_poll=driver.handle_poll
        )
        restarts = [outcome.status[role][0]["restarts"] for role in ("servers", "workers")]
    if outcome.state != "timed out" or any(restarts):
        sys.exit(f"{outcome.state}: {outcome.error}; server 0 and worker 0 restarts: {restarts}")
    print(f"{outcome.status['step']:,} steps;", dict(driver.fault_counts))
    leaks = [report_growth(name, samples) for name, samples in driver.samples_per_process.items()]
    return int(any(leaks))


if __name__ == "__main__":
    sys.exit(main())
