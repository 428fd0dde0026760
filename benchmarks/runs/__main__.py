"""Time the recording of a poll, and the comparison and the report of two long runs.

python -m benchmarks.runs [--steps 1000000]
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from psstrategy.runs.record import RunRecorder

STEPS_PER_POLL = 2500  # 10,000 steps a second, polled four times a second.


def record_synthetic_run(directory: Path, step_count: int, seed: int) -> list[float]:
    """Write a synthetic async run, and return the CPU seconds of each poll."""
    rng = np.random.default_rng(seed)
    recorder = RunRecorder(directory, command=["train.py"], workers=2, servers=1)
    start_time, poll_seconds = time.time(), []
    for first_step in range(1, step_count + 1, STEPS_PER_POLL):
        steps = range(first_step, min(first_step + STEPS_PER_POLL, step_count + 1))
        losses = rng.normal(0.5, 0.05, len(steps)).tolist()
        rows = [
            [step, loss, 64 * step, start_time + step / 1e4, 1]
            for step, loss in zip(steps, losses, strict=True)
        ]
        status = {"generation": 1, "first_step": 0, "step": rows[-1][0], "samples": rows[-1][2]}
        status |= {"mode": "async", "batch_size": 64, "servers": []}
        status["workers"] = [{"rank": rank, "peak_memory_bytes": 2**27} for rank in range(2)]
        start_cpu_seconds = time.process_time()
        recorder.record_poll({"status": status, "steps": rows})
        poll_seconds.append(time.process_time() - start_cpu_seconds)
    recorder.close("finished")
    return poll_seconds


def get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def time_command(title: str, *arguments: object, repeat_count: int) -> None:
    wall_seconds, cpu_seconds = [], []
    for _ in range(repeat_count):
        start_cpu_seconds, start_time = get_child_cpu_seconds(), time.perf_counter()
        command = [sys.executable, "-m", "psstrategy", *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        wall_seconds.append(time.perf_counter() - start_time)
        cpu_seconds.append(get_child_cpu_seconds() - start_cpu_seconds)
    print(f"{title}: {median(wall_seconds):.2f} s, CPU {median(cpu_seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.runs", description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="steps per run")
    parser.add_argument("--repeats", type=int, default=3, help="executions per command")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        runs = [Path(directory, name) for name in ("base", "test")]
        poll_seconds = [
            seconds
            for seed, run in enumerate(runs)
            for seconds in record_synthetic_run(run, args.steps, seed)
        ]
        print(f"a poll of {STEPS_PER_POLL} steps: {median(poll_seconds) * 1e3:.1f} ms of CPU")
        for name in ("loss.tsv", "memory.tsv", "parameters.json"):
            shutil.copy(runs[0] / f"run_{name}", Path(directory, f"plain_{name}"))
        plain_prefix = Path(directory, "plain")
        time_command(
            "compare, three files", "compare", plain_prefix, plain_prefix, repeat_count=args.repeats
        )
        time_command("compare, run directories", "compare", *runs, repeat_count=args.repeats)
        time_command("report", "report", *runs, repeat_count=args.repeats)
        print(f"page: {(runs[1] / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
