"""Extracts a run's steady-state measurements at each configuration that it used."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from psstrategy.goodput import GradientNoise, Observation
from psstrategy.runs import Run
from psstrategy.runs.layout import PHASES
from psstrategy.runs.throughput import get_geo_update_frequency

_CONFIGURATION_COLUMNS = ["workers", "servers", "batch_size", "fold"]
# Configurations with a smaller fraction of the samples are transient: workers were joining or
# leaving, or the batch size was growing.
_MIN_SAMPLE_FRACTION = 0.05
_SATURATION_LOAD = 0.8  # Below this CPU load, a server's message handling counts as network time.
# A window this many times slower than the median includes compilation, a checkpoint or a recovery.
_STALL_FACTOR = 3


@dataclass(frozen=True)
class SteadyInterval:
    """The steady part of a run at one configuration."""

    observation: Observation
    phase_seconds: pd.DataFrame
    """Seconds per batch in each phase, by rank."""
    server_load: pd.Series
    """The fraction of time in which each server could not accept a message. May be empty."""
    duration_seconds: float
    noise: GradientNoise | None
    """Known only in sync."""
    staleness: float


def get_script_name(run: Run) -> str:
    """Return the file name of the run's script. A model applies to one script only."""
    return Path(run.parameters["command"][0]).name


def observations(run: Run) -> list[Observation]:
    """Return the input of `JobTimeModel.fit`. The configuration that ran longest is last."""
    return [interval.observation for interval in find_steady_intervals(run)]


def find_steady_intervals(run: Run) -> list[SteadyInterval]:
    """Return the intervals by increasing duration. External logs and untimed runs have none."""
    if not run.is_native or not run.parameters.get("mode"):
        return []
    windows = run.timings.query("steps > 0 and samples > 0 and workers > 0")
    for launch, next_launch in pairwise(run.parameters.get("launches", ())):
        if launch.get("mode") not in (None, run.parameters["mode"]):  # Resumed in another mode.
            windows = windows[windows["time"] > next_launch["first_step_began"]]
    windows = windows.assign(step=windows[list(PHASES)].sum(axis=1))
    # With a custom data loader, the batch size is a mean that varies between windows.
    batch_size_bin = np.log2(windows["batch_size"]).mul(4).round()
    group_keys = [
        batch_size_bin if name == "batch_size" else windows[name] for name in _CONFIGURATION_COLUMNS
    ]
    samples_per_group = windows["samples"].groupby(group_keys).transform("sum")
    retained = windows[
        samples_per_group
        >= min(_MIN_SAMPLE_FRACTION * windows["samples"].sum(), samples_per_group.max())
    ]
    intervals = [
        _summarize_interval(run, _select_steady_windows(group))
        for _, group in retained.groupby(group_keys)
    ]
    return sorted(intervals, key=lambda interval: interval.duration_seconds)


def _select_steady_windows(windows: pd.DataFrame) -> pd.DataFrame:
    ranks = windows["rank"]
    is_after_warm_up = (ranks.groupby(ranks).cumcount() > 0) | (
        ranks.groupby(ranks).transform("size") < 3
    )
    step_seconds = (windows["step"] / windows["steps"])[is_after_warm_up]
    return windows[is_after_warm_up][
        step_seconds <= _STALL_FACTOR * step_seconds.groupby(ranks).transform("median")
    ]


