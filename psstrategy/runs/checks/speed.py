"""The speed check, with an estimate of the timing noise between the two runs."""

import numpy as np
import pandas as pd

from psstrategy.runs.checks.relative_error import EPSILON
from psstrategy.runs.parameters import get_run_sizes, get_seconds_per_time_unit
from psstrategy.runs.run import Run
from psstrategy.runs.throughput import FloatArray, TimedSteps, select_timed_steps
from psstrategy.runs.verdict import Verdict, VerdictStatus

_MAX_BLOCKS = 10
# Student's t for 95%, by the number of blocks. Importing scipy for it would double the run time.
_T95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}
_MAD_TO_SIGMA = 1.4826


def check_speed(
    base: Run, test: Run, error_rate: float, warm_up: int, compute_steps: int | None
) -> Verdict:
    window = base.steps.iloc[warm_up:compute_steps]
    if compute_steps and len(base.steps) < compute_steps:
        message = f"the base run has {len(base.steps):,} steps, and compute_steps is"
        return Verdict("perf", VerdictStatus.FAIL, f"{message} {compute_steps:,}")
    for side, steps in [("base", window), ("test", test.steps.iloc[warm_up:])]:
        if steps.empty:
            return _make_unknown_verdict(
                f"the {side} run has no steps after a warm-up of {warm_up}"
            )
    if base.is_native and test.is_native:
        return _check_by_samples(base, test, error_rate, warm_up, compute_steps)
    return _check_by_step(base, test, window, error_rate, warm_up)


def _check_by_samples(
    base: Run, test: Run, error_rate: float, warm_up: int, compute_steps: int | None
) -> Verdict:
    """Compare the samples per second of the whole job, in any mode and at any size."""
    max_samples = base.steps["samples"].iloc[compute_steps - 1] if compute_steps else np.inf
    base_steps, test_steps = (
        select_timed_steps(run.steps, run.parameters, warm_up, max_samples) for run in (base, test)
    )
    for side, steps in [("base", base_steps), ("test", test_steps)]:
        if not steps.throughput > 0:
            return _make_unknown_verdict(f"the {side} run lacks step times or samples")
    step_numbers = test.steps["step"].to_numpy()
    return _compare_speeds(
        base_steps, test_steps, step_numbers, error_rate, "samples/s", is_native=True
    )


def _check_by_step(
    base: Run, test: Run, window: pd.DataFrame, error_rate: float, warm_up: int
) -> Verdict:
    """Compare ModelLink's per-device throughput over the steps that both runs timed."""
    base_sizes, test_sizes = get_run_sizes(base), get_run_sizes(test)
    unequal_sizes = {
        key: (base_sizes[key], test_sizes[key])
        for key in base_sizes
        if base_sizes[key] != test_sizes[key]
    }
    description = ", ".join(
        f"{key} is {pair[1]} against {pair[0]}" for key, pair in unequal_sizes.items()
    )
    if any(all(pair) for pair in unequal_sizes.values()):
        return Verdict("perf", VerdictStatus.FAIL, f"the runs' sizes differ: {description}")
    if unequal_sizes:
        return _make_unknown_verdict(
            f"{description}, and 0 means not recorded: set it to compare speed"
        )

    columns = ["step", "iter_time"]
    pairs = window[columns].merge(test.steps.iloc[warm_up:][columns], on="step")
    step, *times = (pairs.iloc[:, column].to_numpy() for column in range(3))
    base_timed, test_timed = (np.isfinite(column) & (column > 0) for column in times)
    is_timed = base_timed & test_timed
    if not is_timed.any():
        return _make_unknown_verdict(
            f"no step has a time in both runs, of {len(pairs):,} after the warm-up"
        )
    times = [column[is_timed] for column in times]
    units, notes = _resolve_time_units(base, test, times)

    work, unit_name = 1.0, "steps/s"
    if all(base_sizes.values()):
        work = base_sizes["global_batch_size"] * base_sizes["seq_length"] / base_sizes["world_size"]
        unit_name = f"{'samples' if base_sizes['seq_length'] == 1 else 'tokens'}/s per device"
    else:
        missing_keys = " and ".join(key for key in base_sizes if not base_sizes[key])
        notes.append(f"{missing_keys} is 0 or missing in both runs, and is assumed equal")
    work_per_step = np.full(is_timed.sum(), work)
    base_steps, test_steps = (
        TimedSteps(np.flatnonzero(is_timed), work_per_step, column * unit)
        for column, unit in zip(times, units, strict=True)
    )
    verdict = _compare_speeds(base_steps, test_steps, step, error_rate, unit_name, is_native=False)
    verdict.notes += notes
    if not is_timed.all():
        verdict.notes.append(
            f"only {is_timed.sum():,} of {len(is_timed):,} steps have a time in both runs"
        )
    if len(untimed_steps := step[base_timed & ~test_timed]) and verdict:
        verdict.status = VerdictStatus.UNKNOWN
        verdict.notes.append(
            f"the test run has no time where the base has, first at step {untimed_steps[0]}"
        )
    if test.steps["step"].iloc[-1] < window.dropna(subset="iter_time")["step"].iloc[-1]:
        verdict.status = VerdictStatus.FAIL
        verdict.notes.append(f"the test run stopped early, at step {test.steps['step'].iloc[-1]}")
    return verdict


