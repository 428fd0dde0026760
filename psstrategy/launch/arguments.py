"""The options of `psstrategy run`. Those that DeepSpeed has keep its spelling and attributes."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from psstrategy.job_environment import get_own_environment
from psstrategy.launch.hostfile import Resources, filter_resources, limit_resources, read_hostfile
from psstrategy.launch.spec import DEFAULT_MAX_RESTARTS, MAX_PROCESS_COUNT, JobSpec
from psstrategy.transport.security import TRANSPORTS
from psstrategy.validation import validate_integer


class _ScriptAction(argparse.Action):
    """Stores the script and its arguments: argparse would drop a `--` after a positional."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, *_: Any
    ) -> None:
        args.user_script, *args.user_args = values[1:] if values[0] == "--" else values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS...]"
    parser.add_argument(
        "user_script",
        nargs=argparse.PARSER,
        action=_ScriptAction,
        metavar="SCRIPT",
        help="training script; remaining arguments are passed to SCRIPT",
    )
    group: Any

    def add_option(flags: str, metavar: str | None, help_text: str, **kwargs: Any) -> None:
        if metavar:
            kwargs["metavar"] = metavar
        group.add_argument(*flags.split(), help=help_text, **kwargs)

    group = parser.add_argument_group("job")
    add_option("--workers", "N", "number of workers (default: 1, or one per slot)", type=int)
    add_option("--servers", "M", "number of servers (default: 1)", type=int, default=1)
    add_option(
        "--strategy", "S", "sync, async, half-async[:S], geo[:K] or a file; overrides the script"
    )
    add_option("--batch-size", "N", "batch size per worker; overrides job.batches", type=int)
    add_option(
        "--transport",
        None,
        "tcp: no shared memory; grpc: only gRPC",
        choices=TRANSPORTS,
        default="auto",
    )
    add_option("--run-dir", "DIR", "directory for records and logs (default: in ./psstrategy-runs)")
    add_option(
        "--checkpoint-dir",
        "DIR",
        "path or fsspec URL to save to and resume from (default: save into the run directory)",
    )
    add_option("--no-checkpoint", None, "save nothing, and recover no server", action="store_true")
    add_option("--checkpoint-every", "SECONDS", "checkpoint interval (default: 60)", type=float)
    add_option(
        "--init-from", "PATH", "checkpoint directory, checkpoint or export to start a new job from"
    )
    add_option(
        "--init-exclude",
        "GLOB",
        "tables that are not loaded from --init-from; comma-separated or repeated",
        action="append",
        default=[],
    )
    add_option(
        "--max-restarts",
        "N",
        "maximum restarts per process (default: %(default)s)",
        type=int,
        default=DEFAULT_MAX_RESTARTS,
    )
    add_option(
        "--env",
        "NAME[=VALUE]",
        "set or forward an environment variable; repeatable",
        action="append",
        default=[],
    )
    add_option("--metrics-port", "PORT", "serve Prometheus metrics on loopback", type=int)
    add_option("--quiet", None, "print no progress and no summary", action="store_true")
    add_option("--dry-run", None, "print the plan and start nothing", action="store_true")

    group = parser.add_argument_group("hosts over ssh")
    add_option("-H --hostfile", "FILE", "file with lines of 'NAME slots=N'")
    add_option("-i --include", "FILTER", "hosts and slots to use, as node-1@node-2:0,2", default="")
    add_option("-e --exclude", "FILTER", "hosts and slots to omit", default="")
    add_option("--num_nodes --num-nodes", "N", "use the first N hosts", type=int, default=-1)
    add_option("--num_gpus --num-gpus", "N", "use N slots of each host", type=int, default=-1)
    add_option("--ssh_port --ssh-port", "PORT", "port of the hosts' sshd", type=int)
    add_option("--ssh-config", "FILE", "ssh configuration (default: ~/.ssh/config)")
    add_option("--python", "PATH", "interpreter on the hosts (default: the launcher's path)")

    group = parser.add_argument_group("Ray")
    add_option("--ray", "ADDRESS", "Ray cluster to run on: auto or HOST:PORT")
    add_option("--ray-cpus", "N", "CPUs per process (default: 1, less if few are free)", type=float)
    add_option("--ray-gpus", "N", "GPUs per worker", type=float, default=0)

    group = parser.add_argument_group("network")
    add_option("--bind", "ADDRESS", "servers' listen address (default: the advertised address)")
    add_option(
        "--advertise",
        "HOST=ADDRESS",
        "address at which other hosts reach HOST; repeatable",
        action="append",
        default=[],
    )
    add_option("--port", "PORT", "server i listens on PORT + i (default: free ports)", type=int)
    add_option("--tls-certificate", "FILE", "servers' PEM certificate (default: generated per job)")
    add_option("--tls-key", "FILE", "private key of --tls-certificate")
    add_option("--tls-authority", "FILE", "CA certificate (default: --tls-certificate)")
    add_option(
        "--allow-plaintext", None, "allow non-loopback addresses without TLS", action="store_true"
    )

    group = parser.add_argument_group("tuning")
    add_option(
        "--autotuning",
        None,
        "tune: search for the fastest configuration; run: then train with it",
        choices=["tune", "run"],
        default="",
    )
    add_option("--config", "FILE", "JSON configuration of --autotuning")


