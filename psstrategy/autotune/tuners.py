"""The algorithms that choose the next trials, one per `tuner_type`."""

import random
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.surrogate import SurrogateModel
from psstrategy.autotune.trial import Trial
from psstrategy.autotune.trial_config import TrialConfig

_MONTE_CARLO_SAMPLE_COUNT = 256
_MIN_EXPECTED_IMPROVEMENT = 0.001  # As a fraction of the best cost.
_MIN_TRIAL_COUNT = 3


class TrialProposal(NamedTuple):
    config: TrialConfig
    min_samples_to_target: float | None = None
    """As in `TrialRequest`."""


class Tuner(Protocol):
    def propose_configs(self, trials: Sequence[Trial]) -> list[TrialProposal]:
        """Return the configurations still to try, best first. `trials[0]` is the baseline."""


class SequentialTuner:
    def __init__(self, space: Sequence[TrialConfig]) -> None:
        self._space = space

    def propose_configs(self, trials: Sequence[Trial]) -> list[TrialProposal]:
        return [TrialProposal(config) for config in _list_untried_configs(self._space, trials)]


class ModelBasedTuner:
    """Proposes the configurations whose expected improvement is above a threshold."""

    def __init__(self, space: Sequence[TrialConfig], target: QualityTarget, seed: int) -> None:
        self._space, self._target = space, target
        # Antithetic pairs reduce the variance of the estimate.
        shape = (2, _MONTE_CARLO_SAMPLE_COUNT // 2, 1)
        draws = np.random.default_rng(seed).standard_normal(shape, np.float32)
        self._throughput_draws, self._sample_count_draws = np.concatenate([draws, -draws], axis=1)

    def propose_configs(self, trials: Sequence[Trial]) -> list[TrialProposal]:
        if not (configs := _list_untried_configs(self._space, trials)):
            return []
        model = SurrogateModel(trials, self._target, configs)
        best_cost = min(trial.ranking_cost for trial in trials)
        improvements = self._estimate_improvements(model, configs, best_cost)
        improvements *= _estimate_success_probabilities(configs, trials)
        log_samples = model.log_samples_to_target
        min_samples = np.exp(log_samples.mean - 1.5 * log_samples.std)
        proposal_count = max(
            np.sum(improvements >= _MIN_EXPECTED_IMPROVEMENT), _MIN_TRIAL_COUNT + 1 - len(trials)
        )
        indices = np.argsort(-improvements, kind="stable")[:proposal_count]
        return [TrialProposal(configs[index], float(min_samples[index])) for index in indices]

    def _estimate_improvements(
        self, model: SurrogateModel, configs: Sequence[TrialConfig], best_cost: float
    ) -> np.ndarray:
        """Return the expected fraction of `best_cost` that each configuration saves."""
        log_throughput = model.log_throughput.get_quantiles(self._throughput_draws)
        if self._target.is_time_to_target:
            log_samples = model.log_samples_to_target.get_quantiles(self._sample_count_draws)
        elif self._target.metric == "latency":
            log_samples = np.log(
                [config.worker_count * (config.batch_size or 1) for config in configs]
            )
        else:
            log_samples = np.zeros(len(configs))
        log_cost_ratio = log_samples - log_throughput - np.log(best_cost)
        log_samples_to_pass = model.log_samples_to_pass.get_quantiles(self._sample_count_draws)
        meets_target = log_samples_to_pass <= np.log(self._target.sample_count)
        return (-np.expm1(np.minimum(log_cost_ratio, 0)) * meets_target).mean(axis=0)


def make_tuner(
    tuner_type: str, space: Sequence[TrialConfig], target: QualityTarget, seed: int
) -> Tuner:
    if tuner_type == "model_based":
        return ModelBasedTuner(space, target, seed)
    if tuner_type == "random":
        space = random.Random(seed).sample(space, len(space))
    return SequentialTuner(space)


def _list_untried_configs(
    space: Sequence[TrialConfig], trials: Sequence[Trial]
) -> list[TrialConfig]:
    tried_configs = {trial.config for trial in trials}
    return [config for config in space if config not in tried_configs]


def _estimate_success_probabilities(
    configs: Sequence[TrialConfig], trials: Sequence[Trial]
) -> np.ndarray:
    """A value that occurs only in failed trials is probably the cause of their failure."""

    def get_values(config: TrialConfig) -> set[str]:
        return set(map(str, config.to_config_values().items()))

    valid_values = set().union(*(get_values(trial.config) for trial in trials if trial.throughput))
    probabilities = np.ones(len(configs))
    for trial in trials:
        if not trial.throughput and (suspect_values := get_values(trial.config) - valid_values):
            overlaps = np.array([len(get_values(config) & suspect_values) for config in configs])
            probabilities *= 1 - 0.9 * (overlaps / len(suspect_values))
    return probabilities
