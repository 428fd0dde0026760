"""Write a self-contained HTML report on one or more runs, finished or not.

Given two runs, the report also compares the second with the first, as `compare` does.
It requires an extra: pip install 'psstrategy[report]'

Example: psstrategy report runs/sync runs/async --output report.html
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from psstrategy.advice import find_steady_intervals, get_script_name
from psstrategy.cli.compare import add_comparator_arguments, get_comparator_options
from psstrategy.goodput import JobTimeModel, Observation
from psstrategy.runs import Comparator, Run
from psstrategy.runs.report.series import SpeedupCurve

_MAX_CURVES_PER_RUN = 3  # An adaptive run passes through many batch sizes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="run directories or prefixes")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="output file (default: report.html in the last run's directory)",
    )
    add_comparator_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not all(map(find_spec, ("jinja2", "plotly"))):
        raise ValueError("the report needs an extra: pip install 'psstrategy[report]'")
    from psstrategy.runs.report.page import render_page

    runs = [Run.load(path) for path in args.runs]
    options = get_comparator_options(args)
    if len(runs) != 2 and options:
        raise ValueError(f"--{next(iter(options))} requires exactly two runs, got {len(runs)}")
    comparison = Comparator(runs[0], runs[1], **options)() if len(runs) == 2 else None
    page = render_page(runs, comparison, fit_speedup_curves(runs))
    output_path = args.output or runs[-1].report_path
    if output_path.is_dir():
        output_path /= "report.html"
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(page, encoding="utf-8", errors="replace")
    print(output_path)
    return 0


def fit_speedup_curves(runs: Sequence[Run]) -> list[SpeedupCurve]:
    """Fit a model per script, and return a curve per mode, server count and batch size."""
    observations_per_script: dict[str, list[Observation]] = defaultdict(list)
    for run in runs:
        for interval in find_steady_intervals(run)[-_MAX_CURVES_PER_RUN:]:
            observations_per_script[get_script_name(run)].append(interval.observation)
    curves = []
    for script, observations in observations_per_script.items():
        model, observations_per_curve = JobTimeModel.fit(observations), defaultdict(list)
        for observation in observations:
            observations_per_curve[
                observation.mode, observation.servers, observation.batch_size, observation.fold
            ].append(observation)
        for (
            mode,
            server_count,
            batch_size,
            batches_per_push,
        ), points in observations_per_curve.items():
            name = f"{mode}, servers {server_count}, batch {batch_size:g}"
            measured_worker_counts = np.array(
                [observation.workers for observation in points], float
            )
            worker_counts = np.arange(1.0, max(2 * measured_worker_counts.max(), 4) + 1)
            curves.append(
                SpeedupCurve(
                    f"{script}: {name}" if len(observations_per_script) > 1 else name,
                    worker_counts,
                    model.throughput(
                        worker_counts, server_count, batch_size, mode, batches_per_push
                    ),
                    measured_worker_counts,
                    measured_worker_counts
                    * batch_size
                    / np.array([observation.step for observation in points]),
                )
            )
    return curves
