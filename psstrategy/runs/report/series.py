"""The data of the charts, downsampled so that the page size does not grow with the run."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from psstrategy.runs import layout
from psstrategy.runs.curve import select_steps_with_loss
from psstrategy.runs.parameters import get_seconds_per_time_unit
from psstrategy.runs.run import Run
from psstrategy.runs.throughput import FloatArray, compute_step_sample_counts

MAX_POINTS = 150
_MAX_THROUGHPUT_POINTS = 60
_MAX_STALENESS_BINS = 40


class SpeedupCurve(NamedTuple):
    """Samples per second by worker count: a model's prediction and the points it was fitted to."""

    name: str
    worker_counts: FloatArray
    predicted_throughput: FloatArray
    measured_worker_counts: FloatArray
    measured_throughput: FloatArray


def assign_buckets(row_count: int, max_buckets: int = MAX_POINTS) -> np.ndarray:
    """Label each row with one of at most `max_buckets` contiguous, nearly equal buckets."""
    return np.arange(row_count) * min(max_buckets, row_count) // max(row_count, 1)


def downsample(table: pd.DataFrame) -> pd.DataFrame:
    return table.groupby(assign_buckets(len(table))).last()


def compute_loss_bands(run: Run) -> pd.DataFrame:
    """Return the mean, minimum and maximum loss of each bucket, so that spikes stay visible."""
    steps = select_steps_with_loss(run.steps)
    steps = steps[np.isfinite(steps["loss"])]
    axes = {name: (name, "last") for name in ("step", "samples", "elapsed") if name in steps}
    return steps.groupby(assign_buckets(len(steps))).agg(
        loss=("loss", "mean"), low=("loss", "min"), high=("loss", "max"), **axes
    )


def compute_throughput_series(run: Run) -> tuple[FloatArray, FloatArray]:
    """Return samples per second in equal bins of `elapsed`. A recovery appears as a gap."""
    steps = run.steps.dropna(subset="samples")
    if steps.empty or not steps["elapsed"].iloc[-1] > 0:
        return np.empty(0), np.empty(0)
    bin_count = np.clip(len(steps) // 4, 1, _MAX_THROUGHPUT_POINTS)
    sample_counts, edges = np.histogram(
        steps["elapsed"],
        bin_count,
        (0, steps["elapsed"].max()),
        weights=compute_step_sample_counts(steps["samples"]),
    )
    return (edges[:-1] + edges[1:]) / 2, sample_counts / np.diff(edges)


def compute_step_times(run: Run) -> pd.DataFrame:
    """Return the mean `iter_time` in milliseconds for each bucket of steps."""
    steps = run.steps[np.isfinite(run.steps["iter_time"])]
    means = steps.groupby(assign_buckets(len(steps)))[["step", "iter_time"]].mean()
    return means.assign(iter_time=means["iter_time"] * get_seconds_per_time_unit(run) * 1e3)


def compute_phase_percentages(run: Run) -> pd.DataFrame:
    """Return each worker's percentage of time in each phase."""
    seconds = run.timings.groupby("rank")[list(layout.PHASES)].sum()
    return 100 * seconds.div(seconds.sum(axis=1), axis=0).dropna()


def compute_staleness_histograms(runs: list[Run]) -> list[tuple[FloatArray, FloatArray]]:
    """Return each run's bin centers and percentage of steps per bin. All use the same bins."""
    columns = [run.steps["staleness"].dropna() for run in runs]
    max_staleness = max((column.max() for column in columns if len(column)), default=0)
    bin_width = int(max_staleness // _MAX_STALENESS_BINS) + 1
    histograms = [
        (column // bin_width).value_counts(normalize=True).sort_index() for column in columns
    ]
    return [
        (histogram.index.to_numpy() * bin_width + (bin_width - 1) / 2, 100 * histogram.to_numpy())
        for histogram in histograms
    ]
