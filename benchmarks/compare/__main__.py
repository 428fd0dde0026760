"""Measure psstrategy and its peers in turn, check their final values, and print the ratios."""

import argparse
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from benchmarks import environments
from benchmarks.compare import catalog, report
from benchmarks.compare.catalog import LIMITS, PEERS, SystemSpec
from benchmarks.compare.launcher import Measurement, measure_system
from benchmarks.compare.workloads import WORKLOADS
from psstrategy.strategy import Mode
from psstrategy.transport.security import TRANSPORTS


def _make_subset_parser(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse_subset(text: str) -> list[str]:
        requested = {name.strip().lower() for name in text.split(",")} - {"none"}
        if unknown := requested - {name.lower() for name in choices}:
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not in {', '.join(choices)}")
        return [name for name in choices if name.lower() in requested]

    return parse_subset


def _parse_worker_counts(text: str) -> list[int]:
    if not all(count.strip().isdecimal() and 1 <= int(count) <= 50 for count in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected integers from 1 to 50, got {text!r}")
    return sorted({int(count) for count in text.split(",")})


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument(
        "--workloads",
        type=_make_subset_parser(WORKLOADS),
        default=list(WORKLOADS),
        help=f"any of {','.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument(
        "--peers", type=_make_subset_parser(PEERS), help=f"any of {','.join(PEERS)}, or none"
    )
    parser.add_argument(
        "--modes",
        type=_make_subset_parser(list(Mode)),
        help=f"psstrategy's modes: any of {','.join(Mode)}, or none",
    )
    parser.add_argument("--wire-dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument(
        "--workers", type=_parse_worker_counts, default=[1, 2], help="worker counts (default: 1,2)"
    )
    parser.add_argument(
        "--transport",
        type=_make_subset_parser(TRANSPORTS),
        default=["auto", "tcp"],
        help=f"any of {','.join(TRANSPORTS)} (default: auto,tcp)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="measurements per system")
    parser.add_argument("--seconds", type=float, default=1.5, help="duration of a timed window")
    parser.add_argument("--no-limits", action="store_true", help="skip the physical limits")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write every measurement and ratio to FILE"
    )
    environments.add_cache_argument(parser)
    args = parser.parse_args()
    if not (args.repeats > 0 and args.seconds > 0):
        parser.error("--repeats and --seconds must be positive")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: directory {args.json.parent} does not exist")
    if args.peers is None:
        args.peers = [
            name for name, peer in PEERS.items() if peer.uses_tcp or "auto" in args.transport
        ]
    if args.modes is None:
        args.modes = ["half-async"]
        if any(PEERS[name].queues_pushes for name in args.peers):
            args.modes.append("async")
    return args


def _prepare_interpreter(system: SystemSpec, cache_directory: Path) -> Path:
    if not system.requirements:
        return Path(sys.executable)
    try:
        return environments.ensure_environment(
            cache_directory.absolute() / system.name,
            system.requirements,
            share_torch=system.shares_torch,
            requirements_without_dependencies=system.requirements_without_dependencies,
        )
    except subprocess.CalledProcessError:
        sys.exit(f"Could not install {system.name}. Exclude it with --peers.")


def _group_workloads(
    system: SystemSpec, workload_names: list[str], worker_count: int
) -> list[list[str]]:
    """Return the workloads that `system` supports, as one list per launch."""
    names = [name for name in workload_names if name in system.workload_names]
    if not names or worker_count < system.min_worker_count:
        return []
    return [[name] for name in names] if system.restarts_per_workload else [names]


def _measure_systems(systems: list[SystemSpec], args: argparse.Namespace) -> Iterator[Measurement]:
    interpreters = {system.name: _prepare_interpreter(system, args.cache) for system in systems}
    for system in systems:
        if "start-up" in args.workloads and "start-up" in system.workload_names:
            # A discarded launch, so that no system is timed on a cold page or kernel cache.
            measure_system(
                system, interpreters[system.name], ["start-up"], system.min_worker_count, 0, 0
            )
    for repeat in range(args.repeats):
        for worker_count in args.workers:
            # Reversing the order keeps a drift in the machine's speed from favouring one system.
            for system in reversed(systems) if repeat % 2 else systems:
                if system.category == "limit" and repeat:
                    continue
                seconds = min(args.seconds, 0.5) if system.category == "limit" else args.seconds
                for names in _group_workloads(system, args.workloads, worker_count):
                    yield from measure_system(
                        system, interpreters[system.name], names, worker_count, seconds, repeat
                    )


def main() -> int:
    args = _parse_arguments()
    systems = catalog.list_psstrategy_variants(args.modes, args.wire_dtype, args.transport)
    systems += [PEERS[name] for name in args.peers]
    systems += [] if args.no_limits else LIMITS
    systems = [system for system in systems if set(system.workload_names) & set(args.workloads)]
    measurements = []
    for measurement in _measure_systems(systems, args):
        measurements.append(measurement)
        result = measurement.error or report.format_number(measurement.value or 0)
        print(
            f"[{measurement.repeat + 1}/{args.repeats}] {measurement.system}, "
            f"{measurement.workload} x {measurement.worker_count}: {result}",
            file=sys.stderr,
        )
    if not measurements:
        sys.exit(f"No selected system supports these workloads with worker counts {args.workers}.")
    report.print_table(measurements, systems)
    if args.json:
        document = {
            "machine": {"platform": platform.platform(), "cores": len(os.sched_getaffinity(0))},
            "transport": args.transport,
            "seconds": args.seconds,
            "samples": [measurement.to_record() for measurement in measurements],
            "ratios": [ratio.to_record() for ratio in report.compute_ratios(measurements, systems)],
        }
        args.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(measurement.error for measurement in measurements))


if __name__ == "__main__":
    sys.exit(main())
