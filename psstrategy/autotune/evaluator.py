"""Decide when a trial can stop, and compute its result. This module starts no process."""

import math
from collections.abc import Mapping
from dataclasses import replace

from psstrategy.advice import SteadyInterval
from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.score_target import TIME_TO_PREFIX, parse_score
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.trace import TrialTrace
from psstrategy.autotune.trial import COST_NOISE_MARGIN, Trial, TrialRequest, TrialState
from psstrategy.autotune.trial_config import format_strategy
from psstrategy.runs.curve import LossCurve
from psstrategy.strategy import Strategy

# The factor by which the sample count must grow between two evaluations.
_EVALUATION_GROWTH = 1.02
_MIN_SECONDS_BEFORE_PRUNING = 0.5
_MIN_STEPS_BEFORE_PRUNING = 10


class TrialEvaluator:
    """After each poll, add the steps to `trace` and call `should_stop`. Then call `make_result`."""

    def __init__(self, request: TrialRequest, options: AutotuningOptions) -> None:
        self.trace = TrialTrace(request.config, options.start_profile_step)
        self._request, self._options = request, options
        self._stop_state: TrialState | None = None
        self._evaluated_sample_count = 0.0

    def should_stop(self) -> bool:
        # An evaluation takes time linear in the steps, and competes with the trial for the cores.
        is_due = self.trace.sample_count > _EVALUATION_GROWTH * self._evaluated_sample_count
        if is_due and self._stop_state is None:
            target, self._evaluated_sample_count = self._request.target, self.trace.sample_count
            self._stop_state = self._check_candidate(target) if target else self._check_baseline()
        return self._stop_state is not None

    def make_result(
        self, logged_metrics: Mapping[str, float], steady_interval: SteadyInterval | None
    ) -> Trial:
        """Evaluate a trial that finished, or that was stopped because of `should_stop`."""
        trace, curve, target = self.trace, self.trace.build_loss_curve(), self._request.target
        trial = Trial(
            self._request.config,
            "passed",
            sample_count=trace.sample_count,
            logged_metrics=logged_metrics,
        )
        if not trace.sample_count:
            return replace(trial, state="failed", cause="the script pushed no gradient")
        if trace.has_infinite_loss:
            return replace(trial, state="worse", cause="the loss became infinite")
        if target is None:
            if name := self._find_missing_score():
                cause = (
                    f"metric is {self._options.metric}, but the script passed no finite {name} to "
                    f"job.log after its first step; it logged {sorted(logged_metrics)}"
                )
                return replace(trial, state="failed", cause=cause)
            is_full_run = self._stop_state is None
            target = QualityTarget.from_baseline(trace, self._options, is_full_run, logged_metrics)
            trial = self._add_baseline_fields(trial, target)
        throughput = trace.compute_throughput()
        trial = replace(
            trial,
            throughput=throughput,
            latency=trace.samples_per_round / throughput,
            cost=self._compute_cost(target, curve),
        )
        if curve and target.loss is not None:
            trial = replace(
                trial,
                samples_to_target=target.find_samples_to_target(curve)
                or target.estimate_samples_to_target(curve),
                loss=target.compute_final_loss(curve),
            )
        if score := target.score:
            score_curve = trace.build_score_curve(score.name)
            trial = replace(
                trial,
                samples_to_target=score.find_samples_to_target(score_curve)
                or score.estimate_samples_to_target(score_curve),
            )
        if self._stop_state == "pruned" and trial.cost is None:
            trial = replace(trial, state="pruned", cause="too slow to be the best")
        elif self._stop_state in ("pruned", "behind"):
            trial = replace(trial, state="behind")
        elif cause := self._describe_regression(target, curve, trial):
            trial = replace(trial, state="worse", cause=cause)
        return _add_observation(trial, steady_interval) if steady_interval else trial

    def _check_baseline(self) -> TrialState | None:
        """Return the state in which the baseline stops now, or None to continue."""
        trace, options = self.trace, self._options
        # Slower trials must fit in the same timeout.
        max_seconds = min(options.baseline_seconds, self._request.timeout_seconds / 3)
        is_done = trace.compute_seconds() >= max_seconds
        if not is_done and trace.sample_count >= self._get_profile_end_samples():
            # The other metrics have their measurement now, but still need the final loss.
            is_done = options.metric.startswith(TIME_TO_PREFIX) or trace.build_loss_curve() is None
        return "passed" if is_done and not self._find_missing_score() else None

    def _find_missing_score(self) -> str:
        """Return the name of the metric's score, unless its latest value is finite."""
        if (spec := parse_score(self._options.metric)) is None:
            return ""
        values = self.trace.build_score_curve(spec.name).values
        return "" if len(values) and math.isfinite(values[-1]) else spec.name

    def _check_candidate(self, target: QualityTarget) -> TrialState | None:
        """Return the state in which the trial stops now, or None to continue."""
        trace, best_cost = self.trace, self._request.best_cost
        has_all_samples = not target.is_full_run and trace.sample_count >= target.sample_count
        # The evaluation that follows the baseline's last sample may still be running.
        has_all_samples &= not (target.score and trace.sample_count == target.sample_count)
        if trace.has_infinite_loss or has_all_samples:
            return "passed"  # `make_result` checks the quality.
        uses_loss = target.metric == "time_to_loss"
        cost = self._compute_cost(target, trace.build_loss_curve() if uses_loss else None) or 0.0
        is_cost_final = (
            target.is_time_to_target or trace.sample_count >= self._get_profile_end_samples()
        )
        if cost > best_cost and is_cost_final:
            return "behind"
        min_samples = self._request.min_samples_to_target
        if (
            min_samples is None
            or trace.sample_count < trace.get_samples_at_step(_MIN_STEPS_BEFORE_PRUNING)
            or trace.compute_seconds() < _MIN_SECONDS_BEFORE_PRUNING
        ):
            return None
        min_cost = cost or max(min_samples, trace.sample_count) / trace.compute_throughput()
        return "pruned" if min_cost > COST_NOISE_MARGIN * best_cost else None

    def _get_profile_end_samples(self) -> float:
        step = self._options.end_profile_step
        return self.trace.get_samples_at_step(step) if step else math.inf

    def _compute_cost(self, target: QualityTarget, curve: LossCurve | None) -> float | None:
        trace = self.trace
        if target.is_time_to_target:
            if score := target.score:
                samples_to_target = score.find_samples_to_target(
                    trace.build_score_curve(score.name)
                )
            else:
                samples_to_target = target.find_samples_to_target(curve) if curve else None
            return trace.compute_seconds(samples_to_target) if samples_to_target else None
        sample_count = trace.samples_per_round if target.metric == "latency" else 1
        return sample_count / trace.compute_throughput(self._get_profile_end_samples())

    def _describe_regression(
        self, target: QualityTarget, curve: LossCurve | None, trial: Trial
    ) -> str:
        if trial.target is not None:  # The baseline defines the target.
            return ""
        # NaN is recorded as a missing loss, so a diverged run ends with steps that have none.
        if (
            curve
            and target.loss is not None
            and self.trace.sample_count - curve.end > target.max_samples_without_loss
        ):
            return "the loss became NaN"
        score = target.score
        regression = (
            score and score.describe_regression(self.trace.build_score_curve(score.name))
        ) or target.describe_regression(curve, trial.logged_metrics)
        return regression or ("it ended before it could be timed" if trial.cost is None else "")

    def _add_baseline_fields(self, trial: Trial, target: QualityTarget) -> Trial:
        """Add the target and the script's profile, and fill the config with the script's values."""
        trace = self.trace
        strategy = Strategy.from_dict(trace.strategy or {"mode": trial.config.mode})
        reported_batch_size = trace.batch_size if trace.uses_job_batches else None
        config = replace(
            trial.config,
            strategy=format_strategy(strategy),
            wire_dtype=strategy.get_build_strategy().wire_dtype,
            batch_size=trial.config.batch_size or reported_batch_size,
        )
        profile = ScriptProfile(
            strategy.to_dict(),
            config.batch_size,
            trace.uses_job_batches,
            reports_loss=target.measures_quality,
        )
        return replace(trial, config=config, target=target, script_profile=profile)


def _add_observation(trial: Trial, interval: SteadyInterval) -> Trial:
    """`JobTimeModel` assumes equally fast workers, so the straggler delay is stored separately."""
    phase_seconds = interval.phase_seconds
    local_seconds = (phase_seconds["data"] + phase_seconds["compute"]).clip(lower=1e-7)
    mean_local_seconds = float(1 / (1 / local_seconds).mean())  # The harmonic mean.
    straggler_seconds = float(local_seconds.max()) - mean_local_seconds
    step_seconds = max(
        interval.observation.step - straggler_seconds * trial.config.waits_for_stragglers,
        mean_local_seconds,
    )
    return replace(
        trial,
        observation=replace(interval.observation, step=step_seconds, local=mean_local_seconds),
        straggler_slowdown=1 + straggler_seconds / step_seconds,
    )
