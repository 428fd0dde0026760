"""Chooses the batch size and accumulation steps with the best goodput while a sync job runs.

The choice runs every few steps and delays one, so this model is far smaller than `JobTimeModel`.
For fixed worker and server counts, the step time is proportional to

    1 + per_batch_cost x accumulation_steps + samples per worker / overhead_samples

and the posterior of the two parameters is computed on a grid.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from psstrategy.goodput.noise import GradientNoise

MIN_GOODPUT_GAIN = 1.05
# Extra gain required once a size is stable, so that repeated refits do not change it by chance.
_FIT_ERROR = 0.03
MIN_TIMING_COUNT = 2
# Candidates are limited to these multiples of the current size: the fit extrapolates poorly.
_SIZE_FACTORS = 2 ** np.arange(-2, 3.1, 0.25)
# The grid: log(overhead_samples) in standard deviations of its prior, times the per-batch cost.
_OVERHEAD_Z_SCORES = np.tile(np.linspace(-3, 3, 25), 3)[:, None]
_LOG_OVERHEAD_SD = 2.0
_PER_BATCH_COSTS = np.repeat([0.03, 0.15, 0.7], 25)[:, None]
_MAX_TIMINGS_PER_CONFIG = 31
_MAX_TIMED_CONFIGS = 12
_FIRST_RETRY_STEPS = 8  # Each further retry waits four times as long.
_MIN_RETRY_GAIN = 1.3


class BatchConfig(NamedTuple):
    """Each worker accumulates `accumulation_steps` batches of `batch_size` samples per step."""

    batch_size: int
    accumulation_steps: int

    @property
    def sample_count(self) -> int:
        return self.batch_size * self.accumulation_steps


class BatchSizeLimits(NamedTuple):
    """Bounds on a `BatchConfig`. Sizes are in samples per worker."""

    min_samples: int
    max_samples: int
    max_atomic_batch_size: int
    min_accumulation_steps: int = 1

    def split_step(self, sample_count: float) -> BatchConfig:
        """Return the valid config nearest to `sample_count` per step, with the fewest batches."""
        sample_count = min(max(round(sample_count), self.min_samples), self.max_samples)
        accumulation_steps = min(
            max(-(-sample_count // self.max_atomic_batch_size), self.min_accumulation_steps),
            self.max_samples,
        )
        return BatchConfig(
            min(-(-sample_count // accumulation_steps), self.max_samples // accumulation_steps),
            accumulation_steps,
        )


class BatchSizeOptimizer:
    """Fits step time to the timed configs, and chooses the next config.

    `overhead_samples` is the latest estimate of the sample count whose cost equals the fixed cost
    of a step.
    """

    def __init__(self, overhead_samples: float) -> None:
        self.overhead_samples = overhead_samples
        self._overhead_grid = overhead_samples * np.exp(_LOG_OVERHEAD_SD * _OVERHEAD_Z_SCORES)
        self._timings_per_config: dict[BatchConfig, deque[float]] = {}
        self._retry_after_steps, self._steps_at_config = _FIRST_RETRY_STEPS, 0

    def record_step_time(self, config: BatchConfig, seconds: float) -> None:
        """Record the duration of one step at `config`."""
        self._steps_at_config = (
            self._steps_at_config + 1
            if config == next(reversed(self._timings_per_config), None)
            else 1
        )
        timings = self._timings_per_config.pop(config, None) or deque(
            maxlen=_MAX_TIMINGS_PER_CONFIG
        )
        timings.append(max(seconds, 1e-9))
        self._timings_per_config[config] = timings
        if len(self._timings_per_config) > _MAX_TIMED_CONFIGS:
            del self._timings_per_config[next(iter(self._timings_per_config))]

    def choose_config(
        self, current: BatchConfig, limits: BatchSizeLimits, noise: GradientNoise, worker_count: int
    ) -> BatchConfig:
        """Return the best config if it beats `current` by `MIN_GOODPUT_GAIN`, else `current`."""
        if len(self._timings_per_config.get(current, ())) < MIN_TIMING_COUNT:
            return current
        candidates = [
            current,
            *{limits.split_step(size) for size in (current.sample_count * _SIZE_FACTORS).tolist()},
        ]
        progress = noise.compute_gain(
            worker_count * np.array([candidate.sample_count for candidate in candidates], float),
            1.0,
        )
        # A larger size with few timings may have been slow only because of transient load.
        trusted_timings = {
            config: timings
            for config, timings in self._timings_per_config.items()
            if config.sample_count <= current.sample_count
            or len(timings) == _MAX_TIMINGS_PER_CONFIG
        }
        if self._steps_at_config >= self._retry_after_steps and len(trusted_timings) < len(
            self._timings_per_config
        ):
            optimistic_goodput = progress / self._predict_relative_times(
                candidates, trusted_timings
            )
            if optimistic_goodput.max() > _MIN_RETRY_GAIN * optimistic_goodput[0]:
                self._timings_per_config, self._retry_after_steps = (
                    trusted_timings,
                    4 * self._retry_after_steps,
                )
        goodput = progress / self._predict_relative_times(candidates, self._timings_per_config)
        best_index = int(goodput.argmax())
        min_gain = MIN_GOODPUT_GAIN + _FIT_ERROR * (self._steps_at_config > _MAX_TIMINGS_PER_CONFIG)
        return candidates[best_index] if goodput[best_index] > min_gain * goodput[0] else current

    def _predict_relative_times(
        self, candidates: list[BatchConfig], timings_per_config: dict[BatchConfig, deque[float]]
    ) -> np.ndarray:
        # Medians, since some steps also include a lease, a checkpoint or an evaluation.
        log_medians = np.log(
            [sorted(timings)[(len(timings) - 1) // 2] for timings in timings_per_config.values()]
        )
        precision = 1 / (
            0.04**2 + 0.2**2 / np.array([len(timings) for timings in timings_per_config.values()])
        )
        errors = log_medians - self._compute_log_relative_times(list(timings_per_config))
        errors -= errors @ precision[:, None] / precision.sum()
        # Student's t: a size may have been timed while the machine was busy with something else.
        negative_log_posterior = (
            2.5 * np.log1p(errors**2 * precision / 4).sum(axis=1)
            + _OVERHEAD_Z_SCORES[:, 0] ** 2 / 2
        )
        posterior = np.exp(negative_log_posterior.min() - negative_log_posterior)
        posterior /= posterior.sum()
        self.overhead_samples = float(np.exp(posterior @ np.log(self._overhead_grid[:, 0])))
        return np.exp(posterior @ self._compute_log_relative_times(candidates))

    def _compute_log_relative_times(self, configs: list[BatchConfig]) -> np.ndarray:
        batch_sizes, accumulation_steps = np.array(configs, float).T
        return np.log1p(accumulation_steps * (_PER_BATCH_COSTS + batch_sizes / self._overhead_grid))
