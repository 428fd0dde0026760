"""Compare the modes with 20 ms added per round trip, and project when a server saturates.

    sudo python -m benchmarks.cluster.latency

Three hosts each run a server and a worker, so every step crosses the network, over TLS.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cluster import latency_job
from benchmarks.cluster.latency_job import BATCH_SIZE
from psstrategy.goodput import fit_perf_params
from psstrategy.runs import Run
from tests.support.namespace_hosts import (
    NamespaceCluster,
    find_unmet_requirement,
    start_namespace_cluster,
)

MODES = ("sync", "async", "half-async", "geo:20")
HOST_COUNT = 3
ROUND_TRIP_DELAY_MS = 20
PROJECTED_WORKER_COUNT = 100


class ModeMetrics(NamedTuple):
    """Durations and bytes are per step of one worker."""

    samples_per_second: float
    log_loss: float
    compute_seconds: float
    step_seconds: float
    server_cpu_seconds: float  # Of one server.
    transferred_bytes: float


def measure_mode(
    cluster: NamespaceCluster, ssh_options: list[str], mode: str, sample_count: int
) -> ModeMetrics:
    run_directory = Path(tempfile.mkdtemp(dir=cluster.directory))
    options = [f"--strategy={mode}", f"--servers={HOST_COUNT}", f"--run-dir={run_directory}"]
    launcher = cluster.start_launcher(
        *ssh_options, *options, "train.py", str(sample_count), cwd=cluster.directory
    )
    stdout, stderr = launcher.communicate(timeout=600)
    if launcher.returncode:
        raise SystemExit(stderr)
    run = Run.load(run_directory)
    # The first steps of a process load its kernels, so each rank's first window is excluded.
    warmup_end = run.timings.groupby("rank")["time"].min().max()
    windows = run.timings[run.timings["time"] > warmup_end]
    totals = windows.sum(numeric_only=True)
    step_seconds = totals[["data", "compute", "transfer", "wait"]].sum() / totals["steps"]
    cpu_times = run.servers[run.servers["time"] > warmup_end].groupby("time")["cpu_seconds"].mean()
    server_cpu_seconds = np.nan
    if len(cpu_times) > 1:
        step_count = windows.loc[windows["time"] > cpu_times.index[0], "steps"].sum()
        if step_count:
            server_cpu_seconds = (cpu_times.iloc[-1] - cpu_times.iloc[0]) / step_count
    return ModeMetrics(
        samples_per_second=HOST_COUNT * BATCH_SIZE / step_seconds,
        log_loss=json.loads(stdout)["log_loss"],
        compute_seconds=(totals["data"] + totals["compute"]) / totals["steps"],
        step_seconds=step_seconds,
        server_cpu_seconds=server_cpu_seconds,
        transferred_bytes=totals["bytes"] / totals["steps"],
    )


def format_projection(metrics: ModeMetrics) -> str:
    """Assume one core per process, and a constant step time until a server saturates."""
    params = fit_perf_params(
        [HOST_COUNT], [HOST_COUNT], [BATCH_SIZE], [metrics.compute_seconds], [metrics.step_seconds]
    )
    step_seconds = float(params.predict(PROJECTED_WORKER_COUNT, PROJECTED_WORKER_COUNT, BATCH_SIZE))
    steps_per_second = PROJECTED_WORKER_COUNT / step_seconds
    cells = [
        f"{step_seconds * 1e3:.1f} ms",
        f"{metrics.server_cpu_seconds * 1e3:.2f} ms",
        f"{step_seconds / metrics.server_cpu_seconds:.0f}",
        f"{steps_per_second * metrics.server_cpu_seconds:.0%}",
        f"{steps_per_second * metrics.transferred_bytes / HOST_COUNT * 8 / 1e6:.0f} Mbit/s",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1800 * BATCH_SIZE, help="per job")
    args = parser.parse_args()
    if reason := find_unmet_requirement("sshd", "delay"):
        parser.error(reason)
    with (
        tempfile.TemporaryDirectory() as directory,
        start_namespace_cluster(Path(directory), HOST_COUNT) as cluster,
    ):
        shutil.copy(latency_job.__file__, cluster.directory / "train.py")
        ssh_options = cluster.start_sshd()
        undelayed = {mode: measure_mode(cluster, ssh_options, mode, args.samples) for mode in MODES}
        for host in cluster.hosts:
            # A round trip crosses two links, each in both directions.
            cluster.add_link_delay(host, ROUND_TRIP_DELAY_MS / 4)
        delayed = {mode: measure_mode(cluster, ssh_options, mode, args.samples) for mode in MODES}
    print(
        "| Mode | Samples/s, no delay | Samples/s, 20 ms | Log loss, no delay | Log loss, 20 ms |"
    )
    for mode in MODES:
        runs = undelayed[mode], delayed[mode]
        cells = [f"{run.samples_per_second:,.0f}" for run in runs]
        cells += [f"{run.log_loss:.4f}" for run in runs]
        print(f"| {mode} | {' | '.join(cells)} |")
    print(
        "\n| Mode | Step | Server time a step | Saturating workers | Load at 100 | Traffic at 100 |"
    )
    for mode in MODES:
        print(f"| {mode} | {format_projection(delayed[mode])} |")


if __name__ == "__main__":
    main()
