"""The loss check: verifies that both runs are complete, and selects how to pair their losses."""

import numpy as np
import pandas as pd

from psstrategy.runs.checks.loss_by_samples import check_loss_by_samples
from psstrategy.runs.checks.loss_by_step import check_loss_by_step, make_loss_verdict
from psstrategy.runs.checks.relative_error import compute_relative_error
from psstrategy.runs.curve import select_steps_with_loss
from psstrategy.runs.parameters import find_setting_differences
from psstrategy.runs.run import Run
from psstrategy.runs.throughput import compute_step_sample_counts
from psstrategy.runs.verdict import Verdict, VerdictStatus


def check_loss(base: Run, test: Run, error_rate: float, compute_steps: int | None) -> Verdict:
    if base.steps.empty:
        return make_loss_verdict("the base run has no steps", status=VerdictStatus.UNKNOWN)
    if test.steps.empty:
        return make_loss_verdict(f"the test run has no steps, and the base has {len(base.steps):,}")
    last_step = test.steps["step"].iloc[-1]
    if test.incomplete_reason and not (compute_steps and test.outcome == "running"):
        return make_loss_verdict(
            f"the test run {test.incomplete_reason}, at step {last_step}", last_step
        )
    if compute_steps and len(base.steps) < compute_steps:
        message = f"the base run has {len(base.steps):,} steps, and compute_steps is"
        return make_loss_verdict(f"{message} {compute_steps:,}", base.steps["step"].iloc[-1])

    losses = select_steps_with_loss(base.steps), select_steps_with_loss(test.steps)
    for side, steps in zip(("base", "test"), losses, strict=True):
        if steps.empty:
            message = f"the {side} run has no losses: pass loss= to job.push or optimizer.step"
            return make_loss_verdict(message, status=VerdictStatus.UNKNOWN)
    if base.is_native and test.is_native and not _have_same_batches(base, test, error_rate):
        verdict = _check_sample_range_and_loss(
            base.steps.iloc[:compute_steps], test.steps, losses, error_rate
        )
    else:
        step_count = compute_steps and max(
            len(select_steps_with_loss(base.steps.iloc[:compute_steps])), 1
        )
        verdict = check_loss_by_step(*losses, error_rate, step_count)
    if base.incomplete_reason:
        verdict.notes.append(f"the base run {base.incomplete_reason}")
    return verdict


def _have_same_batches(base: Run, test: Run, error_rate: float) -> bool:
    """True for sync runs with equal global batches, unless a changed setting reshuffled them."""
    if not base.parameters.get("mode") == test.parameters.get("mode") == "sync":
        return False
    step_count = min(len(base.steps), len(test.steps))
    base_steps, test_steps = base.steps.iloc[:step_count], test.steps.iloc[:step_count]
    if not np.array_equal(base_steps["samples"], test_steps["samples"]):
        return False
    errors = np.abs(compute_relative_error(base_steps["loss"], test_steps["loss"]))
    errors = errors[~np.isnan(errors)]
    return (
        not find_setting_differences(base, test)
        or not len(errors)
        or np.median(errors) <= error_rate / 2
    )


def _check_sample_range_and_loss(
    base: pd.DataFrame,
    test: pd.DataFrame,
    losses: tuple[pd.DataFrame, pd.DataFrame],
    error_rate: float,
) -> Verdict:
    for side, steps in [("test", test), ("base", base)]:
        if len(unmatched_steps := steps["step"][steps["samples"].isna()]):
            message = (
                f"step {unmatched_steps.iloc[0]} of the {side} run's loss file "
                "is not in its steps file"
            )
            return make_loss_verdict(
                message,
                unmatched_steps.iloc[0],
                VerdictStatus.FAIL if side == "test" else VerdictStatus.UNKNOWN,
            )
    (base_start, base_end), (test_start, test_end) = (
        (
            steps["samples"].iloc[0] - compute_step_sample_counts(steps["samples"].iloc[:100])[0],
            steps["samples"].iloc[-1],
        )
        for steps in (base, test)
    )
    # Batches of different sizes need not end on the same sample.
    max_step_samples = max(
        compute_step_sample_counts(steps["samples"]).max() for steps in (base, test)
    )
    if test_end <= base_end - max_step_samples and test_end < base_end:
        step = test["step"].iloc[-1]
        message = (
            f"the test run stopped at step {step}, after {test_end:,.0f} of {base_end:,.0f} samples"
        )
        return make_loss_verdict(message, step)
    if test_start >= base_start + max_step_samples and test_start > base_start:
        step = test["step"].iloc[0]
        return make_loss_verdict(
            f"the test run starts at step {step}, after {test_start:,.0f} samples", step
        )
    verdict = check_loss_by_samples(*losses, error_rate, base_end)
    if test_end > base_end + max_step_samples:
        verdict.notes.append(f"the test run continues to {test_end:,.0f} samples")
    return verdict
