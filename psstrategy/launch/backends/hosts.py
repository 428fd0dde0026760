"""The back end for this machine and for the hosts of a hostfile: one agent per host."""

import math
import socket

from psstrategy.errors import JobError
from psstrategy.launch.agent.client import AgentClient, AgentEventHandler
from psstrategy.launch.agent.connection import (
    SubprocessConnection,
    build_agent_command,
    get_agent_timeout,
)
from psstrategy.launch.backends.base import Backend, Placement, get_forwarded_env
from psstrategy.launch.backends.slots import SlotAllocator
from psstrategy.launch.backends.ssh import build_ssh_command, uses_ssh
from psstrategy.launch.network import is_loopback_host
from psstrategy.launch.spec import JobSpec


class HostBackend(Backend):
    def __init__(self, spec: JobSpec, on_event: AgentEventHandler) -> None:
        super().__init__(spec, on_event)
        self._allocator = SlotAllocator(spec)

    def place_servers(self) -> list[Placement]:
        self._remove_lost_hosts()
        return [self._place_on_host(name) for name in self._allocator.get_server_hosts()]

    def place_worker(self, rank: int) -> Placement:
        self._remove_lost_hosts()
        slot = self._allocator.allocate_slot(rank)
        return self._place_on_host(slot.host_name, slot.gpu_index)

    def release_worker(self, rank: int) -> None:
        self._allocator.release_slot(rank)

    def get_thread_count(self, agent: AgentClient) -> int:
        # A host that is still connecting is assumed to have as many cores as a connected one.
        host_info = next(other.host_info for other in [agent, *self.agents] if other.host_info)
        process_count = self._allocator.count_processes(agent.host_name)
        return max(1, host_info.core_count // max(1, process_count))

    def get_address(self, agent: AgentClient) -> str:
        name = agent.host_name.rpartition("@")[2].strip("[]") if agent.is_remote else "127.0.0.1"
        try:
            ip_address = str(socket.getaddrinfo(name, None)[0][4][0])
        except socket.gaierror:
            if not (agent.host_info and agent.host_info.ssh_server_address):
                raise JobError(f"cannot resolve {name}: pass --advertise {name}=ADDRESS") from None
            name = ip_address = agent.host_info.ssh_server_address  # `name` is an ssh alias.
        if not is_loopback_host(ip_address):
            return name
        # It is the launcher's host, which other hosts reach at the source address of its ssh.
        for other in self.agents:
            source_address = other.host_info.ssh_client_address if other.host_info else None
            if source_address and not is_loopback_host(source_address):
                return source_address
        return ip_address

    def _remove_lost_hosts(self) -> None:
        for agent in self.agents:
            if agent.is_lost:
                self._allocator.remove_host(agent.host_name)

    def _place_on_host(self, host_name: str, gpu_index: int | None = None) -> Placement:
        agent = next((agent for agent in self.agents if agent.host_name == host_name), None)
        if agent is None:
            if uses_ssh(host_name, self._spec):
                timeout_seconds = get_agent_timeout(self._spec)
                command = build_ssh_command(host_name, self._spec)
            else:
                timeout_seconds = math.inf
                command = build_agent_command(timeout_seconds)
            connection = SubprocessConnection(host_name, command)
            agent = AgentClient(connection, self._on_event, timeout_seconds)
            self.agents.append(agent)
        return Placement(agent, get_forwarded_env() if agent.is_remote else {}, gpu_index)
