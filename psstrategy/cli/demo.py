"""Train a small click model with two workers and two servers, on generated data or your own.

The script is examples/ctr.py of the source tree, and this command takes its arguments.

Examples:
  psstrategy demo --strategy geo
  psstrategy demo --data clicks.csv --label clicked
"""

import argparse
import runpy
import sys
from pathlib import Path

from psstrategy.cli import run
from psstrategy.launch import parse_args

_SCRIPT = Path(__file__).parents[1] / "demo" / "ctr.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strategy", default="sync", help="sync, async, half-async or geo")
    sys.path.insert(0, str(_SCRIPT.parent))  # The script imports a module from its directory.
    try:
        runpy.run_path(str(_SCRIPT))["add_arguments"](parser)
    finally:
        sys.path.remove(str(_SCRIPT.parent))


def main(args: argparse.Namespace) -> int:
    values = dict(vars(args))
    launcher_argv = ["--workers", "2", "--servers", "2", "--strategy", values.pop("strategy")]
    script_argv = [
        f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None
    ]
    return run.main(parse_args([*launcher_argv, str(_SCRIPT), *script_argv]))
