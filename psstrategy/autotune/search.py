"""The phases of a search: baseline, exploration and confirmation. It starts no process itself."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from psstrategy.autotune.config import TunerConfig
from psstrategy.autotune.confirmation import Confirmation, confirm_best
from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.space import ProcessLimits, build_search_space, list_fallback_configs
from psstrategy.autotune.trial import Trial, TrialRequest
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.autotune.tuners import Tuner, make_tuner
from psstrategy.errors import JobError

_STARTUP_TIMEOUT_SECONDS = 300.0
_MAX_FALLBACK_COUNT = 3


class TrialRunner(Protocol):
    def count_parallel_trials(self, configs: Sequence[TrialConfig]) -> int:
        """Return the length of the longest prefix of `configs` that can run at once, at least 1."""

    def run_trials(self, requests: Sequence[TrialRequest]) -> list[Trial]: ...


@dataclass(frozen=True)
class SearchResult:
    trials: list[Trial]
    """The baseline comes first. Repeated trials are in `confirmation`."""
    target: QualityTarget
    script_profile: ScriptProfile
    confirmation: Confirmation
    space_size: int
    notes: list[str]

    @property
    def best(self) -> TrialConfig:
        return (self.confirmation.best or self.confirmation.baseline).first_trial.config


def run_search(
    tuner_config: TunerConfig,
    limits: ProcessLimits,
    initial_config: TrialConfig,
    runner: TrialRunner,
    print_message: Callable[[str], None] = lambda _: None,
    seed: int = 0,
) -> SearchResult:
    """A search is deterministic given its trials' results, so it resumes by replaying them."""
    options = tuner_config.options
    print_message("measuring the baseline")
    baseline, target, profile, failed_trials = _measure_baseline(
        tuner_config, limits, initial_config, runner
    )
    space, notes = build_search_space(tuner_config, limits, baseline.config, profile)
    if failed_trials:
        notes.append(f"the unchanged command failed, so the baseline is {baseline.config}")
    if not target.is_full_run:
        notes.append(f"only the first {target.sample_count:,.0f} samples of training are compared")
    if not space:
        notes.append("the search space contains only the baseline")
    for note in notes:
        print_message(note)
    timeout_seconds = options.trial_time_limit or 3 * baseline.wall_seconds + 20
    space_size = len(space) + 1
    print_message(
        f"searching {space_size:,} configurations by {target.metric}, with {options.tuner_type}"
    )
    tuner = make_tuner(options.tuner_type, space, target, seed)
    trials = _explore_space(
        tuner, [baseline, *failed_trials], runner, options, target, timeout_seconds
    )
    if any(trial.ranking_cost < baseline.ranking_cost for trial in trials):
        print_message("repeating the best trials, interleaved with the baseline")
    confirmation = confirm_best(
        trials, lambda config: runner.run_trials([TrialRequest(config, timeout_seconds, target)])[0]
    )
    return SearchResult(trials, target, profile, confirmation, space_size, notes)


def _measure_baseline(
    tuner_config: TunerConfig,
    limits: ProcessLimits,
    initial_config: TrialConfig,
    runner: TrialRunner,
) -> tuple[Trial, QualityTarget, ScriptProfile, list[Trial]]:
    """Return the first successful trial, its target and profile, and the failures before it."""
    options = tuner_config.options
    default_timeout_seconds = _STARTUP_TIMEOUT_SECONDS + options.baseline_seconds
    timeout_seconds = options.trial_time_limit or default_timeout_seconds
    fallbacks = list_fallback_configs(tuner_config, limits, initial_config)
    fallbacks = random.Random(0).sample(fallbacks, min(len(fallbacks), _MAX_FALLBACK_COUNT))
    failed_trials: list[Trial] = []
    for config in [initial_config, *fallbacks]:
        [trial] = runner.run_trials([TrialRequest(config, timeout_seconds)])
        if trial.target and trial.script_profile:
            return trial, trial.target, trial.script_profile, failed_trials
        failed_trials.append(trial)
    first_failure = failed_trials[0]
    log_hint = f" (the logs are in {first_failure.directory})" if first_failure.directory else ""
    raise JobError(f"no trial succeeded{log_hint}: {first_failure.cause}")


def _explore_space(
    tuner: Tuner,
    initial_trials: Sequence[Trial],
    runner: TrialRunner,
    options: AutotuningOptions,
    target: QualityTarget,
    timeout_seconds: float,
) -> list[Trial]:
    """Return `initial_trials` followed by the trials of the tuner's proposals."""
    trials = list(initial_trials)
    remaining_count, unimproved_count = options.tuner_num_trials, 0
    while remaining_count and (proposals := tuner.propose_configs(trials)[:remaining_count]):
        parallel_count = runner.count_parallel_trials([proposal.config for proposal in proposals])
        best_cost = min(trial.ranking_cost for trial in trials)
        requests = [
            TrialRequest(config, timeout_seconds, target, best_cost, min_samples_to_target)
            for config, min_samples_to_target in proposals[:parallel_count]
        ]
        for trial in runner.run_trials(requests):
            trials.append(trial)
            remaining_count -= 1
            if trial.ranking_cost < best_cost:
                best_cost, unimproved_count = trial.ranking_cost, 0
            elif trial.throughput:  # A failed trial is no evidence that the search has converged.
                unimproved_count += 1
        if options.tuner_early_stopping and unimproved_count >= options.tuner_early_stopping:
            break
    return trials
