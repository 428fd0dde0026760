"""Compute ratios from measurements, and print them as a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.compare.catalog import SystemSpec
from benchmarks.compare.launcher import Measurement
from benchmarks.compare.workloads import WORKLOADS

# A workload's name and a worker count.
_Case = tuple[str, int]


@dataclass(frozen=True)
class SpeedRatio:
    """The speed of `system` divided by that of the fastest peer, over the repeats."""

    system: str
    workload: str
    worker_count: int
    peer: str
    median: float
    minimum: float
    maximum: float

    def to_record(self) -> dict[str, Any]:
        return {
            "system": self.system,
            "workload": self.workload,
            "workers": self.worker_count,
            "peer": self.peer,
            "median": self.median,
            "minimum": self.minimum,
            "maximum": self.maximum,
        }


def _group_by_case(
    measurements: Sequence[Measurement],
) -> dict[_Case, dict[str, list[Measurement]]]:
    """Return the measurements per case and system name, in the order of `WORKLOADS`."""
    groups: dict[_Case, dict[str, list[Measurement]]] = {}
    for measurement in measurements:
        group = groups.setdefault((measurement.workload, measurement.worker_count), {})
        group.setdefault(measurement.system, []).append(measurement)
    cases = sorted(groups, key=lambda case: (list(WORKLOADS).index(case[0]), case))
    return {case: groups[case] for case in cases}


def _get_speed_per_repeat(measurements: Sequence[Measurement]) -> dict[int, float]:
    """One failed repeat invalidates all of them, so that a wrong system gets no ratio."""
    if any(measurement.error for measurement in measurements):
        return {}
    exponent = -1 if WORKLOADS[measurements[0].workload].unit == "s" else 1
    return {
        measurement.repeat: measurement.value**exponent
        for measurement in measurements
        if measurement.value
    }


def _is_comparable(peer: SystemSpec, system: SystemSpec, workload: str) -> bool:
    if peer.category != "peer" or (system.uses_tcp and not peer.uses_tcp):
        return False
    # A peer that queues pushes makes no round trips, which only these two kinds do not require.
    needs_round_trips = WORKLOADS[workload].kind not in ("start-up", "fill")
    return system.queues_pushes or not (peer.queues_pushes and needs_round_trips)


def compute_ratios(
    measurements: Sequence[Measurement], systems: Sequence[SystemSpec]
) -> list[SpeedRatio]:
    """Each repeat is divided by the same repeat of the peer, which cancels most of the drift."""
    ratios = []
    for (workload, worker_count), group in _group_by_case(measurements).items():
        speeds = {name: _get_speed_per_repeat(repeats) for name, repeats in group.items()}
        valid_systems = [system for system in systems if speeds.get(system.name)]
        for system in valid_systems:
            peers = [peer.name for peer in valid_systems if _is_comparable(peer, system, workload)]
            if system.category != "psstrategy" or not peers:
                continue
            best_peer = max(peers, key=lambda name: median(speeds[name].values()))
            values = [
                speed / speeds[best_peer][repeat] for repeat, speed in speeds[system.name].items()
            ]
            statistics = median(values), min(values), max(values)
            ratios.append(SpeedRatio(system.name, workload, worker_count, best_peer, *statistics))
    return ratios


def format_number(value: float) -> str:
    rounded = float(f"{value:.3g}")
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if rounded >= scale:
            return f"{rounded / scale:g}{suffix}"
    return f"{rounded:g}"


def print_table(measurements: Sequence[Measurement], systems: Sequence[SystemSpec]) -> None:
    ratio_cells = {
        (ratio.system, ratio.workload, ratio.worker_count): (
            f"{ratio.median:.2f}x ({ratio.minimum:.2f}-{ratio.maximum:.2f}) {ratio.peer}"
        )
        for ratio in compute_ratios(measurements, systems)
    }
    headings = ("Workload", "Workers", "System", "Median", "Range", "Against the best peer")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for (workload, worker_count), group in _group_by_case(measurements).items():
        case_cells = [workload, str(worker_count)]
        for system in systems:
            if system.name not in group:
                continue
            table.add_row(
                *case_cells,
                f"limit: {system.name}" if system.category == "limit" else system.name,
                *_format_median_and_range(group[system.name]),
                ratio_cells.get((system.name, workload, worker_count), ""),
            )
            case_cells = ["", ""]
        table.add_section()
    Console(width=130, markup=False, highlight=False).print(table)


def _format_median_and_range(measurements: Sequence[Measurement]) -> tuple[str, str]:
    for measurement in measurements:
        if measurement.error:
            return f"FAILED: {measurement.error}", ""
    values = [measurement.value for measurement in measurements if measurement.value]
    median_cell = f"{format_number(median(values))} {WORKLOADS[measurements[0].workload].unit}"
    row_sizes = [measurement.bytes_per_row for measurement in measurements]
    if any(row_sizes):
        median_cell += f", {median(filter(None, row_sizes)):.0f} B/row"
    range_cell = f"{format_number(min(values))}-{format_number(max(values))}"
    return median_cell, range_cell if len(values) > 1 else ""