def _summarize_interval(run: Run, windows: pd.DataFrame) -> SteadyInterval:
    mode, last_window = run.parameters["mode"], windows.iloc[-1]
    worker_count, server_count = int(last_window["workers"]), int(last_window["servers"])
    totals_per_rank = windows.groupby("rank").sum()
    totals = totals_per_rank.sum()
    per_step = totals / totals["steps"]
    phase_seconds = totals_per_rank[list(PHASES)].div(totals_per_rank["steps"], axis=0)
    slowest_local_seconds = (
        (phase_seconds["data"] + phase_seconds["compute"]).max() if mode == "sync" else None
    )
    start, end = windows["time"].min(), windows["time"].max()
    server_costs = _estimate_server_costs(run, start, end) * per_step["bytes"]
    dense_bytes = run.tables.groupby("table")[["rows", "bytes"]].sum().query("rows == 0")["bytes"]
    fold = get_geo_update_frequency(run.parameters) or int(last_window["fold"])
    has_rows = run.tables["rows"].any() and per_step["bytes"] > 0
    observation = Observation(
        workers=worker_count,
        servers=server_count,
        batch_size=float(windows["batch_size"].median()),
        mode=mode,
        step=per_step["step"],
        local=max(slowest_local_seconds or per_step["data"] + per_step["compute"], 1e-7),
        bytes_per_step=per_step["bytes"],
        server_busy=_get_if_positive(server_costs["busy_seconds"].max() * server_count),
        server_cpu=_get_if_positive(server_costs["cpu_seconds"].sum()),
        worker_cpu=_get_if_positive(per_step["cpu"]),
        fold=fold,
        # A dense table with its optimizer's state has about as many bytes as a push and a pull.
        row_share=max(0, 1 - dense_bytes.sum() / (per_step["bytes"] * fold)) if has_rows else 0.0,
        cores=run.parameters.get("cores"),
        nodes=int(last_window["nodes"]),
    )
    server_load = server_costs * worker_count / per_step["step"]
    server_load["cpu_seconds"] = server_load["cpu_seconds"].where(
        server_load["cpu_seconds"] > _SATURATION_LOAD
    )
    if server_count > 1:  # A stall common to all servers is caused by their host.
        server_load["stalled_seconds"] -= server_load["stalled_seconds"].min()
    staleness = run.steps["staleness"][run.steps["time"].between(start - 1, end)].mean()
    return SteadyInterval(
        observation,
        phase_seconds,
        server_load.max(axis=1).dropna(),
        duration_seconds=totals["step"] / worker_count,
        noise=_estimate_gradient_noise(windows),
        staleness=float(np.nan_to_num(staleness)),
    )


def _estimate_gradient_noise(windows: pd.DataFrame) -> GradientNoise | None:
    """Average over the second half, because the first gradients are atypically large."""
    estimates = windows[["gradient_sqr", "gradient_variance"]].dropna().drop_duplicates()
    if estimates.empty:
        return None
    second_half = estimates.iloc[len(estimates) // 2 :]
    standard_error = np.nan_to_num(second_half["gradient_sqr"].sem())
    sqr, variance = second_half.mean().tolist()
    noise = GradientNoise(sqr, variance, float(standard_error))
    return noise if noise.sqr > 0 or noise.standard_error > 0 else None


def _estimate_server_costs(run: Run, start: float, end: float) -> pd.DataFrame:
    """Return each server's seconds per byte transferred, which idle periods do not affect."""
    columns = ["busy_seconds", "cpu_seconds", "stalled_seconds"]
    samples = run.servers[["time", "index", "bytes_in", "bytes_out", *columns]]
    samples = samples.astype(float).sort_values("time", kind="stable")
    deltas = (
        samples.groupby("index").diff().assign(index=samples["index"], end_time=samples["time"])
    )
    total_bytes = (
        (deltas["bytes_in"] + deltas["bytes_out"]).groupby(deltas["end_time"]).transform("sum")
    )
    deltas = deltas.assign(total_bytes=total_bytes)
    is_in_interval = (deltas["end_time"] > start) & (deltas["end_time"] - deltas["time"] < end)
    deltas = deltas[is_in_interval & (deltas["total_bytes"] > 0) & (deltas["busy_seconds"] >= 0)]
    # The samples with the most traffic are those of steady training.
    deltas = deltas[deltas["total_bytes"] >= 0.6 * deltas["total_bytes"].quantile(0.75)]
    return (
        deltas[columns]
        .div(deltas["total_bytes"], axis=0)
        .groupby(deltas["index"].astype(int))
        .median()
    )


def _get_if_positive(value: float) -> float | None:
    return float(value) if value > 0 else None
