"""Starts and tracks the processes of a job on a back end. The supervisor decides when."""

import dataclasses
import itertools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from psstrategy.errors import JobError
from psstrategy.kernels.runtime.cache import is_compiled
from psstrategy.launch.agent.client import AgentClient
from psstrategy.launch.agent.daemon import AgentMessage, kill_process_group
from psstrategy.launch.backends.base import Placement
from psstrategy.launch.backends.factory import create_backend
from psstrategy.launch.network import create_connection_config, format_address, get_bind_candidates
from psstrategy.launch.redaction import SecretRedactor
from psstrategy.launch.reporting.console import JobConsole
from psstrategy.launch.run_directory import RunDirectory
from psstrategy.launch.spec import JobSpec
from psstrategy.launch.supervision.callback_queue import CallbackQueue
from psstrategy.launch.supervision.commands import (
    ProcessCommand,
    ServerEndpoints,
    build_compiler_command,
    build_process_env,
    build_server_command,
    build_worker_command,
)
from psstrategy.launch.supervision.process import FinalProcessState, ManagedProcess, ProcessRole
from psstrategy.launch.supervision.restart_policy import FailureReason, ProcessExit, RestartHistory
from psstrategy.transport.addresses import LAUNCHER_URL_PREFIX

if TYPE_CHECKING:
    from psstrategy.launch.supervision.storage_relay import StorageRelayClient

WaitUntil = Callable[[Callable[[], bool]], None]


