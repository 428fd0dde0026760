"""The steps of a running trial, and the throughput and loss curve derived from them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from psstrategy.autotune.score_target import ScoreCurve
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.runs.curve import LossCurve
from psstrategy.runs.layout import PHASES
from psstrategy.runs.throughput import TimedSteps

# Geo reports its steps once per interval, so a throughput needs several intervals.
_MIN_GEO_INTERVAL_COUNT = 4
# The columns of a step.
_STEP, _LOSS, _SAMPLES, _TIME = range(4)


class TrialTrace:
    """Its times exclude start-up and the first `warmup_step_count` steps of each worker."""

    def __init__(self, config: TrialConfig, warmup_step_count: int) -> None:
        self._config, self._warmup_step_count = config, warmup_step_count
        self.strategy: Mapping[str, Any] | None = None
        self.batch_size: int | None = None
        self.uses_job_batches = False
        self._steps = np.empty((0, 4))
        self._training_start_time = math.inf
        self._values_per_name: dict[str, dict[tuple[int, int], float]] = {}
        """By rank and step."""

    def add_steps(self, steps: ArrayLike, timings: Iterable[Mapping[str, Any]]) -> None:
        """`steps` has rows of step, loss, samples and time. Steps already added are skipped."""
        rows = np.array(steps, dtype=float)
        if rows.size:
            last_step = self._steps[-1, _STEP] if len(self._steps) else 0
            self._steps = np.vstack([self._steps, rows[rows[:, _STEP] > last_step, :4]])
        for window in timings:
            start_time = window["time"] - sum(window[phase] for phase in PHASES)
            self._training_start_time = min(self._training_start_time, start_time)
            self.batch_size = self.batch_size or round(window["batch_size"])

    def add_logged_value(self, rank: int, step: int, name: str, value: float | None) -> None:
        """Idempotent. None stands for NaN."""
        value = math.nan if value is None else value
        self._values_per_name.setdefault(name, {})[rank, step] = value

    def build_score_curve(self, name: str) -> ScoreCurve:
        """An evaluation is the nth value of each rank, since outside sync their steps differ."""
        items = self._values_per_name.get(name, {}).items()
        rows = sorted((step, rank, value) for (rank, step), value in items if step)
        if not (rows and len(self._steps)):
            return ScoreCurve(np.empty(0), np.empty(0))
        table = pd.DataFrame(rows, columns=["step", "rank", "value"])
        evaluations = table.groupby(table.groupby("rank").cumcount())
        samples = np.interp(evaluations["step"].max(), *self._steps[:, [_STEP, _SAMPLES]].T)
        values = evaluations["value"].mean().mask(evaluations["value"].count() < evaluations.size())
        return ScoreCurve(samples * self._sample_scale, values.to_numpy())

    @property
    def sample_count(self) -> float:
        return float(self._steps[-1, _SAMPLES]) * self._sample_scale if len(self._steps) else 0.0

    @property
    def samples_per_round(self) -> float:
        """The samples in one batch of every worker."""
        batch_size = self.batch_size or self._config.batch_size or 1
        return batch_size * self._sample_scale * self._config.worker_count

    @property
    def has_infinite_loss(self) -> bool:
        return bool(np.isinf(self._steps[:, _LOSS]).any())

    def get_samples_at_step(self, step: int) -> float:
        return max(step, _MIN_GEO_INTERVAL_COUNT * self._geo_interval) * self.samples_per_round

    def compute_seconds(self, sample_count: float = math.inf) -> float:
        """Return the time for the first `sample_count` samples, at the post-warm-up throughput."""
        if not self.sample_count:
            return 0.0
        return min(sample_count, self.sample_count) / self.compute_throughput(sample_count)

    def compute_throughput(self, sample_count: float = math.inf) -> float:
        """Return the samples per second over the first `sample_count` samples."""
        samples, times = self._steps[:, _SAMPLES] * self._sample_scale, self._steps[:, _TIME]
        seconds = np.diff(times, prepend=min(self._training_start_time, times[0] - 1e-6))
        warmup_samples = (
            0 if self._geo_interval else self._warmup_step_count * self.samples_per_round
        )
        warmup_row_count = int(np.searchsorted(samples, warmup_samples, side="right"))
        # A trial that ends within its warm-up is timed from its first step.
        return (
            TimedSteps.select(samples, seconds, warmup_row_count, sample_count).throughput
            or TimedSteps.select(samples, seconds, 0, sample_count).throughput
        )

    def build_loss_curve(self) -> LossCurve | None:
        """Return None if no step has a finite loss."""
        steps = pd.DataFrame(self._steps, columns=["step", "loss", "samples", "elapsed"])
        return LossCurve.from_steps(steps.assign(samples=steps["samples"] * self._sample_scale))

    @property
    def _geo_interval(self) -> int:
        if self.strategy is not None:
            return self.strategy.get("update_frequency", 0)
        return (self._config.mode_parameter or 0) if self._config.mode == "geo" else 0

    @property
    def _sample_scale(self) -> int:
        """With a custom data loader and no push weight, each batch is reported as one sample."""
        is_unweighted = self.batch_size == 1 and not self.uses_job_batches
        return (self._config.batch_size or 1) if is_unweighted else 1
