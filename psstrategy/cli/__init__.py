"""The `psstrategy` command.

Each subcommand is a module here with a docstring (its help), `add_arguments(parser)` and
`main(args) -> int`. Only the requested one is imported.
"""

import errno
import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from psstrategy.errors import JobError
from psstrategy.open_files import raise_open_file_limit

if TYPE_CHECKING:
    import argparse

_SIGINT_EXIT_CODE = 130

COMMANDS = {
    "run": "run a training script on supervised servers and workers",
    "demo": "train a small click model on generated data",
    "serve": "start one server, for other schedulers",
    "status": "show the progress and the processes of a run",
    "scale": "change the number of workers of a running job",
    "checkpoint": "inspect a checkpoint, or export it for inference",
    "advise": "forecast speed-ups, identify the bottleneck and suggest the next run",
    "compare": "check a run against a baseline",
    "report": "write an HTML report of one or more runs",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    try:
        return _run_command(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        print("psstrategy: interrupted", file=sys.stderr)
        return _SIGINT_EXIT_CODE


def _run_command(argv: list[str]) -> int:
    # Imported here, so that Ctrl-C during start-up is handled by `main`.
    import argparse
    import inspect

    if not argv or argv[0] not in COMMANDS:
        overview_parser = _build_overview_parser()
        overview_parser.parse_args(argv)  # Exits with the help, the version or a usage error.
        overview_parser.error("COMMAND must be the first argument")
    command_name = argv[0]
    command = importlib.import_module(f"{__name__}.{command_name}")
    parser = argparse.ArgumentParser(
        prog=f"psstrategy {command_name}",
        description=inspect.getdoc(command),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    args = parser.parse_args(argv[1:])
    raise_open_file_limit()
    try:
        return command.main(args)
    except (ValueError, OSError, JobError) as error:
        is_file_limit = isinstance(error, OSError) and error.errno == errno.EMFILE
        hint = "; raise `ulimit -n`" if is_file_limit else ""
        print(f"{parser.prog}: {error}{hint}", file=sys.stderr)
        return getattr(command, "ERROR_STATUS", 1)


def _build_overview_parser() -> "argparse.ArgumentParser":
    import argparse
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="psstrategy",
        description="A parameter server for Python.",
        epilog="Example: psstrategy run --workers 2 --servers 2 train.py",
    )
    parser.add_argument("--version", action="version", version=version("psstrategy"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command_name, help_text in COMMANDS.items():
        subparsers.add_parser(command_name, help=help_text)
    return parser
