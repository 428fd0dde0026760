"""Forecast speed-ups from runs of one script, identify the bottleneck, and suggest a command.

One run is enough, finished or not; runs with other counts of workers and servers improve the
forecast. The advice starts from the last run given.

Example: psstrategy advise runs/two-workers runs/four-workers
"""

import argparse
import shlex
from collections.abc import Sequence

import pandas as pd

from psstrategy.advice import (
    SpeedupForecast,
    SteadyInterval,
    TimeAttribution,
    attribute_step_time,
    find_steady_intervals,
    get_script_name,
)
from psstrategy.goodput import Observation
from psstrategy.launch.reporting.formatting import format_count, format_duration
from psstrategy.runs import Run

_CPU_SATURATION_LOAD = 0.8
_ADVICE_PER_CAUSE = {
    "data": "data. Load the next batch while this one trains, or prepare the data once.",
    "compute": "compute. More workers help for as long as each has a core or an accelerator.",
    "network": "network. Send fewer, larger messages: a larger batch, fewer servers, "
    "job.prefetch, or wire_dtype between hosts.",
    "server": "server {}. More servers spread the tables; if it alone is slow, check its host.",
    "straggler": "a straggler, worker {}. Check its host and its data; async does not wait.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="run directories")
    parser.add_argument(
        "--cores", type=int, metavar="N", help="forecast for N cores in total over all hosts"
    )


def main(args: argparse.Namespace) -> int:
    if args.cores is not None and args.cores < 1:
        raise ValueError(f"--cores must be at least 1, got {args.cores}")
    runs = [Run.load(path) for path in args.runs]
    run_intervals = [(run, interval) for run in runs for interval in _require_steady_intervals(run)]
    if len(scripts := set(map(get_script_name, runs))) > 1:
        raise ValueError(f"all runs must use the same script, got {', '.join(sorted(scripts))}")
    forecast = SpeedupForecast.fit([interval for _, interval in run_intervals], args.cores)
    attributions = attribute_step_time(forecast.base)
    sections = [
        _format_measurements(run_intervals),
        _format_speedups(forecast),
        _format_bottleneck(attributions, forecast.base.observation),
        _format_efficiency(forecast.base),
        _format_next_command(forecast, attributions[0], runs[-1]),
    ]
    print("\n\n".join(sections))
    return 0


def _require_steady_intervals(run: Run) -> list[SteadyInterval]:
    if not run.is_native:
        raise ValueError(f"{run.name} has no phase timings: pass a directory of psstrategy run")
    if not (intervals := find_steady_intervals(run)):
        raise ValueError(f"{run.name} has no timed steps yet: let it train for a few seconds")
    return intervals


def _format_measurements(run_intervals: Sequence[tuple[Run, SteadyInterval]]) -> str:
    rows = [
        {
            "run": run.name,
            "mode": (observation := interval.observation).mode,
            "workers": observation.workers,
            "servers": observation.servers,
            "batch": round(observation.batch_size),
            "steady step": format_duration(observation.step),
            "samples/s": f"{run.samples_per_second:,.0f}",
        }
        for run, interval in run_intervals
    ]
    title = "Measured (steady step: per batch, without stalls; samples/s: of the whole run)"
    return f"{title}\n{pd.DataFrame(rows).to_string(index=False)}"


def _format_speedups(forecast: SpeedupForecast) -> str:
    table, base = forecast.build_speedup_table(), forecast.base.observation
    cells = table.assign(
        cell=table["speedup"].map("{:.2f}".format)
        + table["extrapolates"].map({True: "*", False: " "})
    ).pivot(index="workers", columns="servers", values="cell")
    cells.columns = [format_count(server_count, "server") for server_count in cells.columns]
    core_count = forecast.core_count or base.cores
    title = f"Speed-up in {'goodput' if forecast.base.noise else 'throughput'} over the last row"
    title += f", on {format_count(round(core_count), 'core')}" if core_count else ""
    return f"{title} (* extrapolated)\n{cells.reset_index().to_string(index=False)}"


def _format_bottleneck(attributions: Sequence[TimeAttribution], base: Observation) -> str:
    breakdown = ", ".join(
        f"{attribution.cause} {attribution.fraction:.0%}"
        for attribution in attributions
        if attribution.fraction >= 0.005
    )
    lines = [
        "Bottleneck: " + _ADVICE_PER_CAUSE[attributions[0].cause].format(attributions[0].source),
        f"A step of the slowest worker: {breakdown}.",
    ]
    busy_cores = base.workers * ((base.worker_cpu or 0) + (base.server_cpu or 0)) / base.step
    if base.cores and busy_cores > _CPU_SATURATION_LOAD * base.cores:
        lines.append(
            f"The job keeps {busy_cores:.1f} of {base.cores:g} cores busy, which slows every phase."
        )
    return "\n".join(lines)


def _format_efficiency(base: SteadyInterval) -> str:
    observation = base.observation
    if base.noise:
        global_batch_size = observation.workers * observation.batch_size * observation.fold
        bound = "at least" if base.noise.sqr < base.noise.standard_error else "about"
        return (
            f"Gradient noise scale: {bound} {base.noise.scale:,.0f} samples; a step has "
            f"{global_batch_size:,.0f}. Goodput assumes learning rates that suit the step."
        )
    if observation.mode != "sync":
        reason = (
            f"in {observation.mode}, where gradients were "
            f"{base.staleness:.1f} steps stale on average"
        )
    elif observation.workers == 1:
        reason = "with one worker: measuring gradient noise requires two"
    else:
        reason = "for this run: it recorded no gradient noise, which needs about 50 steps"
    return f"Statistical efficiency is unknown {reason}. Check a change with psstrategy compare."


def _format_next_command(forecast: SpeedupForecast, bottleneck: TimeAttribution, run: Run) -> str:
    base, layout = forecast.base.observation, forecast.find_best_layout()
    mode = f"geo:{base.fold:g}" if base.mode == "geo" else base.mode
    title = f"Next, for about {layout.speedup:.1f} times the speed:"
    if bottleneck.cause == "straggler" and base.mode in ("sync", "half-async"):
        layout = layout._replace(worker_count=base.workers, server_count=base.servers)
        title, mode = "Next, unless you can fix the straggler (the loss may differ):", "async"
    elif (layout.worker_count, layout.server_count) == (base.workers, base.servers):
        title = "Next, the same layout, since no other is 5% faster:"
    argv = ["psstrategy", "run", "--workers", str(layout.worker_count)]
    argv += ["--servers", str(layout.server_count)]
    argv += ["--strategy", mode] if mode != "sync" else []
    lines = [title, "  " + shlex.join([*argv, *run.parameters["command"]])]
    if base.nodes > 1:
        lines.append("Add your --hostfile or --ray.")
    if mode == "sync" and (larger_batch := forecast.find_best_batch_size(layout)):
        lines.append(
            f"Batches of about {larger_batch.batch_size:,} would give "
            f"{larger_batch.speedup:.1f} times the speed: pass "
            f"max_batch_size={4 * larger_batch.batch_size} to job.batches, if memory allows."
        )
    return "\n".join(lines)
