"""Measure three ways to fill a table of width 16 with Adagrad, and `iter_rows` after each.

    python -m benchmarks.rows [--rows 10000000] [--servers 1] [--transport auto] [--repeats 3]

Each measurement is a launched job with one worker and a checkpoint directory. `init_from` loads
the checkpoint of the `assign_rows` job. Memory is the growth of the worker's peak resident size.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.jobs import run_to_completion
from psstrategy.launch import JobSpec

SCRIPT = Path(__file__).with_name("job.py")
METHODS = ("initial_rows", "assign_rows", "init_from")


def measure_method(args: argparse.Namespace, method: str, directory: Path) -> dict[str, float]:
    result_path = directory / f"{method}.json"
    spec = JobSpec(
        SCRIPT,
        [method, str(args.rows), str(result_path)],
        servers=args.servers,
        transport=args.transport,
        run_dir=directory / f"{method}-run",
        checkpoint_dir=directory / method,
        init_from=directory / "assign_rows" if method == "init_from" else None,
    )
    run_to_completion(spec)
    return json.loads(result_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.rows",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--repeats", type=int, default=3, help="jobs per median")
    args = parser.parse_args()
    results_per_method: dict[str, list[dict[str, float]]] = {method: [] for method in METHODS}
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as directory:
            for method, results in results_per_method.items():
                results.append(measure_method(args, method, Path(directory)))
    print(f"{'method':14}{'import, M rows/s':>18}{'iter_rows, M rows/s':>22}{'memory, MB':>13}")
    for method, results in results_per_method.items():
        medians = {key: median(result[key] for result in results) for key in results[0]}
        print(
            f"{method:14}{args.rows / medians['import_seconds'] / 1e6:18.1f}"
            f"{args.rows / medians['iteration_seconds'] / 1e6:22.1f}"
            f"{medians['memory_growth_bytes'] / 1e6:13.0f}"
        )


if __name__ == "__main__":
    main()
