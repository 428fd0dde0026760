"""Train every configuration of a workload's search space, and keep the runs for `replay`.

    python -m benchmarks.autotune.record DIRECTORY WORKLOAD [--passes 3]

Each pass trains every configuration once. An interrupted recording resumes.
"""

import argparse
import itertools
import json
import random
import time
from pathlib import Path
from typing import Any

from benchmarks.jobs import run_to_completion
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.launch import JobSpec
from psstrategy.strategy import parse_strategy

_STRATEGIES = ["sync", "async", "half-async:8", "geo:10"]
_SIZES = {"workers": [1, 2], "batch_size": [64, 128, 256]}
SPACES: dict[str, dict[str, list[Any]]] = {
    "embedding": {"strategy": _STRATEGIES, **_SIZES, "servers": [1, 2]},
    "dense": {"strategy": _STRATEGIES, **_SIZES, "wire_dtype": ["float32", "bfloat16"]},
    "straggler": {
        "strategy": [*_STRATEGIES, "half-async:2", "half-async:32", "geo:3", "geo:40"],
        **_SIZES,
        "workers": [2, 3],
    },
}


def get_baseline_config(workload: str) -> TrialConfig:
    """Return the launcher's defaults, except that a straggler needs a second worker."""
    worker_count = SPACES[workload]["workers"][0]
    return TrialConfig("sync", worker_count, server_count=1, batch_size=128, wire_dtype="float32")


def list_configs(workload: str) -> list[TrialConfig]:
    space, baseline_record = SPACES[workload], get_baseline_config(workload).to_record()
    return [
        TrialConfig.from_record(baseline_record | dict(zip(space, values, strict=True)))
        for values in itertools.product(*space.values())
    ]


def read_index(directory: Path, workload: str) -> list[dict[str, Any]]:
    """Return one entry per recorded run, with its config, its directory's name and its seconds."""
    path = directory / f"{workload}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def record_run(workload: str, config: TrialConfig, run_directory: Path) -> dict[str, Any]:
    strategy = parse_strategy(str(config.strategy))
    strategy.set_build_strategy({"wire_dtype": config.wire_dtype})
    spec = JobSpec(
        Path(__file__).with_name("job.py"),
        [workload],
        workers=config.worker_count,
        servers=config.server_count,
        strategy=strategy,
        run_dir=run_directory,
        no_checkpoint=True,  # As in a trial.
        env={"PSSTRATEGY_BATCH_SIZE": str(config.batch_size)},
    )
    start_time = time.time()
    run_to_completion(spec, timeout_seconds=60)
    seconds = time.time() - start_time
    return {"config": config.to_record(), "run": run_directory.name, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for the run records")
    parser.add_argument("workload", choices=SPACES)
    parser.add_argument("--passes", type=int, default=3, help="runs per configuration")
    args = parser.parse_args()
    configs = list_configs(args.workload)
    # Shuffled, so that a drift in the machine's speed does not favour one mode.
    schedule = [
        config
        for seed in range(args.passes)
        for config in random.Random(seed).sample(configs, len(configs))
    ]
    args.directory.mkdir(parents=True, exist_ok=True)
    for index in range(len(read_index(args.directory, args.workload)), len(schedule)):
        run_directory = args.directory / f"{args.workload}-{index}"
        entry = record_run(args.workload, schedule[index], run_directory)
        with (args.directory / f"{args.workload}.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)
        print(f"{schedule[index]}: {entry['seconds']:.1f} s", flush=True)


if __name__ == "__main__":
    main()