def _resolve_time_units(
    base: Run, test: Run, times: list[FloatArray]
) -> tuple[list[float], list[str]]:
    """Return the seconds per unit of each run's `iter_time`, and a note if they were inferred."""
    units = [get_seconds_per_time_unit(base), get_seconds_per_time_unit(test)]
    has_time_unit = ["time_unit" in run.parameters for run in (base, test)]
    if all(has_time_unit):
        return units, []
    ratio = np.median(times[1]) / np.median(times[0])
    if abs(np.log(ratio)) < abs(np.log(ratio * units[1] / units[0])):
        units = [units[has_time_unit[1]]] * 2
    names = ["s" if unit == 1 else "ms" for unit in units]
    note = f"iter_time is read as {names[0]}"
    if units[0] != units[1]:
        note += f" in the base and {names[1]} in the test run"
    return units, [f'{note}; "time_unit" in the parameters file overrides this']


def _compare_speeds(
    base: TimedSteps,
    test: TimedSteps,
    step_numbers: np.ndarray,
    error_rate: float,
    unit_name: str,
    is_native: bool,
) -> Verdict:
    """`step_numbers` is indexed by `test.rows`."""
    block_count = min(_MAX_BLOCKS, len(base.rows), len(test.rows))
    base_costs, test_costs = (
        _compute_log_block_costs(steps, block_count) for steps in (base, test)
    )
    log_slowdowns = test_costs - base_costs
    noise = _estimate_noise(log_slowdowns)
    slowdown = 1 - test.throughput / base.throughput
    is_within_noise = (
        noise is not None and abs(np.log1p(-slowdown)) <= noise and abs(slowdown) > 1e-9
    )
    worst_block = int(log_slowdowns.argmax())
    block_rows = np.array_split(np.arange(len(test.rows)), block_count)[worst_block]
    worst_step = int(step_numbers[test.rows[block_rows[test.seconds[block_rows].argmax()]]])
    verdict = Verdict(
        "perf",
        VerdictStatus.from_passed(slowdown <= error_rate + EPSILON),
        f"{_format_speed(test.throughput)} against {_format_speed(base.throughput)} {unit_name}, "
        f"{abs(slowdown):.2%} {'slower' if slowdown > 0 else 'faster'} "
        f"(limit {error_rate:.2%} slower); worst near step {worst_step}",
        base=base.throughput,
        test=test.throughput,
        error=slowdown,
        limit=error_rate,
        noise=None if noise is None else float(-np.expm1(-noise)),
        worst_error=float(-np.expm1(-log_slowdowns[worst_block])),
        worst_step=worst_step,
    )
    if is_within_noise:
        verdict.notes.append(f"the difference is within the timing noise of {verdict.noise:.1%}")
        if is_native and not verdict:
            verdict.status = VerdictStatus.UNKNOWN
            verdict.notes.append("cannot compare: use longer runs or an idle machine")
    return verdict


def _compute_log_block_costs(steps: TimedSteps, block_count: int) -> FloatArray:
    """Return the log seconds per unit of work in each of `block_count` blocks of equal work."""
    cumulative_work, cumulative_seconds = (
        np.append(0, np.cumsum(column)) for column in (steps.work, steps.seconds)
    )
    edges = np.linspace(0, cumulative_work[-1], block_count + 1)
    costs = np.diff(np.interp(edges, cumulative_work, cumulative_seconds)) / np.diff(edges)
    return np.log(np.maximum(costs, np.finfo(float).tiny))


def _estimate_noise(log_slowdowns: FloatArray) -> float | None:
    """Estimate the margin of error of the log slowdown, from its value in each block.

    An isolated stall averages out, which the Student's t interval covers. Drift in the machine's
    speed does not: a whole rerun may be as slow as the slow blocks of this run.
    """
    if len(log_slowdowns) < 2:
        return None
    confidence_margin = (
        _T95[len(log_slowdowns)] * log_slowdowns.std(ddof=1) / np.sqrt(len(log_slowdowns))
    )
    drift_margin = 2 * _MAD_TO_SIGMA * np.median(np.abs(log_slowdowns - np.median(log_slowdowns)))
    return float(max(confidence_margin, drift_margin))


def _format_speed(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 1000 else f"{speed:.4g}"


def _make_unknown_verdict(message: str) -> Verdict:
    return Verdict("perf", VerdictStatus.UNKNOWN, message)
