"""The loss check for runs that train on the same batches, paired by step number."""

import numpy as np
import pandas as pd

from psstrategy.runs.checks.relative_error import compute_relative_error
from psstrategy.runs.verdict import Verdict, VerdictStatus

# A single step or window fails the check if its error exceeds the limit by this factor.
SPIKE_FACTOR = 10
_MIN_SHARED_STEPS = 3


def make_loss_verdict(
    message: str, step: float | None = None, status: VerdictStatus = VerdictStatus.FAIL
) -> Verdict:
    return Verdict("loss", status, message, worst_step=None if step is None else int(step))


def _count_skipped_steps(steps: pd.DataFrame) -> int:
    """Count the leading steps that loss scaling skipped, which have a loss of inf."""
    return int(np.argmin(np.append(steps["loss"].to_numpy() == np.inf, False)))


def check_losses_finite(side: str, steps: pd.DataFrame) -> Verdict | None:
    non_finite_steps = steps[~np.isfinite(steps["loss"])]
    if non_finite_steps.empty:
        return None
    step, loss = non_finite_steps["step"].iloc[0], non_finite_steps["loss"].iloc[0]
    message = f"the {side} loss is {'nan or missing' if np.isnan(loss) else loss} at step {step}"
    message += (
        f" and at {len(non_finite_steps) - 1:,} later steps" if len(non_finite_steps) > 1 else ""
    )
    return make_loss_verdict(
        message, step, VerdictStatus.FAIL if side == "test" else VerdictStatus.UNKNOWN
    )


def check_loss_by_step(
    base: pd.DataFrame, test: pd.DataFrame, error_rate: float, compute_steps: int | None
) -> Verdict:
    window = base.iloc[:compute_steps]
    first_step, last_step = window["step"].iloc[[0, -1]]
    if test["step"].iloc[-1] < last_step:
        test_end = test["step"].iloc[-1]
        return make_loss_verdict(
            f"the test run stopped at step {test_end}, and the base at {last_step}", test_end
        )
    if test["step"].iloc[0] > first_step:
        test_start = test["step"].iloc[0]
        return make_loss_verdict(
            f"the test run starts at step {test_start}, and the base at {first_step}", test_start
        )

    skip_counts = _count_skipped_steps(window), _count_skipped_steps(test)
    if not np.array_equal(
        window["step"].iloc[: skip_counts[0]], test["step"].iloc[: skip_counts[1]]
    ):
        base_count, test_count = skip_counts
        message = f"the test run skipped {test_count} leading steps (loss inf), base {base_count}"
        return make_loss_verdict(message, first_step)
    base, window, test = (
        base.iloc[skip_counts[0] :],
        window.iloc[skip_counts[0] :],
        test.iloc[skip_counts[1] :],
    )
    must_be_finite = test
    if compute_steps:
        # After `compute_steps`, the test loss must still be finite wherever the base loss is.
        finite_base_steps = base["step"][np.isfinite(base["loss"])]
        must_be_finite = test[(test["step"] <= last_step) | test["step"].isin(finite_base_steps)]
    for side, steps in [("test", must_be_finite), ("base", window)]:
        if (verdict := check_losses_finite(side, steps)) is not None:
            return verdict

    pairs = base[["step", "loss"]].merge(test[["step", "loss"]], on="step", suffixes=("", "_test"))
    pairs["error"] = np.abs(compute_relative_error(pairs["loss"], pairs["loss_test"]))
    checked_pairs, later_pairs = (
        pairs[pairs["step"] <= last_step],
        pairs[pairs["step"] > last_step].dropna(),
    )
    if window.empty:
        return make_loss_verdict(
            "every step was skipped (loss inf)", first_step, VerdictStatus.UNKNOWN
        )
    if len(checked_pairs) < min(_MIN_SHARED_STEPS, len(window)):
        return make_loss_verdict(
            f"the test run has {len(checked_pairs)} of the base's {len(window):,} steps", first_step
        )

    verdict = _check_pairs(checked_pairs, error_rate)
    if missing_count := len(window) - len(checked_pairs):
        verdict.notes.append(f"{missing_count:,} steps of the base are not in the test run's file")
    if len(later_pairs):
        worst = later_pairs.loc[later_pairs["error"].idxmax()]
        verdict.notes.append(
            f"after compute_steps, not checked: mean error {later_pairs['error'].mean():.2%}, "
            f"worst {worst['error']:.2%} at step {worst['step']:.0f}"
        )
    if test["step"].iloc[-1] > base["step"].iloc[-1]:
        verdict.notes.append(f"the test run continues to step {test['step'].iloc[-1]}")
    return verdict


def _check_pairs(pairs: pd.DataFrame, error_rate: float) -> Verdict:
    mean_error, worst = float(pairs["error"].mean()), pairs.loc[pairs["error"].idxmax()]
    has_spike = worst["error"] > SPIKE_FACTOR * error_rate
    return Verdict(
        "loss",
        VerdictStatus.from_passed(mean_error <= error_rate and not has_spike),
        f"mean error {mean_error:.2%} over {len(pairs):,} steps (limit {error_rate:.2%}); worst "
        f"{worst['error']:.2%} at step {worst['step']:.0f}, {worst['loss_test']:.6g} against "
        f"{worst['loss']:.6g}" + (f" (limit {SPIKE_FACTOR * error_rate:.2%})" if has_spike else ""),
        base=float(pairs["loss"].mean()),
        test=float(pairs["loss_test"].mean()),
        error=mean_error,
        limit=error_rate,
        worst_error=float(worst["error"]),
        worst_step=int(worst["step"]),
    )
