"""The value of a logged score, such as auc, that the metric `time_to_NAME` times."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from psstrategy.runs.metrics import MetricSpec

TIME_TO_PREFIX = "time_to_"
BUILT_IN_METRICS = ("time_to_loss", "throughput", "latency")


def parse_score(metric: str) -> MetricSpec | None:
    """Return None for a built-in metric. Raises ValueError if the direction is unknown."""
    if metric in BUILT_IN_METRICS:
        return None
    return MetricSpec.parse(metric.removeprefix(TIME_TO_PREFIX))


class ScoreCurve(NamedTuple):
    """One entry for each evaluation, with the samples that the job had trained by then."""

    sample_counts: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class ScoreTarget:
    name: str
    direction: int
    value: float
    baseline_sample_counts: tuple[float, ...]
    baseline_values: tuple[float, ...]
    """The best so far, at each of `baseline_sample_counts`."""

    @classmethod
    def from_baseline(cls, spec: MetricSpec, curve: ScoreCurve, tolerance: float) -> Self:
        final_value, sign = float(curve.values[-1]), spec.direction
        best_values = sign * np.maximum.accumulate(np.nan_to_num(sign * curve.values, nan=-1e30))
        return cls(
            spec.name,
            sign,
            final_value - sign * tolerance * abs(final_value),
            tuple(curve.sample_counts.tolist()),
            tuple(best_values.tolist()),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        baseline = tuple(record["baseline_samples"]), tuple(record["baseline_values"])
        return cls(record["name"], record["direction"], record["value"], *baseline)

    def to_record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "direction": self.direction,
            "value": self.value,
            "baseline_samples": list(self.baseline_sample_counts),
            "baseline_values": list(self.baseline_values),
        }

    def find_samples_to_target(self, curve: ScoreCurve) -> float | None:
        """Return the sample count of the first evaluation that reached the target, or None."""
        passing_counts = curve.sample_counts[self._is_reached(curve.values)]
        return float(passing_counts[0]) if len(passing_counts) else None

    def estimate_samples_to_target(self, curve: ScoreCurve) -> float | None:
        """Extrapolate from the fraction of the baseline's run that had the latest score."""
        if not len(curve.values) or not np.isfinite(curve.values[-1]):
            return None
        baseline_count = np.interp(
            self.direction * curve.values[-1],
            np.multiply(self.direction, self.baseline_values),
            self.baseline_sample_counts,
        )
        return float(curve.sample_counts[-1] * self.baseline_sample_counts[-1] / baseline_count)

    def describe_regression(self, curve: ScoreCurve) -> str:
        if not len(curve.values):
            return f"it logged no {self.name}"
        if self._is_reached(final_value := curve.values[-1]):
            return ""
        return f"final {self.name} {final_value:.4g} misses the target {self.value:.4g}"

    def _is_reached(self, values: np.ndarray) -> np.ndarray:
        return self.direction * (values - self.value) >= 0
