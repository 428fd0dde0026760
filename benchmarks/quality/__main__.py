"""Train three models in each mode, and print their test metrics as a table.

python -m benchmarks.quality MOVIELENS_DIRECTORY
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.jobs import run_to_completion
from benchmarks.quality.datasets import Dataset, load_clicks, load_ratings, load_sequences
from examples.clicks import compute_auc
from psstrategy.launch import JobSpec
from psstrategy.strategy import parse_strategy


def compute_rmse(labels: np.ndarray, scores: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(labels - scores))))


LOADER_AND_METRIC_PER_MODEL = {
    "DeepFm": (load_clicks, compute_auc),
    "MatrixFactorization": (load_ratings, compute_rmse),
    "TwoTower": (load_sequences, compute_auc),
}


def measure_quality(
    datasets: dict[str, Dataset], mode: str, worker_count: int, seeds: list[int]
) -> list[dict]:
    """Run one job, and return a record for each model and seed."""
    cases, records = list(itertools.product(datasets, seeds)), []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "cases.json").write_text(json.dumps(cases))
        for model_name, dataset in datasets.items():
            np.savez(directory / model_name, **dataset._asdict())
        spec = JobSpec(
            Path(__file__).with_name("job.py"),
            [directory_name],
            workers=worker_count,
            strategy=parse_strategy(mode),
            run_dir=directory / "run",
            env={"PYTHONPATH": str(Path(__file__).parents[2])},
        )
        run_to_completion(spec)
        for model_name, seed in cases:
            dataset, compute_metric = (
                datasets[model_name],
                LOADER_AND_METRIC_PER_MODEL[model_name][1],
            )
            scores = np.load(directory / f"{model_name}-{seed}.npy")
            metric = compute_metric(dataset.labels[dataset.train_count :], scores)
            case = {"model": model_name, "workers": worker_count, "mode": mode, "seed": seed}
            records.append(case | {"metric": float(metric)})
    return records


def format_table(records: list[dict]) -> str:
    """The mean over the seeds, and half of their range."""
    groups = pd.DataFrame(records).groupby(["model", "workers", "mode"]).metric
    cells = groups.agg(lambda metrics: f"{metrics.mean():.4f} ±{np.ptp(metrics) / 2:.4f}")
    return cells.unstack("mode").to_string()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data_directory", type=Path, help="MovieLens ml-latest-small, unpacked")
    model_names = list(LOADER_AND_METRIC_PER_MODEL)
    parser.add_argument("--models", nargs="+", choices=model_names, default=model_names)
    parser.add_argument("--modes", nargs="+", default=["sync", "half-async", "async", "geo:20"])
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 16])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--json", type=Path, help="add the results to this file, and print all")
    arguments = parser.parse_args()
    datasets = {
        name: LOADER_AND_METRIC_PER_MODEL[name][0](arguments.data_directory)
        for name in arguments.models
    }
    json_path = arguments.json
    records = json.loads(json_path.read_text()) if json_path and json_path.exists() else []
    for worker_count, mode in itertools.product(arguments.workers, arguments.modes):
        records += measure_quality(datasets, mode, worker_count, arguments.seeds)
        if json_path:
            json_path.write_text(json.dumps(records, indent=1))
    print(format_table(records))


if __name__ == "__main__":
    main()
