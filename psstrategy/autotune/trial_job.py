"""Run one trial as a real job."""

import contextlib
import dataclasses
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

from psstrategy.advice import find_steady_intervals
from psstrategy.autotune.evaluator import TrialEvaluator
from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.trial import Trial, TrialRequest
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.errors import JobError
from psstrategy.launch import JobSpec, Outcome, run_job
from psstrategy.launch.spec import PollResult
from psstrategy.runs import Run

# The launcher's own time limit is later by this much. It applies if no poll arrives.
_GRACE_SECONDS = 10.0


class TrialInterrupted(KeyboardInterrupt):
    """A signal ended a trial, so it has no result."""

    def __init__(self, exit_code: int) -> None:
        super().__init__()
        self.exit_code = exit_code


class TrialJobResult(NamedTuple):
    trial: Trial
    has_error_exit: bool
    """Whether the trial failed and a process exited with an error status, not by a signal."""


def run_trial_job(
    spec: JobSpec, request: TrialRequest, options: AutotuningOptions, cancel_event: threading.Event
) -> TrialJobResult:
    """`spec.checkpoint_dir`, if set, is a scratch directory that is removed afterwards."""
    evaluator, start_time = TrialEvaluator(request, options), time.monotonic()
    trace, has_timed_out = evaluator.trace, False

    def handle_poll(poll_result: PollResult) -> bool:
        nonlocal has_timed_out
        status = poll_result["status"]
        trace.strategy = status.get("strategy") or trace.strategy
        trace.uses_job_batches |= bool(status["total_samples"])
        trace.add_steps([step[:4] for step in poll_result["steps"]], poll_result["timings"])
        for entry in poll_result["metrics"]:
            for name, value in entry["values"].items():
                trace.add_logged_value(entry["rank"], entry["step"], name, value)
        has_timed_out = time.monotonic() - start_time > request.timeout_seconds
        # A graceful stop would save a checkpoint first, which waits for a worker that hangs.
        if has_timed_out or cancel_event.is_set():
            raise JobError("the trial was aborted")
        return evaluator.should_stop()

    try:
        time_limit = request.timeout_seconds + _GRACE_SECONDS
        outcome = run_job(spec, quiet=True, time_limit=time_limit, on_poll=handle_poll)
    finally:
        if spec.checkpoint_dir:
            shutil.rmtree(spec.checkpoint_dir, ignore_errors=True)
    if outcome.state == "interrupted" or cancel_event.is_set():
        raise TrialInterrupted(outcome.exit_code)
    if has_timed_out or outcome.state == "timed out":
        cause = f"exceeded the time limit of {request.timeout_seconds:.3g} s"
        trial = Trial(request.config, "timed out", f"{cause} at step {outcome.status['step']:,}")
    else:
        trial = _evaluate_outcome(outcome, evaluator, request.config)
    processes = outcome.status["servers"] + outcome.status["workers"]
    exit_codes = [process["exit_code"] or 0 for process in processes]
    return TrialJobResult(
        dataclasses.replace(trial, wall_seconds=time.monotonic() - start_time),
        has_error_exit=trial.state == "failed" and max(exit_codes, default=0) > 0,
    )


def _evaluate_outcome(outcome: Outcome, evaluator: TrialEvaluator, config: TrialConfig) -> Trial:
    if outcome.state == "failed":
        return Trial(config, "failed", outcome.error)
    run, trace = Run.load(Path(outcome.run_dir)), evaluator.trace
    # A job can finish without one of its workers, but that does not measure `config`.
    for message in run.events.query("kind == 'worker_given_up'")["message"]:
        return Trial(config, "failed", message)
    # The run record also has the final poll, which the `on_poll` callback does not receive.
    trace.strategy = run.parameters.get("strategy") or trace.strategy
    trace.add_steps(run.steps[["step", "loss", "samples", "time"]], run.timings.to_dict("records"))
    for row in run.metrics[["rank", "step", "name", "value"]].itertuples(index=False):
        trace.add_logged_value(*row)
    steady_interval = None
    with contextlib.suppress(ValueError, IndexError):  # A short run has no steady interval.
        steady_interval = find_steady_intervals(run)[-1]
    return evaluator.make_result(run.final_metrics, steady_interval)
