"""Start one server of a job, or with --follow a read-only server for scoring.

A job's server is for schedulers other than `psstrategy run`. It exits with status 0 only if its job
has finished. Options default to the environment variables PSSTRATEGY_SERVERS,
PSSTRATEGY_SERVER_INDEX and PSSTRATEGY_WORKERS. The token is PSSTRATEGY_TOKEN, or is read from
PSSTRATEGY_TOKEN_FILE or from ~/.config/psstrategy/token, which is created if it is missing.

A read-only server follows a checkpoint directory until it is terminated. Its token is
PSSTRATEGY_SERVING_TOKEN, PSSTRATEGY_SERVING_TOKEN_FILE or ~/.config/psstrategy/serving-token.

Examples:
  psstrategy serve --follow checkpoints

  psstrategy serve --servers 127.0.0.1:7000 --workers 2
  PSSTRATEGY_SERVERS=127.0.0.1:7000 PSSTRATEGY_WORKERS=2 PSSTRATEGY_RANK=0 python train.py
  PSSTRATEGY_SERVERS=127.0.0.1:7000 PSSTRATEGY_WORKERS=2 PSSTRATEGY_RANK=1 python train.py
"""

import argparse
import dataclasses
import gc
import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psstrategy.transport.security import ConnectionConfig

