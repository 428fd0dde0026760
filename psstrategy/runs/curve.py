"""Loss as a function of the sample count, which is comparable across modes and job sizes."""

from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from psstrategy.runs.throughput import FloatArray, compute_step_sample_counts
from psstrategy.runs.verdict import TargetArrival, TimeToTarget

# Bounds on the smoothing window, as fractions of the run's samples.
_MIN_WINDOW_FRACTION, _MAX_WINDOW_FRACTION = 0.02, 0.25
# The default target is this far above the final loss: on a plateau, noise decides when the exact
# value is first reached.
_TARGET_MARGIN = 0.01


def select_steps_with_loss(steps: pd.DataFrame) -> pd.DataFrame:
    """Drop the steps for which the script passed no loss. A NaN loss is kept."""
    return steps[steps["has_loss"] != 0] if "has_loss" in steps else steps


class LossCurve:
    """A step function: each step's loss applies to the samples since the previous step."""

    def __init__(self, steps: pd.DataFrame) -> None:
        self.step = steps["step"].to_numpy()
        self.loss, self.samples, self.elapsed = (
            steps[name].to_numpy(float) for name in ("loss", "samples", "elapsed")
        )
        self.step_sample_counts = compute_step_sample_counts(self.samples)
        self.start, self.end = self.samples[0] - self.step_sample_counts[0], self.samples[-1]
        self._knots = np.append(self.start, self.samples)

    @classmethod
    def from_steps(cls, steps: pd.DataFrame) -> Self | None:
        """Return the curve of the finite losses, or None if there are none."""
        is_valid = np.isfinite(steps["loss"]) & steps["samples"].notna()
        curve = cls(steps[is_valid]) if is_valid.any() else None
        return curve if curve and curve.end > curve.start else None

    def compute_window_means(self, starts: ArrayLike, ends: ArrayLike) -> FloatArray:
        """Return the mean loss per sample in each sample range [start, end)."""
        # A prefix sum would lose the precision of a loss that falls by many orders of magnitude.
        suffix_sums = np.append(np.cumsum((self.loss * self.step_sample_counts)[::-1])[::-1], 0)
        starts, ends = np.asarray(starts, dtype=float), np.asarray(ends, dtype=float)
        start_sums, end_sums = (
            np.interp(edge, self._knots, suffix_sums) for edge in (starts, ends)
        )
        return (start_sums - end_sums) / (ends - starts)

    def find_row_indices(self, samples: ArrayLike) -> NDArray[np.intp]:
        return np.minimum(np.searchsorted(self.samples, samples), len(self.samples) - 1)

    def estimate_noise_per_sample(self) -> float:
        """Return the relative standard deviation of a single sample's loss."""
        magnitudes = np.abs(self.loss[1:]) + np.abs(self.loss[:-1])
        if not magnitudes.any():
            return 0.0
        relative_changes = 2 * np.diff(self.loss)[magnitudes > 0] / magnitudes[magnitudes > 0]
        return float(np.sqrt(np.mean(relative_changes**2) / 2 * self.step_sample_counts.mean()))

    def compute_moving_average(self, window: float) -> tuple[FloatArray, FloatArray]:
        """Return the sample count at each step that ends a full `window`, and the mean loss."""
        ends = self.samples[self.samples >= min(self.start + window, self.end)]
        return ends, self.compute_window_means(np.maximum(ends - window, self.start), ends)


def compute_time_to_target(base: LossCurve, test: LossCurve, target: float | None) -> TimeToTarget:
    """If `target` is None, use the higher of the two final losses plus `_TARGET_MARGIN`."""
    sample_count = min(base.end - base.start, test.end - test.start)
    required_window = (
        max(base.estimate_noise_per_sample(), test.estimate_noise_per_sample()) / _TARGET_MARGIN
    ) ** 2
    window = min(
        max(required_window, _MIN_WINDOW_FRACTION * sample_count),
        _MAX_WINDOW_FRACTION * sample_count,
    )
    moving_averages = [(curve, *curve.compute_moving_average(window)) for curve in (base, test)]
    final_loss = max(float(means[-1]) for *_, means in moving_averages)
    loss = final_loss + _TARGET_MARGIN * abs(final_loss) if target is None else target
    arrivals: list[TargetArrival | None] = []
    for curve, ends, means in moving_averages:
        samples_at_target = ends[means <= loss]
        row = curve.find_row_indices(samples_at_target[:1])
        arrivals.append(
            TargetArrival(curve.elapsed[row].item(), int(samples_at_target[0]))
            if len(samples_at_target)
            else None
        )
    return TimeToTarget(loss, *arrivals)
