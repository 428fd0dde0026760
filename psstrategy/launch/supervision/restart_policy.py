"""Decides what follows the exit of a process. It uses no process, clock or socket.

- A worker that is killed or unresponsive is replaced. If it cannot be, the job continues without
  it, unless it was the last worker.
- A worker that exits with an error fails the job, because its replacement would fail as well.
- A server that is killed or unresponsive is replaced at its address if the job has checkpoints,
  and the runtime rolls back. If its host is lost, the whole job restarts on the other hosts.
"""

import enum
from dataclasses import dataclass, field

MAX_CRASH_LOOP_COUNT = 10


class FailureReason(enum.Enum):
    """Why the launcher killed a process, or considers it dead."""

    STOPPED = enum.auto()
    UNRESPONSIVE = enum.auto()
    HOST_LOST = enum.auto()


class RestartAction(enum.Enum):
    IGNORE = enum.auto()
    FINISH_WORKER = enum.auto()
    RETIRE_WORKER = enum.auto()
    ABANDON_WORKER = enum.auto()
    REPLACE_PROCESS = enum.auto()
    RESTART_JOB = enum.auto()
    FAIL_JOB = enum.auto()
    PROPAGATE_ERROR = enum.auto()  # Fail the job with the process's own error.


@dataclass(frozen=True)
class RestartHistory:
    """The restarts of one server index or worker rank."""

    restart_count: int = 0
    crash_loop_count: int = 0  # Consecutive crashes at `last_crash_step`.
    last_crash_step: int | None = None

    def add_crash(self, global_step: int, is_restarted: bool) -> "RestartHistory":
        previous_count = self.crash_loop_count if global_step == self.last_crash_step else 0
        return RestartHistory(self.restart_count + is_restarted, previous_count + 1, global_step)


@dataclass(frozen=True)
class ProcessExit:
    """The exit status and history of a process."""

    exit_code: int | None  # Negative for a signal, and None if it was lost with its host.
    global_step: int = 0
    failure_reason: FailureReason | None = None
    has_responded: bool = True
    is_draining: bool = False
    is_host_lost: bool = False
    was_scheduled: bool = True
    history: RestartHistory = field(default_factory=RestartHistory)

    @property
    def has_error_code(self) -> bool:
        return self.exit_code is not None and self.exit_code > 0


@dataclass(frozen=True)
class RestartDecision:
    """`history` replaces the process's history, and `reason` is for the user."""

    action: RestartAction
    reason: str
    history: RestartHistory


@dataclass(frozen=True)
class RestartPolicy:
    max_restarts: int
    has_checkpoints: bool

    def decide_worker_exit(self, worker: ProcessExit, has_other_workers: bool) -> RestartDecision:
        history = worker.history
        if worker.has_error_code:
            return RestartDecision(RestartAction.PROPAGATE_ERROR, "the script failed", history)
        if worker.is_draining:
            return RestartDecision(RestartAction.RETIRE_WORKER, "the job scaled down", history)
        if worker.exit_code == 0:
            return RestartDecision(RestartAction.FINISH_WORKER, "the script finished", history)
        rejection_reason, history = self._check_restart_limits(worker)
        if rejection_reason is None:
            return RestartDecision(RestartAction.REPLACE_PROCESS, "replacing it", history)
        if has_other_workers:
            reason = f"{rejection_reason}, so the job continues without it"
            return RestartDecision(RestartAction.ABANDON_WORKER, reason, history)
        reason = f"{rejection_reason}, and no other worker is left"
        return RestartDecision(RestartAction.FAIL_JOB, reason, history)

    def decide_server_exit(self, server: ProcessExit, are_workers_done: bool) -> RestartDecision:
        history = server.history
        if are_workers_done:
            return RestartDecision(RestartAction.IGNORE, "no worker needs it any more", history)
        if not server.has_responded and server.has_error_code:
            return RestartDecision(RestartAction.PROPAGATE_ERROR, "it failed to start", history)
        if not server.has_responded and server.failure_reason is FailureReason.UNRESPONSIVE:
            reason = "check the firewall, --advertise and the certificate"
            return RestartDecision(RestartAction.FAIL_JOB, reason, history)
        if not self.has_checkpoints:
            reason = "without --no-checkpoint the job would have recovered"
            return RestartDecision(RestartAction.FAIL_JOB, reason, history)
        rejection_reason, history = self._check_restart_limits(server)
        if rejection_reason is not None:
            return RestartDecision(RestartAction.FAIL_JOB, rejection_reason, history)
        if server.is_host_lost:
            return RestartDecision(RestartAction.RESTART_JOB, "restarting the job", history)
        return RestartDecision(RestartAction.REPLACE_PROCESS, "replacing it", history)

    def check_completion(self, is_rank_0_abandoned: bool) -> str | None:
        """The reason why a job whose workers have all exited has failed, or None."""
        if not is_rank_0_abandoned:
            return None
        if not self.has_checkpoints:
            return "scripts save the model on rank 0, and --no-checkpoint saves none"
        return "the training is saved, but no worker ran the script's code for rank 0"

    def _check_restart_limits(self, process: ProcessExit) -> tuple[str | None, RestartHistory]:
        """The reason why `process` may not restart, or None, and its updated history."""
        if not process.was_scheduled:
            return "the cluster has no free resources for it", process.history
        step = process.global_step
        history = process.history.add_crash(step, is_restarted=False)
        if history.restart_count >= self.max_restarts:
            return f"it has reached --max-restarts {self.max_restarts}", history
        if history.crash_loop_count >= MAX_CRASH_LOOP_COUNT:
            return f"it has crashed {MAX_CRASH_LOOP_COUNT} times in a row at step {step:,}", history
        return None, process.history.add_crash(step, is_restarted=True)
