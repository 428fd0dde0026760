"""Predict the cost of untried configurations from the trials so far.

    time to the target = samples to the target / samples per second

`JobTimeModel` predicts the throughput, and a regression fits its residuals. A second regression
predicts the samples to the target. Both use logarithms, so a `std` of 0.1 means about 10%.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.trial import Trial
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.goodput import JobTimeModel
from psstrategy.goodput.job_cost_model import MODES
from psstrategy.goodput.regression import (
    Effect,
    LinearEffect,
    NoiseEffect,
    Regression,
    SmoothEffect,
)
from psstrategy.goodput.timings import FloatArray

# The value that represents an unbounded staleness.
_UNBOUNDED_PARAMETER = 256


class Posterior(NamedTuple):
    """The mean and standard deviation of a logarithm, for each configuration."""

    mean: FloatArray
    std: FloatArray

    def get_quantiles(self, z_scores: NDArray[np.floating]) -> FloatArray:
        return self.mean + self.std * z_scores


@dataclass(frozen=True)
class _ConfigFeatures:
    """The regressions' inputs, with one element per configuration."""

    mode: NDArray[np.str_]
    log_workers: FloatArray
    log_servers: FloatArray
    log_batch_size: FloatArray
    log_mode_parameter: FloatArray
    waits_for_stragglers: FloatArray
    is_half_precision: FloatArray
    extra_indicators: FloatArray  # One column per value of each extra key.
    noise: FloatArray

    @classmethod
    def from_configs(
        cls, configs: Sequence[TrialConfig], extra_labels: list[str], noise: Sequence[float]
    ) -> Self:
        mode_parameters = [
            _UNBOUNDED_PARAMETER if config.mode_parameter is None else config.mode_parameter + 1
            for config in configs
        ]
        indicators = [
            [label in labels for label in extra_labels]
            for labels in map(_get_extra_labels, configs)
        ]
        return cls(
            mode=np.array([config.mode for config in configs]),
            log_workers=np.log([config.worker_count for config in configs]),
            log_servers=np.log([config.server_count for config in configs]),
            log_batch_size=np.log([config.batch_size or 1 for config in configs]),
            log_mode_parameter=np.log(mode_parameters),
            waits_for_stragglers=np.array(
                [config.waits_for_stragglers for config in configs], float
            ),
            is_half_precision=np.array(
                [config.wire_dtype not in (None, "float32") for config in configs], float
            ),
            extra_indicators=np.array(indicators, float),
            noise=np.broadcast_to(noise, len(configs)),
        )

    @property
    def log_effective_batch_size(self) -> FloatArray:
        """The samples per full-weight update. Sync and geo average over the workers."""
        return self.log_batch_size + self.log_workers * np.isin(self.mode, ["sync", "geo"])

    @property
    def is_geo(self) -> FloatArray:
        return 1.0 * (self.mode == "geo")

    @property
    def log_staleness(self) -> FloatArray:
        return self.log_mode_parameter * (self.mode == "half-async")

    @property
    def log_geo_interval(self) -> FloatArray:
        return self.log_mode_parameter * self.is_geo

    @property
    def geo_interval_samples(self) -> FloatArray:
        """The samples between two geo synchronizations. Zero for a single worker."""
        log_samples = self.log_mode_parameter + self.log_batch_size + self.log_workers
        return self.is_geo * (self.log_workers > 0) * np.exp(log_samples)

    def get_kernel_coordinates(self) -> list[FloatArray]:
        """Return the features scaled so that a distance of 1 is one correlation length."""
        return [
            *(0.7 * (self.mode == mode) for mode in MODES),
            self.log_geo_interval / 6,
            self.log_staleness / 6,
            self.log_workers / 1.5,
            self.log_batch_size / 1.5,
            *self.extra_indicators.T,
        ]


