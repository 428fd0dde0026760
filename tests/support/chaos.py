"""Run a job while random processes are killed or stopped, then check its sample accounting."""

import json
import random
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from psstrategy.launch import JobSpec, run_job
from psstrategy.strategy import parse_strategy

MODES = ("sync", "async", "half-async:2", "geo:4")
WORKER_COUNT, SERVER_COUNT, EPOCH_COUNT, BATCH_SIZE = 3, 2, 2, 4
STEPS_PER_FAULT = 90


class ChaosResult(NamedTuple):
    injected_fault_count: int
    violations: list[str]


def make_fault_plan(mode: str, fault_count: int, seed: int) -> dict:
    rng = random.Random(f"{mode} {seed}")
    step_count = fault_count * STEPS_PER_FAULT
    batch_count = step_count * WORKER_COUNT if mode == "sync" else step_count
    return {
        "seed": seed,
        "sample_count": batch_count * BATCH_SIZE // EPOCH_COUNT + 1,
        "epoch_count": EPOCH_COUNT,
        "batch_size": BATCH_SIZE,
        "faults": [
            {
                "step": step,
                # None targets the worker that injects the fault.
                "server": rng.choice([None, None, *range(SERVER_COUNT)]),
                # None means SIGKILL. The longest stop exceeds the heartbeat timeout.
                "stop_seconds": rng.choices([None, 0.2, 1.0, 7.0], [60, 20, 15, 5])[0],
            }
            for step in sorted(rng.sample(range(step_count * 3 // 4), fault_count))
        ],
    }


def write_sample_files(directory: Path, sample_count: int, seed: int) -> None:
    """One file has half of the ids, one is empty, and the others have random sizes."""
    from tests.data.support import write_parquet_files

    edges = sorted(random.Random(seed).sample(range(sample_count // 2, sample_count), 20))
    row_counts = [stop - start for start, stop in pairwise([0, 0, *edges, sample_count])]
    write_parquet_files(directory, row_counts, row_group_size=100)


def run_chaos_job(
    mode: str, fault_count: int, seed: int, directory: Path, reads_files: bool = False
) -> ChaosResult:
    plan = make_fault_plan(mode, fault_count, seed) | {"reads_files": reads_files}
    if reads_files:
        write_sample_files(directory / "data", plan["sample_count"], seed)
    (directory / "plan.json").write_text(json.dumps(plan))
    spec = JobSpec(
        Path(__file__).with_name("chaos_job.py"),
        [str(directory)],
        workers=WORKER_COUNT,
        servers=SERVER_COUNT,
        strategy=parse_strategy(mode),
        run_dir=directory / "run",
        checkpoint_dir=directory / "checkpoints",
        checkpoint_every=0.2,
        max_restarts=10 * fault_count,
    )
    outcome = run_job(spec, quiet=True, time_limit=60 + 20 * fault_count)
    injected_fault_count = len(list(directory.glob("fault-*")))
    if outcome.state != "finished":
        return ChaosResult(injected_fault_count, [f"job state {outcome.state}: {outcome.error}"])
    result, status = json.loads((directory / "result.json").read_text()), outcome.status
    checks = {
        "samples in the ledger": (status["samples"], plan["sample_count"] * EPOCH_COUNT),
        "tracked epochs": (result["epoch_count"], EPOCH_COUNT),
        "distinct values over the dense table's shards": (len(result["step_counts"]), 1),
        "updates per sample": (result["update_counts"], [1]),
    }
    if not reads_files:
        checks["samples completed in the last epoch"] = status["done_samples"], plan["sample_count"]
    if not mode.startswith("geo"):  # Geo averages the workers' changes of a dense table.
        checks["steps applied"] = (result["step_counts"], [status["step"]])
    violations = [
        f"{name}: got {actual}, expected {expected}"
        for name, (actual, expected) in checks.items()
        if actual != expected
    ]
    return ChaosResult(injected_fault_count, violations)
