"""Run a benchmark's job through the launcher."""

from psstrategy.launch import JobSpec, Outcome, run_job


def run_to_completion(spec: JobSpec, timeout_seconds: float | None = None) -> Outcome:
    """Run the job without output, and exit with its error unless it finishes."""
    outcome = run_job(spec, quiet=True, time_limit=timeout_seconds)
    if outcome.state != "finished":
        raise SystemExit(f"the job in {spec.run_dir} has state {outcome.state}: {outcome.error}")
    return outcome
