"""Check whether loss, speed, memory or a logged metric regressed from a base run to a test run.

Each run is a run directory, or the PREFIX of PREFIX_loss.tsv, PREFIX_memory.tsv and
PREFIX_parameters.json. Exit status: 0 pass, 1 regression, 2 cannot compare.

Example: psstrategy compare runs/before runs/after --loss_error_rate 0.01 --metric auc
"""

import argparse
import json
from typing import Any

ERROR_STATUS = 2

_EXIT_STATUS_PER_VERDICT = {"pass": 0, "fail": 1, "unknown": ERROR_STATUS}
_COMPARATOR_OPTIONS = {
    "loss_error_rate": (float, "mean relative loss error allowed (default 0.02)"),
    "perf_error_rate": (float, "fraction by which speed may fall (default 0.03)"),
    "mem_error_rate": (float, "fraction by which a rank's memory may grow (default 0.003)"),
    "warm_up": (int, "first steps that are not timed (default 1)"),
    "compute_steps": (int, "check only the base's first N steps (default: all)"),
    "target_loss": (float, "report the time to this loss (default: the higher final loss + 1%%)"),
    "metric_error_rate": (float, "fraction by which a --metric may worsen (default 0.005)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base_path_prefix", metavar="BASE", help="the baseline run")
    parser.add_argument("test_path_prefix", metavar="TEST", help="the run to check")
    add_comparator_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the verdicts as JSON")


def add_comparator_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (value_type, help_text) in _COMPARATOR_OPTIONS.items():
        parser.add_argument(
            f"--{name}", f"--{name.replace('_', '-')}", type=value_type, metavar="N", help=help_text
        )
    parser.add_argument(
        "--metric",
        action="append",
        metavar="NAME[:max|:min]",
        help="also check the final value of this job.log metric; repeatable. The suffix says "
        "which direction is better, and names such as auc or val_loss need none",
    )


def get_comparator_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `Comparator` that the command line sets."""
    if args.metric_error_rate is not None and not args.metric:
        raise ValueError("--metric_error_rate requires --metric")
    values = {name: getattr(args, name) for name in (*_COMPARATOR_OPTIONS, "metric")}
    return {name: value for name, value in values.items() if value is not None}


def main(args: argparse.Namespace) -> int:
    from psstrategy.runs import Comparator

    try:
        comparison = Comparator(
            args.base_path_prefix, args.test_path_prefix, **get_comparator_options(args)
        )()
    except (ValueError, OSError) as error:
        if args.json:
            print(json.dumps({"status": "unknown", "passed": False, "error": str(error)}))
        raise
    print(json.dumps(comparison.to_dict(), indent=2) if args.json else comparison)
    return _EXIT_STATUS_PER_VERDICT[comparison.status]
