"""The loss check for runs whose steps do not correspond, paired by windows of samples.

Only a higher loss counts as an error, so a better window never offsets a worse one.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from psstrategy.runs.checks.loss_by_step import (
    SPIKE_FACTOR,
    check_losses_finite,
    make_loss_verdict,
)
from psstrategy.runs.checks.relative_error import compute_relative_error
from psstrategy.runs.curve import LossCurve
from psstrategy.runs.throughput import FloatArray
from psstrategy.runs.verdict import Verdict, VerdictStatus

_MIN_WINDOWS, _MAX_WINDOWS = 4, 20
_TAIL_FRACTION = 0.25
# Reruns reach different models because the order of updates or of the data differs. The limit is
# multiplied by these factors for the whole run and for its tail, where reruns differ most.
_MEAN_LIMIT_FACTOR, _TAIL_LIMIT_FACTOR = 1.5, 2
# A single batch is far noisier than a window, so its spike threshold is a multiple of the loss.
_STEP_SPIKE_FACTOR = 5
# Where the loss falls by this factor between the halves of a window, a lag of a few steps between
# async reruns is an error of many percent. Only the lag is checked in such a window.
_STEEP_DROP_FACTOR = 3
_MAX_LAG_STEPS, _MAX_LAG_FRACTION = 4, 0.15


def check_loss_by_samples(
    base_steps: pd.DataFrame, test_steps: pd.DataFrame, error_rate: float, end: float
) -> Verdict:
    """Check the samples up to `end`. The caller has verified that the test run reached it."""
    for side, steps in [("test", test_steps), ("base", base_steps[base_steps["samples"] <= end])]:
        if (verdict := check_losses_finite(side, steps)) is not None:
            return verdict
    base, test = LossCurve.from_steps(base_steps), LossCurve.from_steps(test_steps)
    if base is None or test is None:
        return make_loss_verdict(
            "no step has both a loss and samples", status=VerdictStatus.UNKNOWN
        )
    start, end = max(base.start, test.start), min(base.end, test.end, end)
    if end <= start:
        return make_loss_verdict(
            "the runs have losses for no samples in common", status=VerdictStatus.UNKNOWN
        )

    # Use the most windows that keep the noise of each below half the limit.
    noise = float(np.hypot(base.estimate_noise_per_sample(), test.estimate_noise_per_sample()))
    max_window_count = (end - start) * (error_rate / 2 / noise) ** 2 if noise else _MAX_WINDOWS
    window_count = int(np.clip(max_window_count, _MIN_WINDOWS, _MAX_WINDOWS))
    edges = np.linspace(start, end, window_count + 1)
    errors, is_exempt = _compute_window_errors(base, test, edges)
    mean_excess = float(np.maximum(errors[~is_exempt], 0).sum() / max((~is_exempt).sum(), 1))
    worst_window = int(np.where(is_exempt, -np.inf, errors).argmax())
    worst_step = int(
        test.step[test.find_row_indices(edges[worst_window : worst_window + 2].mean())]
    )

    tail_samples = _TAIL_FRACTION * (end - start)
    base_tail_loss, test_tail_loss = (
        float(curve.compute_window_means(end - tail_samples, end)) for curve in (base, test)
    )
    (tail_error,), (is_tail_exempt,) = _compute_window_errors(
        base, test, np.array([end - tail_samples, end])
    )
    tail_noise = float(noise / np.sqrt(tail_samples))

    limit, violations = _MEAN_LIMIT_FACTOR * error_rate, []
    tail_limit = _TAIL_LIMIT_FACTOR * error_rate
    exceeds_tail_limit = tail_error > tail_limit and not is_tail_exempt
    if exceeds_tail_limit and tail_error > 2 * tail_noise:
        violations.append(f"the last quarter exceeds its limit of {tail_limit:.2%}")
    if errors[worst_window] > SPIKE_FACTOR * error_rate and not is_exempt[worst_window]:
        violations.append(f"the worst window exceeds its limit of {SPIKE_FACTOR * error_rate:.2%}")
    if (spike_row := _find_spike_row(base, test, edges, error_rate)) is not None:
        violations.append(
            f"the loss spikes to {test.loss[spike_row]:.6g} at step {test.step[spike_row]}"
        )
    verdict = Verdict(
        "loss",
        VerdictStatus.from_passed(mean_excess <= limit and not violations),
        f"{mean_excess:.2%} higher over {window_count} windows of "
        f"{(end - start) / window_count:,.0f} samples (limit {limit:.2%} for reruns); "
        f"worst {errors[worst_window]:+.2%} near step {worst_step}; last quarter "
        f"{test_tail_loss:.5g} against {base_tail_loss:.5g} ({tail_error:+.2%})",
        base=base_tail_loss,
        test=test_tail_loss,
        error=mean_excess,
        limit=limit,
        noise=tail_noise,
        worst_error=float(errors[worst_window]),
        worst_step=worst_step if spike_row is None else int(test.step[spike_row]),
        notes=violations,
    )
    if verdict and exceeds_tail_limit:
        verdict.status = VerdictStatus.UNKNOWN
        verdict.notes.append(
            f"cannot compare: the last quarter exceeds its limit of {tail_limit:.2%}, "
            "but batch noise could explain that"
        )
    if is_exempt.any():
        verdict.notes.append(
            f"in {is_exempt.sum()} of the windows the loss falls steeply, so only the lag is "
            f"checked: it is under {_MAX_LAG_FRACTION:.0%} of the samples "
            f"plus {_MAX_LAG_STEPS} steps"
        )
    if tail_noise > error_rate:
        verdict.notes.append(f"batch noise is {tail_noise:.1%} here: longer runs reduce it")
    return verdict


def _compute_window_errors(
    base: LossCurve, test: LossCurve, edges: FloatArray
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return each window's relative error, and whether a small lag in a steep drop explains it."""
    starts, ends, middles = edges[:-1], edges[1:], (edges[:-1] + edges[1:]) / 2
    second_half_losses, test_losses = (
        base.compute_window_means(middles, ends),
        test.compute_window_means(starts, ends),
    )
    is_steep = (second_half_losses > 0) & (
        base.compute_window_means(starts, middles) > _STEEP_DROP_FACTOR * second_half_losses
    )
    lagged_edges = (
        edges
        - _MAX_LAG_FRACTION * (edges - base.start)
        - _MAX_LAG_STEPS * base.step_sample_counts.mean()
    )
    # Before its start, the base curve is extended with its first loss.
    fraction_before_start = np.diff(np.minimum(lagged_edges, base.start)) / np.diff(lagged_edges)
    lagged_base_losses = (
        base.compute_window_means(lagged_edges[:-1], lagged_edges[1:])
        + fraction_before_start * base.loss[0]
    )
    return compute_relative_error(
        base.compute_window_means(starts, ends), test_losses
    ), is_steep & (test_losses <= lagged_base_losses)


def _find_spike_row(
    base: LossCurve, test: LossCurve, edges: FloatArray, error_rate: float
) -> int | None:
    """Return the row of a test loss far above every base loss in its own and adjacent windows."""
    base_rows, test_rows = base.find_row_indices(edges), test.find_row_indices(edges)
    for window in range(len(edges) - 1):
        first_row, last_row = base_rows[np.clip([window - 1, window + 2], 0, len(edges) - 1)]
        max_base_loss = np.abs(base.loss[first_row : last_row + 1]).max()
        row = test_rows[window] + test.loss[test_rows[window] : test_rows[window + 1] + 1].argmax()
        # The loss of a smaller batch has a larger variance, so its threshold is higher.
        noise_factor = np.sqrt(
            max(base.step_sample_counts.mean() / max(test.step_sample_counts[row], 1), 1)
        )
        if (
            test.loss[row]
            > max_base_loss * max(_STEP_SPIKE_FACTOR, 1 + SPIKE_FACTOR * error_rate) * noise_factor
        ):
            return int(row)
    return None
