"""The ways in which a job ends."""

from psstrategy.launch.spec import FinalJobState
from psstrategy.launch.supervision.process import ManagedProcess


class JobTermination(Exception):
    """The final state of a job. Raising it unwinds the supervisor from any wait."""

    def __init__(self, state: FinalJobState, error: str = "", exit_code: int = 1) -> None:
        super().__init__(error)
        self.state, self.error, self.exit_code = state, error, exit_code

    def with_error(self, error: str) -> "JobTermination":
        """This termination, followed by a failure during the shutdown."""
        state = "failed" if self.state == "finished" else self.state
        return JobTermination(
            state, "; ".join(filter(None, [self.error, error])), self.exit_code or 1
        )


def build_failure(process: ManagedProcess, reason: str = "") -> JobTermination:
    """A job failure caused by `process`. A failed script's exit code becomes the job's."""
    message = process.exit_description
    if reason:
        message += f" ({reason})"
    if process.has_error_code and (stderr_summary := process.get_stderr_summary()):
        message += f": {stderr_summary}"
    script_exit_code = process.role == "worker" and process.has_error_code and process.exit_code
    return JobTermination("failed", message, script_exit_code or 1)
