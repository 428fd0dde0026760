"""The model quality that the baseline reached, which every other trial must match."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.score_target import TIME_TO_PREFIX, ScoreTarget, parse_score
from psstrategy.autotune.trace import TrialTrace
from psstrategy.runs.curve import LossCurve
from psstrategy.runs.metrics import infer_metric_direction

# Losses are averaged over a window of samples that is long enough for this relative noise, and is
# bounded by these fractions of the run.
_WINDOW_NOISE, _MIN_WINDOW_FRACTION, _MAX_WINDOW_FRACTION = 0.01, 0.02, 0.25
# Below this fraction of its first value, a loss that converges to zero is rounding error.
_MIN_RELATIVE_LOSS = 1e-7
_MILESTONE_COUNT = 32


@dataclass(frozen=True)
class QualityTarget:
    metric: str
    sample_count: float
    """The samples that the baseline trained on."""
    is_full_run: bool
    """Whether the baseline ran the whole script. If not, trials stop at `sample_count`."""
    tolerance: float
    logged_metrics: Mapping[str, float]
    loss: float | None = None
    window_samples: float = 0.0
    max_samples_without_loss: float = 0.0
    """The longest tail of a valid run in which no loss is reported."""
    milestone_losses: tuple[float, ...] = ()
    """The running minimum of the baseline's smoothed loss, at equal fractions of its samples."""
    score: ScoreTarget | None = None
    """If set, it replaces `loss` as the target."""

    @property
    def is_time_to_target(self) -> bool:
        return self.metric.startswith(TIME_TO_PREFIX)

    @property
    def measures_quality(self) -> bool:
        return self.loss is not None or self.score is not None

    @classmethod
    def from_baseline(
        cls,
        trace: TrialTrace,
        options: AutotuningOptions,
        is_full_run: bool,
        logged_metrics: Mapping[str, float],
    ) -> Self:
        """Under a score's metric, the baseline must have logged that score."""
        target = cls._from_loss(trace, options, is_full_run, logged_metrics)
        if (spec := parse_score(options.metric)) is None:
            return target
        curve = trace.build_score_curve(spec.name)
        return replace(
            target,
            metric=TIME_TO_PREFIX + spec.name,
            logged_metrics={
                name: value
                for name, value in logged_metrics.items()
                if np.isfinite(value) and name != spec.name
            },
            score=ScoreTarget.from_baseline(spec, curve, target.tolerance),
        )

    @classmethod
    def _from_loss(
        cls,
        trace: TrialTrace,
        options: AutotuningOptions,
        is_full_run: bool,
        logged_metrics: Mapping[str, float],
    ) -> Self:
        curve, tolerance = trace.build_loss_curve(), options.quality_tolerance
        if curve is None:
            metric = options.metric.replace("time_to_loss", "throughput")
            return cls(metric, trace.sample_count, is_full_run, tolerance, {})
        curve_samples = curve.end - curve.start
        window_samples = np.clip(
            (curve.estimate_noise_per_sample() / _WINDOW_NOISE) ** 2,
            _MIN_WINDOW_FRACTION * curve_samples,
            _MAX_WINDOW_FRACTION * curve_samples,
        )
        final_loss = float(curve.compute_window_means(curve.end - window_samples, curve.end))
        loss_margin = max(tolerance * abs(final_loss), _MIN_RELATIVE_LOSS * abs(curve.loss[0]))
        milestones = curve.start + np.linspace(0, curve_samples, _MILESTONE_COUNT + 1)[1:]
        milestone_losses = np.minimum.accumulate(_compute_smoothed_losses(curve, milestones))
        tail_margin = float(window_samples + 2 * curve.step_sample_counts.max())
        return cls(
            options.metric,
            trace.sample_count,
            is_full_run,
            tolerance,
            {name: value for name, value in logged_metrics.items() if np.isfinite(value)},
            loss=final_loss + loss_margin,
            window_samples=float(window_samples),
            max_samples_without_loss=float(tail_margin + trace.sample_count - curve.end),
            milestone_losses=tuple(milestone_losses.tolist()),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            metric=record["metric"],
            sample_count=record["samples"],
            is_full_run=record["whole"],
            tolerance=record["tolerance"],
            logged_metrics=record["logged"],
            loss=record["loss"],
            window_samples=record["window"],
            max_samples_without_loss=record["silence"],
            milestone_losses=tuple(record["milestones"]),
            score=ScoreTarget.from_record(record["score"]) if "score" in record else None,
        )

    def to_record(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "samples": self.sample_count,
            "whole": self.is_full_run,
            "tolerance": self.tolerance,
            "logged": dict(self.logged_metrics),
            "loss": self.loss,
            "window": self.window_samples,
            "silence": self.max_samples_without_loss,
            "milestones": list(self.milestone_losses),
            **({"score": self.score.to_record()} if self.score else {}),
        }

    def find_samples_to_target(self, curve: LossCurve) -> float | None:
        """Return the sample count at which the mean loss first reached the target, or None."""
        if self.loss is None or curve.end - curve.start < self.window_samples:
            return None
        window_ends, mean_losses = curve.compute_moving_average(self.window_samples)
        passing_ends = window_ends[mean_losses <= self.loss]
        return float(passing_ends[0]) if len(passing_ends) else None

    def estimate_samples_to_target(self, curve: LossCurve) -> float:
        """Extrapolate from the fraction of the baseline's run that had the current loss."""
        fractions = np.linspace(0, 1, _MILESTONE_COUNT + 1)[1:]
        current_loss = _compute_smoothed_losses(curve, np.array([curve.end]))[0]
        fraction = np.interp(-current_loss, np.negative(self.milestone_losses), fractions)
        return curve.end / float(fraction)

    def compute_final_loss(self, curve: LossCurve) -> float:
        end = curve.end
        if not self.is_full_run:
            end = min(end, max(self.sample_count, curve.samples[0]))
        return float(curve.compute_window_means(max(end - self.window_samples, curve.start), end))

    def describe_regression(
        self, curve: LossCurve | None, logged_metrics: Mapping[str, float]
    ) -> str:
        """Return why a trial's final model is worse than the baseline's, or an empty string."""
        if self.loss is not None and self.score is None:
            if curve is None:
                return "it reported no finite loss"
            if (final_loss := self.compute_final_loss(curve)) > self.loss:
                return f"final loss {final_loss:.4g} is above the target {self.loss:.4g}"
        for name, baseline_value in self.logged_metrics.items():
            sign = infer_metric_direction(name)
            value = logged_metrics.get(name, baseline_value)
            # The comparison is negated so that NaN counts as a regression.
            if sign and not sign * (value - baseline_value) >= -self.tolerance * abs(
                baseline_value
            ):
                return f"{name} is {value:.4g}, and the baseline's is {baseline_value:.4g}"
        return ""


def _compute_smoothed_losses(curve: LossCurve, ends: np.ndarray) -> np.ndarray:
    """Average over the second half of the samples up to each of `ends`, for low variance."""
    return curve.compute_window_means((curve.start + ends) / 2, ends)
