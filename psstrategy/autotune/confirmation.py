"""Repeat the best trials, interleaved with the baseline, before choosing one.

A candidate was selected for its low cost, so its first measurement is biased. Only the repeats are
compared with the baseline.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import stdtrit

from psstrategy.autotune.trial import COST_NOISE_MARGIN, Trial
from psstrategy.autotune.trial_config import TrialConfig

_MAX_GROUP_SIZE = 2
_MAX_ROUND_COUNT = 4
_CONFIDENCE = 0.99  # One-sided, and strict because the test is repeated after every round.
_MIN_LOG_GAIN = math.log(1.03)
_MIN_FIRST_ROUND_LOG_GAIN = math.log(1.5)
# A prior on the noise, because two runs may agree by chance.
_PRIOR_NOISE, _PRIOR_DEGREES_OF_FREEDOM = 0.05, 2


@dataclass
class Candidate:
    """All trials of one configuration."""

    first_trial: Trial
    repeats: list[Trial] = field(default_factory=list)

    @property
    def trials(self) -> list[Trial]:
        return [self.first_trial, *self.repeats]

    @property
    def log_costs(self) -> list[float]:
        return [math.log(trial.cost) for trial in self.trials if trial.cost]

    @property
    def mean_cost(self) -> float:
        """The geometric mean."""
        return math.exp(np.mean(self.log_costs))

    @property
    def failed_repeat(self) -> Trial | None:
        return next((trial for trial in self.repeats if trial.state != "passed"), None)


@dataclass(frozen=True)
class Confirmation:
    baseline: Candidate
    candidates: list[Candidate]
    """The candidates that were repeated."""
    best: Candidate | None
    """None if no candidate is significantly faster than the baseline."""
    noise: float
    """The standard deviation of a log cost."""


def confirm_best(
    trials: Sequence[Trial], run_trial: Callable[[TrialConfig], Trial]
) -> Confirmation:
    """`trials[0]` is the baseline. `run_trial` trains a configuration to the end, in isolation."""
    baseline = Candidate(trials[0])
    ranked_trials = sorted(trials[1:], key=lambda trial: trial.ranking_cost)
    queue = [Candidate(trial) for trial in ranked_trials if trial.ranking_cost < baseline.mean_cost]
    repeated: list[Candidate] = []
    best = None
    # The next group is compared only if every candidate so far failed or missed the target.
    while queue and all(candidate.failed_repeat for candidate in repeated):
        max_cost = COST_NOISE_MARGIN * queue[0].mean_cost
        group = [
            candidate for candidate in queue[:_MAX_GROUP_SIZE] if candidate.mean_cost <= max_cost
        ]
        queue, repeated = queue[len(group) :], repeated + group
        best = _run_comparison_rounds(baseline, group, run_trial)
    return Confirmation(baseline, repeated, best, _estimate_noise([baseline, *repeated])[0])


def _run_comparison_rounds(
    baseline: Candidate, group: list[Candidate], run_trial: Callable[[TrialConfig], Trial]
) -> Candidate | None:
    for round_count in range(1, _MAX_ROUND_COUNT + 1):
        order = [group[0], baseline, *group[1:]]
        for candidate in order if round_count % 2 else order[::-1]:
            candidate.repeats.append(run_trial(candidate.first_trial.config))
        if not (group := [candidate for candidate in group if not candidate.failed_repeat]):
            return None
        best = min(group, key=lambda candidate: candidate.mean_cost)
        log_gain = np.mean(baseline.log_costs) - np.mean(best.log_costs[1:])
        noise, degrees_of_freedom = _estimate_noise([baseline, *group])
        standard_error = noise * math.sqrt(1 / len(baseline.log_costs) + 1 / round_count)
        significant_log_gain = stdtrit(degrees_of_freedom, _CONFIDENCE) * standard_error
        min_log_gain = _MIN_FIRST_ROUND_LOG_GAIN if round_count == 1 else _MIN_LOG_GAIN
        if log_gain > max(significant_log_gain, min_log_gain):
            return best
        if round_count > 1:
            if log_gain < _MIN_LOG_GAIN:
                return None
            group = [best]
    return None


def _estimate_noise(candidates: list[Candidate]) -> tuple[float, int]:
    """Return the pooled standard deviation of a log cost, and its degrees of freedom."""
    samples = [candidate.log_costs for candidate in candidates]
    sum_of_squares = sum(np.var(sample) * len(sample) for sample in samples)
    sum_of_squares += _PRIOR_DEGREES_OF_FREEDOM * _PRIOR_NOISE**2
    degrees_of_freedom = sum(len(sample) - 1 for sample in samples) + _PRIOR_DEGREES_OF_FREEDOM
    return math.sqrt(sum_of_squares / degrees_of_freedom), degrees_of_freedom
