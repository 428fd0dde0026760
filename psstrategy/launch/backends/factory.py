"""Chooses the back end of a job."""

from pathlib import Path

from psstrategy.launch.agent.client import AgentEventHandler
from psstrategy.launch.backends.base import Backend
from psstrategy.launch.backends.hosts import HostBackend
from psstrategy.launch.spec import JobSpec


def create_backend(spec: JobSpec, on_event: AgentEventHandler, run_dir: Path) -> Backend:
    if spec.ray is None:
        return HostBackend(spec, on_event)
    from psstrategy.launch.backends.ray_cluster import RayBackend

    return RayBackend(spec, on_event, run_dir)
