"""Measure the prediction error of `JobTimeModel` on held-out real runs.

    python -m benchmarks.goodput.job_time DIRECTORY

Runs that are already in DIRECTORY are reused. Run it on an otherwise idle machine.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.goodput import synthetic_job
from benchmarks.goodput.synthetic_job import WORKLOADS
from benchmarks.jobs import run_to_completion
from psstrategy.advice import observations
from psstrategy.goodput import JobTimeModel, Observation
from psstrategy.launch import JobSpec
from psstrategy.runs import Run
from psstrategy.strategy import parse_strategy


class JobConfig(NamedTuple):
    worker_count: int
    server_count: int
    batch_size: int = 256
    mode: str = "sync"


CONFIGS = [
    *(JobConfig(worker_count, 1) for worker_count in (1, 2, 4, 8)),
    *(JobConfig(*counts) for counts in [(1, 4), (2, 2), (6, 2), (8, 4)]),
    JobConfig(3, 3, batch_size=1024),
    JobConfig(2, 1, batch_size=64),
    JobConfig(4, 2, mode="half-async"),
    JobConfig(3, 1, mode="async"),
]
DRAW_COUNT = 20


def measure_config(directory: Path, workload: str, config: JobConfig) -> Observation:
    run_directory = directory / "-".join(map(str, (workload, *config)))
    if not run_directory.exists():
        spec = JobSpec(
            synthetic_job.__file__,
            [workload, str(config.batch_size)],
            workers=config.worker_count,
            servers=config.server_count,
            strategy=parse_strategy(config.mode),
            run_dir=run_directory,
        )
        run_to_completion(spec)
    return observations(Run.load(run_directory))[-1]


def evaluate_fit(runs: list[Observation], training_indices: list[int]) -> dict[str, float]:
    model = JobTimeModel.fit([runs[index] for index in training_indices])
    held_out_runs = [run for index, run in enumerate(runs) if index not in training_indices]
    query = [
        [getattr(run, name) for run in held_out_runs]
        for name in ("workers", "servers", "batch_size", "mode")
    ]
    measured = np.array([run.step for run in held_out_runs])
    low, high, _ = model.interval(*query)
    return {
        "error": np.abs(model.predict(*query) / measured - 1).mean(),
        "coverage": ((low <= measured) & (measured <= high)).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for the run records")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    rng, rows, indices = np.random.default_rng(0), [], range(len(CONFIGS))
    for workload in args.workloads:
        runs = [measure_config(args.directory, workload, config) for config in CONFIGS]
        splits = {
            "1 run": [[index] for index in indices],
            "3 runs": [rng.choice(indices, 3, replace=False).tolist() for _ in range(DRAW_COUNT)],
            "all others": [[other for other in indices if other != index] for index in indices],
        }
        rows += [
            {"fitted on": name, "workload": workload} | evaluate_fit(runs, training_indices)
            for name, training_sets in splits.items()
            for training_indices in training_sets
        ]
    table = pd.DataFrame(rows).pivot_table(index="fitted on", columns="workload", margins=True)
    titles = {"error": "Mean absolute error", "coverage": "Inside the 90% interval"}
    for metric, title in titles.items():
        print(title, table[metric].drop("All").to_string(float_format="{:.1%}".format), sep="\n")


if __name__ == "__main__":
    main()