_BASE_DESCRIPTOR_COUNT = 32
_DEFAULT_READER_ADDRESS = "127.0.0.1:7100"
_VARIABLE_PER_JOB_OPTION = {
    "workers": ("PSSTRATEGY_WORKERS", int),
    "checkpoint_dir": ("PSSTRATEGY_CHECKPOINT_DIR", str),
    "checkpoint_every": ("PSSTRATEGY_CHECKPOINT_EVERY", float),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(exit_with_usage=parser.error)
    parser.add_argument(
        "--servers",
        default=os.environ.get("PSSTRATEGY_SERVERS"),
        metavar="HOST:PORT,...",
        help=f"advertised addresses of all servers (with --follow: {_DEFAULT_READER_ADDRESS})",
    )
    parser.add_argument(
        "--index",
        type=int,
        default=os.environ.get("PSSTRATEGY_SERVER_INDEX") or None,
        help="zero-based index of this server in --servers",
    )
    parser.add_argument(
        "--workers",
        type=int,
        help="initial number of workers",
    )
    parser.add_argument(
        "--bind",
        metavar="HOST:PORT",
        help="listen address (default: this server's address in --servers)",
    )
    parser.add_argument(
        "--data-port",
        type=int,
        metavar="PORT",
        help="TCP port of the data socket, or 0 for any free port (default: PSSTRATEGY_DATA_PORT, "
        "else the listen port + 10050)",
    )
    parser.add_argument(
        "--health-port",
        type=int,
        default=os.environ.get("PSSTRATEGY_HEALTH_PORT") or None,
        metavar="PORT",
        help="also serve gRPC health checks on this port, without TLS, as Kubernetes probes need",
    )
    parser.add_argument(
        "--checkpoint-dir",
        metavar="DIR",
        help="checkpoint directory to save to and resume from; all servers must share it",
    )
    parser.add_argument(
        "--checkpoint-every",
        type=float,
        metavar="SECONDS",
        help="checkpoint interval (default: 60)",
    )
    parser.add_argument(
        "--init-from",
        metavar="PATH",
        help="checkpoint directory, checkpoint or export to start a new job from; pass it to all "
        "servers (default: PSSTRATEGY_INIT_FROM)",
    )
    parser.add_argument(
        "--init-exclude",
        action="append",
        metavar="GLOB",
        help="tables that are not loaded from --init-from; comma-separated or repeated",
    )
    parser.add_argument(
        "--allow-plaintext", action="store_true", help="allow non-loopback addresses without TLS"
    )
    parser.add_argument(
        "--supervised", action="store_true", help="keep running until a launcher stops the job"
    )
    reader_group = parser.add_argument_group("read-only servers")
    reader_group.add_argument("--follow", metavar="DIR", help="the checkpoint directory to serve")
    reader_group.add_argument(
        "--refresh-interval",
        type=float,
        metavar="SECONDS",
        help="time between checks for a new checkpoint (default: 0.2)",
    )
    reader_group.add_argument(
        "--metrics-port", type=int, metavar="PORT", help="serve Prometheus metrics on this port"
    )


def main(args: argparse.Namespace) -> int:
    if not args.supervised:
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("psstrategy").setLevel(logging.INFO)
    if args.follow is None:
        _reject_options(args, ["refresh_interval", "metrics_port"], "needs --follow")
        _serve_job(args)
    else:
        _reject_options(
            args,
            [*_VARIABLE_PER_JOB_OPTION, "supervised", "init_from", "init_exclude"],
            "does not apply with --follow",
        )
        _serve_reader(args)
    return 0


def _reject_options(args: argparse.Namespace, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise ValueError(f"--{name.replace('_', '-')} {reason}")


def _resolve_addresses(address_list: str, index: int | None) -> tuple[list[str], int]:
    from psstrategy.transport.addresses import parse_addresses

    addresses = parse_addresses(address_list)
    if index is None and len(addresses) > 1:
        raise ValueError(f"--index is required, because --servers lists {len(addresses)} servers")
    return addresses, index or 0


def _apply_plaintext_option(
    config: "ConnectionConfig", args: argparse.Namespace
) -> "ConnectionConfig":
    return dataclasses.replace(config, allow_plaintext=True) if args.allow_plaintext else config


def _serve_reader(args: argparse.Namespace) -> None:
    from psstrategy.serving.remote.process import ReaderServerOptions, serve_reader
    from psstrategy.serving.remote.protocol import read_serving_config

    connection_config = _apply_plaintext_option(read_serving_config(), args)
    options = ReaderServerOptions(
        args.follow,
        *_resolve_addresses(args.servers or _DEFAULT_READER_ADDRESS, args.index),
        connection_config,
        args.bind,
        args.data_port,
        args.health_port,
        args.metrics_port,
    )
    if args.refresh_interval is not None:
        options = dataclasses.replace(options, refresh_interval_seconds=args.refresh_interval)
    serve_reader(options)


def _serve_job(args: argparse.Namespace) -> None:
    # These are no defaults of the parser, because --follow ignores the variables but not the flags.
    for name, (variable, parse) in _VARIABLE_PER_JOB_OPTION.items():
        if getattr(args, name) is None and (text := os.environ.get(variable)):
            try:
                setattr(args, name, parse(text))
            except ValueError:
                args.exit_with_usage(f"{variable} must be a number, not {text!r}")
    if not args.servers or args.workers is None:
        args.exit_with_usage("--servers and --workers are required, unless --follow is given")
    gc.disable()  # Imports create no garbage, and collecting during them is 6% of the start-up.
    from psstrategy.checkpoint.warm_start import variables
    from psstrategy.server import ServerOptions, serve
    from psstrategy.transport.security import ConnectionConfig, is_data_socket_enabled
    from psstrategy.validation import resolve_url

    gc.freeze()
    gc.enable()
    addresses, index = _resolve_addresses(args.servers, args.index)
    _check_open_file_limit(args.workers, len(addresses), is_data_socket_enabled())
    connection_config = _apply_plaintext_option(ConnectionConfig.from_env(), args)
    options = ServerOptions(
        index=index,
        servers=addresses,
        workers=args.workers,
        access=connection_config,
        bind=args.bind,
        checkpoint_dir=args.checkpoint_dir,
        checkpoint_every=args.checkpoint_every,
        supervised=args.supervised,
        skips_checkpoints=args.supervised
        and os.environ.get("PSSTRATEGY_DEFAULT_CHECKPOINTS") == "1",
        data_port=args.data_port,
        health_port=args.health_port,
        init_from=resolve_url("--init-from", args.init_from) or variables.read_init_from_variable(),
        init_exclude=variables.split_patterns(",".join(args.init_exclude or ()))
        + variables.read_init_exclude_variable(),
    )
    logger = logging.getLogger("psstrategy")
    serve(
        options,
        lambda: logger.info("server %d listens on %s", options.index, options.listen_address),
    )


def _check_open_file_limit(worker_count: int, server_count: int, has_data_sockets: bool) -> None:
    """A server at its limit could not accept connections, and the job would only time out."""
    sockets_per_worker = 3 if has_data_sockets else 1  # In async, a worker has two data sockets.
    required_count = sockets_per_worker * worker_count + server_count + _BASE_DESCRIPTOR_COUNT
    if (limit := os.sysconf("SC_OPEN_MAX")) < required_count:
        raise ValueError(
            f"a server needs {required_count} file descriptors for {worker_count} workers, "
            f"but `ulimit -n` is {limit}"
        )
