"""The state of one server index or worker rank, across the restarts of its process."""

import enum
import time
from typing import Any, Literal

from psstrategy.launch.agent.client import AgentClient
from psstrategy.launch.reporting.formatting import describe_exit_code
from psstrategy.launch.supervision.restart_policy import FailureReason, ProcessExit, RestartHistory

ProcessRole = Literal["server", "worker", "kernels"]

_STOPPED_TIMEOUT_SECONDS = 5.0
# A worker that the coordinator has lost may still rejoin, or exit and report the cause.
_LOST_WORKER_TIMEOUT_SECONDS = 5.0
_SERVER_START_TIMEOUT_SECONDS = 120.0
_STDERR_TAIL_BYTES = 1 << 14
_MAX_ERROR_LINES = 8


class FinalProcessState(enum.StrEnum):
    """Why a worker is not restarted. The values appear in the status."""

    FINISHED = "finished"
    FAILED = "failed"
    RETIRED = "retired"
    ABANDONED = "given up"


class ManagedProcess:
    """One start of a process. Its replacement is a new object that inherits `history`.

    Attributes change only through the methods: `append_stderr` on an agent's reader thread, and
    the others on the supervisor's thread.
    """

    def __init__(
        self,
        role: ProcessRole,
        index: int,
        agent: AgentClient,
        instance_id: int,
        history: RestartHistory,
    ) -> None:
        self.role, self.index, self.agent = role, index, agent
        self.instance_id = instance_id  # Identifies it in the agent's messages.
        self.history = history
        self.pid: int | None = None
        self.is_alive = True
        self.exit_code: int | None = None
        self.final_state: FinalProcessState | None = None
        self.is_draining = False
        self.has_responded = False  # A poll has shown this process, and not a predecessor.
        self.has_left = False  # It has closed the job, though it may still be running.
        self._failure_reason: FailureReason | None = None
        self._failure_description = ""
        self._stopped_since: float | None = None
        self._unresponsive_since: float | None = None
        self._stderr_tail = b""

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def has_failed(self) -> bool:
        return bool(self.exit_code or self._failure_reason)

    @property
    def has_error_code(self) -> bool:
        return (self.exit_code or 0) > 0

    @property
    def is_unresponsive(self) -> bool:
        """Whether it responded to an earlier poll, but not to the latest."""
        return self.has_responded and self._unresponsive_since is not None

    @property
    def exit_description(self) -> str:
        location = f" on {self.agent.host_name}" if self.agent.is_remote else ""
        cause = self._failure_description or describe_exit_code(self.exit_code or 0)
        return f"{self.name}{location} {cause}"

    def record_start(self, pid: int) -> None:
        self.pid = pid

    def record_stopped(self, is_stopped: bool) -> None:
        self._stopped_since = time.monotonic() if is_stopped else None

    def record_exit(self, exit_code: int | None) -> None:
        self.is_alive, self.exit_code = False, exit_code

    def record_failure(self, reason: FailureReason, description: str) -> None:
        self._failure_reason, self._failure_description = reason, description

    def record_history(self, history: RestartHistory) -> None:
        self.history = history

    def record_final_state(self, final_state: FinalProcessState) -> None:
        self.final_state = final_state

    def append_stderr(self, data: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]

    def start_draining(self) -> None:
        self.is_draining = True

    def kill(self) -> None:
        if self.is_alive:
            self.agent.kill_process(self.instance_id)

    def is_frozen(self) -> bool:
        return self._stopped_since is not None or self.is_unresponsive

    def kill_if_stopped(self) -> None:
        timeout_seconds = _STOPPED_TIMEOUT_SECONDS
        if self._stopped_since and time.monotonic() - self._stopped_since > timeout_seconds:
            self._kill_as_failed(FailureReason.STOPPED, f"was stopped for {timeout_seconds:g} s")

    def update_server_health(self, is_up: bool, timeout_seconds: float, address: str) -> None:
        """Kill the server once it has been down for `timeout_seconds`, or has failed to start."""
        self.has_responded |= is_up
        if not self.has_responded:
            timeout_seconds = _SERVER_START_TIMEOUT_SECONDS
        description = f"did not respond at {address} for {timeout_seconds:g} s"
        self._update_responsiveness(is_up, timeout_seconds, description)

    def update_worker_health(self, reported_state: str, reported_pid: int | None) -> None:
        # The coordinator's entry for this rank may still describe a predecessor.
        is_current = reported_pid is not None and reported_pid == self.pid
        if is_current:
            self.has_responded, self.has_left = True, reported_state == "left"
        is_lost = is_current and reported_state == "lost"
        self._update_responsiveness(not is_lost, _LOST_WORKER_TIMEOUT_SECONDS, "stopped responding")

    def get_stderr_summary(self) -> str:
        """The last lines of stderr. After a traceback, the exception and its message."""
        lines = self._stderr_tail.decode(errors="replace").strip().splitlines()
        frame_indices = [index for index, line in enumerate(lines) if line.startswith('  File "')]
        if not frame_indices:
            return "\n".join(lines[-3:])
        lines = lines[frame_indices[-1] :]
        while lines and lines[0].startswith(" "):
            del lines[0]
        return "\n".join(lines[:_MAX_ERROR_LINES])

    def to_exit(self, global_step: int, was_scheduled: bool) -> ProcessExit:
        return ProcessExit(
            exit_code=self.exit_code,
            global_step=global_step,
            failure_reason=self._failure_reason,
            has_responded=self.has_responded,
            is_draining=self.is_draining,
            is_host_lost=self.agent.is_lost,
            was_scheduled=was_scheduled,
            history=self.history,
        )

    def to_status(self, coordinator_entry: dict[str, Any] | None) -> dict[str, Any]:
        """Its entry in the status: the coordinator's, corrected by the launcher's own state."""
        entry = dict(coordinator_entry or {})
        if not self.is_alive:
            entry["state"] = self.final_state.value if self.final_state else "ended"
        elif self._stopped_since:
            entry["state"] = "stopped"
        elif not self.has_responded:
            entry["state"] = "starting"
        if self.role == "worker" and entry.get("state") != "waiting":
            entry.update(waiting_at=None, waiting_for=[])
        return {
            "state": "starting",
            **entry,
            "index" if self.role == "server" else "rank": self.index,
            "pid": self.pid,
            "host": self.agent.host_name,
            "alive": self.is_alive,
            "exit_code": self.exit_code,
            "restarts": self.history.restart_count,
        }

    def _update_responsiveness(
        self, is_responsive: bool, timeout_seconds: float, description: str
    ) -> None:
        now = time.monotonic()
        self._unresponsive_since = None if is_responsive else self._unresponsive_since or now
        if self._unresponsive_since and now - self._unresponsive_since >= timeout_seconds:
            self._kill_as_failed(FailureReason.UNRESPONSIVE, description)

    def _kill_as_failed(self, reason: FailureReason, description: str) -> None:
        if self.is_alive and self._failure_reason is None:
            self.record_failure(reason, description)
            self.kill()
