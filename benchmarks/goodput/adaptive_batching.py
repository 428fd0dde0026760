"""Compare adaptive batching with fixed batch sizes, by the time to a target loss.

    python -m benchmarks.goodput.adaptive_batching ADULT_TRAIN.CSV

The model is logistic regression on UCI Adult, on two workers and one server. Run it on an
otherwise idle machine.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.goodput import adaptive_batching_job
from benchmarks.goodput.adaptive_batching_job import RECIPES, SWEEPS
from benchmarks.jobs import run_to_completion
from psstrategy.launch import JobSpec


def measure_sweep(data_path: str, recipe: str, sweep: str, seed: int) -> dict[str, float]:
    """Return the seconds to the target loss for each configuration."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = [data_path, recipe, sweep, str(seed), directory]
        script = adaptive_batching_job.__file__
        run_to_completion(JobSpec(script, arguments, workers=2, run_dir=Path(directory, "run")))
        return json.loads(Path(directory, "seconds.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CSV file with a column named label")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--sweep", choices=SWEEPS, default="sizes")
    parser.add_argument("--seeds", type=int, default=5, help="number of seeds")
    args = parser.parse_args()
    for recipe in args.recipes:
        seconds = pd.DataFrame(
            [measure_sweep(args.data, recipe, args.sweep, seed) for seed in range(args.seeds)]
        )
        mean = seconds.mean()
        table = pd.concat([seconds.T, mean.rename("mean")], axis=1)
        table["over adaptive"] = mean / mean["adaptive"]
        print(f"{recipe}: seconds to the target, by seed\n{table.round(3)}", flush=True)


if __name__ == "__main__":
    main()
