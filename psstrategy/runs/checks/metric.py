"""The check of a metric that both runs logged with `job.log`."""

import math

from psstrategy.runs.checks.relative_error import EPSILON, compute_relative_error
from psstrategy.runs.metrics import MetricSpec, compute_final_metrics
from psstrategy.runs.run import Run
from psstrategy.runs.verdict import Verdict, VerdictStatus

_MAX_LISTED_NAMES = 10


def check_metric(
    base: Run, test: Run, metric: MetricSpec, error_rate: float, compute_steps: int | None
) -> Verdict:
    """Fail if the test run's final value is worse than the base's by more than `error_rate`."""
    final_values = []
    for side, run in [("base", base), ("test", test)]:
        rows = run.metrics[run.metrics["name"] == metric.name]
        if rows.empty:
            names = ", ".join(map(repr, run.metrics["name"].unique()[:_MAX_LISTED_NAMES]))
            hint = f"it logged {names}" if names else "pass it to job.log"
            return _make_unknown_verdict(f"the {side} run did not log {metric.name!r}: {hint}")
        if compute_steps:
            rows = rows[rows["step"] <= _find_last_checked_step(run, base, compute_steps)]
            if rows.empty:
                message = f"the {side} run did not log {metric.name!r} within compute_steps"
                return _make_unknown_verdict(f"{message}={compute_steps}")
        elif run.incomplete_reason:
            message = f"the {side} run {run.incomplete_reason}, so it has no final {metric.name}"
            return _make_unknown_verdict(message)
        final_values.append(compute_final_metrics(rows)[metric.name])

    base_value, test_value = final_values
    if not math.isfinite(base_value):
        return _make_unknown_verdict(f"the base run's final {metric.name} is {base_value}")
    if not math.isfinite(test_value):
        message = f"the test run's final {metric.name} is {test_value}"
        return Verdict("metric", VerdictStatus.FAIL, message, base=base_value, test=test_value)
    change = float(compute_relative_error(base_value, test_value))
    error = -metric.direction * change
    return Verdict(
        "metric",
        VerdictStatus.from_passed(error <= error_rate + EPSILON),
        f"{metric.name} is {test_value:.6g} against {base_value:.6g}, {change:+.2%} "
        f"(limit {error_rate:.2%} {'lower' if metric.direction > 0 else 'higher'})",
        base=base_value,
        test=test_value,
        error=error,
        limit=error_rate,
    )


def _find_last_checked_step(run: Run, base: Run, compute_steps: int) -> float:
    """Return `run`'s last step within the samples of the base's first `compute_steps` rows."""
    if not (run.is_native and base.is_native):
        return math.nan
    max_samples = base.steps["samples"].iloc[:compute_steps].max()
    return run.steps["step"][run.steps["samples"] <= max_samples].max()


def _make_unknown_verdict(message: str) -> Verdict:
    return Verdict("metric", VerdictStatus.UNKNOWN, message)