class ProcessManager:
    """Owns the back end and the latest process of each server index and worker rank.

    Agents' events arrive through `callbacks`, so state changes only on the supervisor's thread.
    """

    def __init__(
        self,
        spec: JobSpec,
        run_directory: RunDirectory,
        console: JobConsole,
        callbacks: CallbackQueue,
        redactor: SecretRedactor,
    ) -> None:
        self._spec, self._run_directory, self._console = spec, run_directory, console
        self._callbacks, self._redactor = callbacks, redactor
        self._servers_by_index: dict[int, ManagedProcess] = {}
        self._workers_by_rank: dict[int, ManagedProcess] = {}
        self._live_processes_by_id: dict[int, ManagedProcess] = {}
        self._unhandled_exits: list[ManagedProcess] = []
        self._host_failures: list[str] = []
        self._ids = itertools.count()
        self._job_id = secrets.token_hex(16)
        self._server_placements: list[Placement] = []
        self._reserved_ports_by_id: dict[int, tuple[str, int]] = {}
        self._relays_by_index: dict[int, StorageRelayClient] = {}
        self._backend = create_backend(spec, self._receive_event, run_directory.path)

    @property
    def servers(self) -> list[ManagedProcess]:
        """In index order."""
        return list(self._servers_by_index.values())

    @property
    def workers(self) -> list[ManagedProcess]:
        return list(self._workers_by_rank.values())

    @property
    def processes(self) -> list[ManagedProcess]:
        return self.servers + self.workers

    @property
    def unhandled_exits(self) -> Sequence[ManagedProcess]:
        """The servers and workers that have exited and that `pop_exit` has not yet returned."""
        return self._unhandled_exits

    @property
    def has_active_workers(self) -> bool:
        """Whether a worker is running, or has exited and may still be replaced."""
        return any(worker.is_alive or worker in self._unhandled_exits for worker in self.workers)

    @property
    def are_workers_done(self) -> bool:
        return all(worker.final_state or worker.exit_code == 0 for worker in self.workers)

    def get_worker(self, rank: int) -> ManagedProcess | None:
        return self._workers_by_rank.get(rank)

    def get_process_exit(self, process: ManagedProcess, global_step: int) -> ProcessExit:
        return process.to_exit(global_step, self._backend.was_scheduled(process.agent))

    def pop_exit(self) -> ManagedProcess | None:
        """Servers come first, because a server's exit may be the cause of a worker's."""
        if not self._unhandled_exits:
            return None
        process = min(self._unhandled_exits, key=lambda process: process.role != "server")
        self._unhandled_exits.remove(process)
        return process

    def pop_host_failures(self) -> list[str]:
        """A message for each host that was lost since the last call."""
        messages, self._host_failures = self._host_failures, []
        return messages

    def check_timeouts(self) -> None:
        for agent in self._backend.agents:
            if overdue_seconds := agent.get_overdue_seconds():
                self._handle_host_loss(agent, f"no response for {overdue_seconds:.0f} s")
        for process in self.processes:
            process.kill_if_stopped()

    def prepare_hosts(self, ranks: list[int], wait_until: WaitUntil) -> ServerEndpoints | None:
        """Connect to the hosts, reserve ports and compile kernels. None if a host was lost."""
        self._server_placements = self._backend.place_servers()
        placements = [*self._server_placements, *map(self._backend.place_worker, ranks)]
        agents = {placement.agent for placement in placements}

        def wait_for_hosts(condition: Callable[[], bool]) -> bool:
            wait_until(lambda: any(agent.is_lost for agent in agents) or condition())
            return not any(agent.is_lost for agent in agents)

        has_local_kernels = all(agent.is_remote for agent in agents) or self._has_local_kernels()
        if not wait_for_hosts(lambda: all(agent.host_info for agent in agents)):
            return None
        advertised_hosts, request_ids = self._reserve_server_ports()
        placements_by_host = {placement.agent.host_name: placement for placement in placements}
        compilers = [
            self._start_process("kernels", index, placement, build_compiler_command(host_name))
            for index, (host_name, placement) in enumerate(placements_by_host.items())
            if placement.agent.is_remote or not has_local_kernels
        ]
        if not wait_for_hosts(
            lambda: (
                self._reserved_ports_by_id.keys() >= set(request_ids)
                and not any(compiler.is_alive for compiler in compilers)
            )
        ):
            return None
        for compiler in compilers:
            if compiler.exit_code:
                raise JobError(
                    f"cannot compile kernels on {compiler.agent.host_name}: "
                    f"{compiler.get_stderr_summary()}"
                )
        bound_hosts, ports = zip(*map(self._reserved_ports_by_id.pop, request_ids), strict=True)
        connection_config = create_connection_config(self._spec, advertised_hosts, bound_hosts)
        connection_config = dataclasses.replace(connection_config, job_id=self._job_id)
        self._redactor.add_secret(connection_config.token)
        return ServerEndpoints(
            addresses=list(map(format_address, advertised_hosts, ports)),
            bind_addresses=list(map(format_address, bound_hosts, ports)),
            connection_config=connection_config,
        )

    def start_server(self, index: int, endpoints: ServerEndpoints, worker_count: int) -> None:
        placement, predecessor = self._server_placements[index], self._servers_by_index.get(index)
        checkpoint_url = self._run_directory.checkpoint_url
        if placement.agent.is_remote and self._run_directory.has_local_checkpoints:
            checkpoint_url = self._relay_checkpoints(index, endpoints)
        command = build_server_command(self._spec, endpoints, index, worker_count, checkpoint_url)
        server = self._start_process("server", index, placement, command, predecessor)
        self._servers_by_index[index] = server

    def start_worker(
        self, rank: int, endpoints: ServerEndpoints, worker_count: int, has_checkpoint: bool
    ) -> None:
        command = build_worker_command(
            self._spec, endpoints, self._backend.script_path, rank, worker_count, has_checkpoint
        )
        placement, predecessor = self._backend.place_worker(rank), self.get_worker(rank)
        worker = self._start_process("worker", rank, placement, command, predecessor)
        self._workers_by_rank[rank] = worker

    def release_worker(self, worker: ManagedProcess, final_state: FinalProcessState) -> None:
        worker.record_final_state(final_state)
        self._backend.release_worker(worker.index)

    def kill_all(self, wait_until: WaitUntil) -> None:
        """Kill every server and worker, wait for the exits, and discard them."""
        for process in self.processes:
            process.kill()
        wait_until(lambda: not any(process.is_alive for process in self.processes))
        self._unhandled_exits.clear()
        self._close_relays()

    def close(self) -> None:
        try:
            self._backend.close()
        finally:
            self._close_relays()
            for process in self._live_processes_by_id.values():
                process.record_exit(None)

    def _relay_checkpoints(self, index: int, endpoints: ServerEndpoints) -> str:
        """Serve the run's checkpoint directory to a server on another host, and return its URL."""
        from psstrategy.launch.supervision.storage_relay import StorageRelayClient

        path = str(self._run_directory.checkpoint_url)
        if index not in self._relays_by_index:
            self._relays_by_index[index] = StorageRelayClient(
                Path(path), index, endpoints.addresses[index], endpoints.connection_config
            )
        return LAUNCHER_URL_PREFIX + path

    def _close_relays(self) -> None:
        while self._relays_by_index:
            self._relays_by_index.popitem()[1].close()

    def _has_local_kernels(self) -> bool:
        # With these variables the job's processes use another kernel cache than the launcher.
        has_own_cache = any(
            name.startswith(("NUMBA_", "XDG_CACHE_HOME")) for name in self._spec.env
        )
        return not has_own_cache and is_compiled()

    def _reserve_server_ports(self) -> tuple[list[str], list[int]]:
        """Returns each server's advertised host, and the id of its request."""
        spec, advertised_hosts, request_ids = self._spec, [], []
        for index, placement in enumerate(self._server_placements):
            agent = placement.agent
            address = spec.advertise.get(agent.host_name) or self._backend.get_address(agent)
            advertised_hosts.append(address.strip("[]"))
            request_ids.append(next(self._ids))
            bind_candidates = get_bind_candidates(spec, advertised_hosts[-1])
            port = spec.port + index if spec.port else 0
            agent.reserve_port(request_ids[-1], bind_candidates, port)
        return advertised_hosts, request_ids

    def _start_process(
        self,
        role: ProcessRole,
        index: int,
        placement: Placement,
        command: ProcessCommand,
        predecessor: ManagedProcess | None = None,
    ) -> ManagedProcess:
        history = predecessor.history if predecessor else RestartHistory()
        process = ManagedProcess(role, index, placement.agent, next(self._ids), history)
        self._live_processes_by_id[process.instance_id] = process
        # OpenBLAS, MKL and PyTorch all read OMP_NUM_THREADS.
        thread_count = self._backend.get_thread_count(placement.agent)
        placement.agent.start_process(
            process.instance_id,
            command.arguments,
            env=build_process_env(self._spec, placement.env, command, process.instance_id),
            default_env={"OMP_NUM_THREADS": str(thread_count), "PYTHONUNBUFFERED": "1"},
            gpu_index=placement.gpu_index,
        )
        return process

    def _receive_event(self, agent: AgentClient, event: AgentMessage) -> None:
        """Runs on an agent's reader thread, so that a slow stdout applies backpressure."""
        if event["kind"] != "output":
            self._callbacks.post(lambda: self._handle_event(agent, event))
        elif process := self._live_processes_by_id.get(event["id"]):
            self._write_output(process, event["stream"], event["data"].encode("latin-1"))

    def _write_output(self, process: ManagedProcess, stream_name: str, data: bytes) -> None:
        redacted_data = self._redactor.redact_bytes(data)
        self._run_directory.append_log(process.name, redacted_data)
        if stream_name == "stderr":
            process.append_stderr(redacted_data)
        if process.role == "worker" and stream_name == "stdout":  # The script's result, unchanged.
            self._console.write_output(process.instance_id, "stdout", data)
        else:
            self._console.write_output(process.instance_id, "stderr", redacted_data)

    def _handle_event(self, agent: AgentClient, event: AgentMessage) -> None:
        if agent.is_lost:
            return
        process = self._live_processes_by_id.get(event.get("id", -1))
        match event["kind"]:
            case "hello":
                agent.record_hello(event)
            case "disconnected":
                self._handle_host_loss(agent, event["reason"])
            case "error":
                raise JobError(f"on {agent.host_name}: {event['message']}")
            case "port_reserved":
                self._reserved_ports_by_id[event["id"]] = event["host"], event["port"]
            case "started" if process:
                process.record_start(event["pid"])
            case "stopped" | "continued" if process:
                process.record_stopped(event["kind"] == "stopped")
            case "exited" if process:
                self._record_exit(process, event["exit_code"])

    def _handle_host_loss(self, agent: AgentClient, reason: str) -> None:
        if agent.is_lost:
            return
        if not agent.is_closed:
            prefix = "lost" if agent.host_info else "cannot start on"
            self._host_failures.append(f"{prefix} {agent.host_name}: {reason}")
        agent.mark_lost()
        for process in list(self._live_processes_by_id.values()):
            if process.agent is agent:
                if not agent.is_remote and process.pid:
                    kill_process_group(process.pid)  # No agent is left to kill what it forked.
                process.record_failure(FailureReason.HOST_LOST, "was lost with its host")
                self._record_exit(process, None)

    def _record_exit(self, process: ManagedProcess, exit_code: int | None) -> None:
        del self._live_processes_by_id[process.instance_id]
        process.record_exit(exit_code)
        if process.role != "kernels":
            self._unhandled_exits.append(process)