def parse_args(args: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse the arguments of `psstrategy run`. A usage error raises `SystemExit`."""
    parser = argparse.ArgumentParser(prog="psstrategy run", allow_abbrev=False)
    add_arguments(parser)
    return parser.parse_args(args)


def job_spec(args: argparse.Namespace, hosts: Resources | None = None) -> JobSpec:
    """Build the job that `args` describes. This reads the hostfile and the strategy file.

    `hosts`, if given, replaces the hosts that `args` selects.
    """
    hosts = hosts or select_resources(args)
    slot_count = sum(map(len, hosts.values())) if hosts else 1
    fields = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(JobSpec)}
    env = dict(map(_parse_env_option, args.env))
    job_environment = get_own_environment() | env
    if args.checkpoint_dir is None and not args.no_checkpoint:
        fields["checkpoint_dir"] = job_environment.get("PSSTRATEGY_CHECKPOINT_DIR") or None
    fields.update(
        script=args.user_script,
        script_args=args.user_args,
        workers=slot_count if args.workers is None else args.workers,
        hosts=hosts,
        env=env,
        advertise=dict(map(_parse_advertise_option, args.advertise)),
    )
    if args.batch_size is not None:
        env["PSSTRATEGY_BATCH_SIZE"] = str(validate_integer("--batch-size", args.batch_size, 1))
    if args.strategy is not None:
        from psstrategy.strategy import parse_strategy
        from psstrategy.strategy.validators import use_environment

        # The workers receive the strategy with all its defaults already filled in.
        with use_environment(job_environment):
            fields["strategy"] = parse_strategy(args.strategy)
    return JobSpec(**fields)  # type: ignore[arg-type]


def select_resources(args: argparse.Namespace) -> Resources | None:
    """The hosts and slots that `args` selects, or None if it has no such option."""
    for name in ("num_nodes", "num_gpus"):
        if getattr(args, name) != -1:
            validate_integer(f"--{name}", getattr(args, name), 1, MAX_PROCESS_COUNT)
    if args.hostfile is not None:
        resources = read_hostfile(args.hostfile)
    elif args.ray is not None and max(args.num_gpus, args.num_nodes) > 0:
        raise ValueError("Ray chooses the nodes: use --workers and --ray-gpus with --ray")
    elif args.num_gpus > 0:
        resources = {"localhost": list(range(args.num_gpus))}
    elif args.include or args.exclude or args.num_nodes > 1:
        raise ValueError("--include, --exclude and --num_nodes require --hostfile")
    else:
        return None
    if not (resources := filter_resources(resources, args.include, args.exclude)):
        raise ValueError("no slot is left to run on: check the hostfile and --exclude")
    return limit_resources(resources, args.num_nodes, args.num_gpus)


def _parse_env_option(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not name or not (separator or name in os.environ):
        raise ValueError(f"--env {name}: no such variable is set; pass NAME=VALUE")
    return name, value if separator else os.environ[name]


def _parse_advertise_option(text: str) -> tuple[str, str]:
    host_name, _, address = text.partition("=")
    if not host_name or not address:
        raise ValueError(f"--advertise must be HOST=ADDRESS, not {text!r}")
    return host_name, address
