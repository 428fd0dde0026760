"""The interface between the supervisor and the hosts that a job runs on."""

import abc
import os
from dataclasses import dataclass, field

from psstrategy.launch.agent.client import AgentClient, AgentEventHandler
from psstrategy.launch.spec import JobSpec

_JOB_PREFIXES = ("PSSTRATEGY_", "FLAGS_", "CPU_NUM", "OMP_NUM_THREADS")
_STORAGE_PREFIXES = (
    *("FSSPEC_", "AWS_", "AZURE_", "GCSFS_"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "STORAGE_EMULATOR_HOST"),
)
# These refer to a credential endpoint that only the launcher's own container can use.
_HOST_SPECIFIC_PREFIX = "AWS_CONTAINER_"


@dataclass(frozen=True)
class Placement:
    """The agent that runs a process, and the process's variables and slot on that host."""

    agent: AgentClient
    env: dict[str, str] = field(default_factory=dict)
    gpu_index: int | None = None


class Backend(abc.ABC):
    """Called from the supervisor's thread only. No method but `close` waits for a host."""

    def __init__(self, spec: JobSpec, on_event: AgentEventHandler) -> None:
        self.agents: list[AgentClient] = []
        self.script_path = os.fspath(spec.script)
        self._spec = spec
        self._on_event = on_event

    @abc.abstractmethod
    def place_servers(self) -> list[Placement]:
        """A placement on a live host for each server. Called again if such a host is lost."""

    @abc.abstractmethod
    def place_worker(self, rank: int) -> Placement:
        """The worker's previous placement unless its host is lost, otherwise a new one."""

    @abc.abstractmethod
    def release_worker(self, rank: int) -> None:
        """Free the resources of a worker that will not be restarted."""

    @abc.abstractmethod
    def get_address(self, agent: AgentClient) -> str:
        """The name or IP address at which other hosts reach the host of a connected agent."""

    @abc.abstractmethod
    def get_thread_count(self, agent: AgentClient) -> int:
        """The number of threads that one process may use on the agent's host."""

    def was_scheduled(self, agent: AgentClient) -> bool:
        """False if a cluster's scheduler has found no resources for the agent."""
        return True

    def close(self) -> None:
        """Kill every process and free all resources. Raises `JobError` if outputs are lost."""
        for agent in self.agents:
            agent.close()
        for agent in self.agents:
            agent.wait_closed()


def get_forwarded_env() -> dict[str, str]:
    """The launcher's variables that a remote process needs and does not inherit."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_JOB_PREFIXES + _STORAGE_PREFIXES)
        and not name.startswith(_HOST_SPECIFIC_PREFIX)
    }