class SurrogateModel:
    """The posteriors for `configs`, given `trials`. `trials[0]` is the baseline."""

    def __init__(
        self, trials: Sequence[Trial], target: QualityTarget, configs: Sequence[TrialConfig]
    ) -> None:
        self._baseline, self._target, self._configs = trials[0], target, configs
        all_configs = [*configs, *(trial.config for trial in trials)]
        self._extra_labels = sorted(set().union(*map(_get_extra_labels, all_configs)))
        self._baseline_features = self._encode_configs([self._baseline.config])
        self.log_throughput = self._fit_throughput([trial for trial in trials if trial.throughput])
        trials_with_loss = [trial for trial in trials if trial.samples_to_target]
        sample_counts = np.minimum(
            [trial.samples_to_target or 0 for trial in trials_with_loss], 4 * target.sample_count
        )
        self.log_samples_to_target = self._fit_sample_count(trials_with_loss, sample_counts)
        # A loss can reach the target and still end above it, so passing has a separate fit.
        lower_bounds = [_estimate_min_samples_to_pass(trial, target) for trial in trials_with_loss]
        self.log_samples_to_pass = self._fit_sample_count(
            trials_with_loss, np.maximum(sample_counts, lower_bounds)
        )

    def _fit_throughput(self, trials: list[Trial]) -> Posterior:
        tried_configs = [trial.config for trial in trials]
        prior = self._predict_prior_log_throughput(trials, [*tried_configs, *self._configs])
        residuals = np.log([trial.throughput or 1 for trial in trials]) - prior[: len(trials)]
        observation = self._baseline.observation
        # A 16-bit wire dtype saves time on a network, and costs time in shared memory.
        is_multi_host = observation is not None and observation.nodes > 1
        half_precision_prior = (0.1, 0.15) if is_multi_host else (-0.05, 0.06)
        baseline_log_batch_size = self._baseline_features.log_batch_size[0]
        effects: list[Effect[_ConfigFeatures]] = [
            LinearEffect("y", lambda x: x.log_workers, 0, 0.1),
            LinearEffect("y", lambda x: x.log_servers, 0, 0.08),
            LinearEffect("y", lambda x: x.log_batch_size - baseline_log_batch_size, 0, 0.1),
            LinearEffect("y", lambda x: x.waits_for_stragglers, 0, 0.08),
            LinearEffect(
                "y", lambda x: x.waits_for_stragglers * (x.log_staleness - 2) / 2, 0, 0.03
            ),
            LinearEffect("y", lambda x: x.is_half_precision, *half_precision_prior),
        ]
        posterior = self._fit_regression(effects, tried_configs, residuals, [0.05])
        return Posterior(posterior.mean + prior[len(trials) :], posterior.std)

    def _predict_prior_log_throughput(
        self, trials: list[Trial], configs: Sequence[TrialConfig]
    ) -> FloatArray:
        """Return the log of the samples per second, up to an additive constant."""
        worker_counts = np.array([config.worker_count for config in configs])
        observations = [
            trial.observation
            for trial in trials
            if trial.observation and trial.config.wire_dtype == self._baseline.config.wire_dtype
        ]
        if not observations:
            return 0.5 * np.log(worker_counts)
        reference = observations[0]
        accumulation_steps = 1 if reference.mode == "geo" else reference.fold
        throughput = JobTimeModel.fit(observations).throughput(
            workers=worker_counts,
            servers=[config.server_count for config in configs],
            batch_size=[config.batch_size or reference.batch_size for config in configs],
            mode=[config.mode for config in configs],
            fold=[
                (config.mode_parameter or 1) if config.mode == "geo" else accumulation_steps
                for config in configs
            ],
        )
        slowdowns = [trial.straggler_slowdown for trial in trials if trial.config.worker_count > 1]
        waits_for_stragglers = np.array([config.waits_for_stragglers for config in configs])
        return np.log(throughput) - waits_for_stragglers * np.log(np.median(slowdowns or [1]))

    def _fit_sample_count(self, trials: list[Trial], sample_counts: FloatArray) -> Posterior:
        if not trials:
            return Posterior(np.full(len(self._configs), -np.inf), np.zeros(len(self._configs)))
        baseline_log_size = self._baseline_features.log_effective_batch_size[0]
        target_samples = self._target.sample_count
        effects: list[Effect[_ConfigFeatures]] = [
            # At a fixed learning rate, the slope is 0 below the critical batch size and 1 above.
            LinearEffect("y", lambda x: x.log_effective_batch_size - baseline_log_size, 0.5, 0.3),
            SmoothEffect("y", lambda x: [x.log_effective_batch_size / 2], 0.12),
            LinearEffect(
                "y", lambda x: x.log_workers * np.isin(x.mode, ["async", "half-async"]), 0.03, 0.1
            ),
            LinearEffect("y", lambda x: x.log_workers * x.log_staleness, 0.005, 0.02),
            LinearEffect(
                "y", lambda x: np.sqrt(x.log_workers) * (x.log_geo_interval - x.is_geo), 0.02, 0.06
            ),
            # The other workers' updates arrive about one geo interval late.
            LinearEffect(
                "y", lambda x: np.log1p(x.geo_interval_samples / target_samples), 1.0, 0.6
            ),
            # Each geo worker has separate optimizer state, which can help or harm convergence.
            LinearEffect("y", lambda x: np.sqrt(x.log_workers) * x.is_geo, -0.1, 0.35),
            LinearEffect("y", lambda x: x.is_half_precision, 0.01, 0.03),
        ]
        # The sample count of a trial without a cost is an extrapolation.
        noise = [0.03 if trial.cost else 0.15 for trial in trials]
        tried_configs = [trial.config for trial in trials]
        return self._fit_regression(effects, tried_configs, np.log(sample_counts), noise)

    def _fit_regression(
        self,
        effects: list[Effect[_ConfigFeatures]],
        tried_configs: Sequence[TrialConfig],
        observed: FloatArray,
        noise: Sequence[float],
    ) -> Posterior:
        effects = [
            *effects,
            LinearEffect("y", lambda _: 1.0, observed[0], 1.0),
            *map(_make_extra_value_effect, range(len(self._extra_labels))),
            *map(_make_mode_effect, MODES),
            SmoothEffect("y", _ConfigFeatures.get_kernel_coordinates, 0.05),
            NoiseEffect("y", 1.0, lambda x: x.noise),
        ]
        features = self._encode_configs(tried_configs, noise)
        regression = Regression(lambda quantities, _: quantities["y"], effects, features, observed)
        query, query_count = self._encode_configs(self._configs), len(self._configs)
        return Posterior(
            regression.predict_mean(query, query_count),
            regression.predict_uncertainty(query, query_count)[0],
        )

    def _encode_configs(
        self, configs: Sequence[TrialConfig], noise: Sequence[float] = (0.0,)
    ) -> _ConfigFeatures:
        return _ConfigFeatures.from_configs(configs, self._extra_labels, noise)


def _estimate_min_samples_to_pass(trial: Trial, target: QualityTarget) -> float:
    """A loss slightly above the target penalizes similar configurations less than a large one."""
    if trial.state != "worse":
        return 0.0
    severity = 1.0
    has_loss_target = target.tolerance and not target.score
    if has_loss_target and trial.loss and target.loss and trial.loss > target.loss:
        severity = min((trial.loss - target.loss) / abs(target.tolerance * target.loss), 1.0)
    return (1 + 0.3 * severity) * target.sample_count


def _get_extra_labels(config: TrialConfig) -> set[str]:
    return set(map(json.dumps, config.extra_values.items()))


def _make_extra_value_effect(column: int) -> LinearEffect[_ConfigFeatures]:
    return LinearEffect("y", lambda x: x.extra_indicators[:, column], 0, 0.3)


def _make_mode_effect(mode: str) -> LinearEffect[_ConfigFeatures]:
    return LinearEffect("y", lambda x: x.mode == mode, 0, 0.05)
