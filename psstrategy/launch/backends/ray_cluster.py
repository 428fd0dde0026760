"""The back end for a Ray cluster: each process has its own agent, in a placement group.

Ray schedules the agents and carries their messages. Tensors never pass through it.
"""

import contextlib
import logging
import math
import socket
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from psstrategy.checkpoint.redaction import redact_secrets
from psstrategy.errors import JobError
from psstrategy.launch.agent.client import AgentClient, AgentEventHandler
from psstrategy.launch.agent.connection import get_agent_timeout
from psstrategy.launch.backends.base import Backend, Placement, get_forwarded_env
from psstrategy.launch.backends.output_collector import OutputCollector
from psstrategy.launch.run_directory import DEFAULT_PARENT_DIRECTORY
from psstrategy.launch.spec import JobSpec, StrPath
from psstrategy.transport.addresses import parse_address

try:
    import ray
    from ray.exceptions import RayError
    from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise JobError("--ray requires Ray: pip install 'psstrategy[ray]'") from error

from psstrategy.launch.backends.ray_actor import ActorConnection, AgentActor

_CONNECT_TIMEOUT_SECONDS = 10.0
_BACKUP_DIRECTORY = "replaced"


class RayBackend(Backend):
    def __init__(self, spec: JobSpec, on_event: AgentEventHandler, run_dir: Path) -> None:
        super().__init__(spec, on_event)
        self._exit_stack = contextlib.ExitStack()
        script_path = Path(spec.script).absolute()
        self.script_path = str(script_path)
        if not ray.is_initialized():
            _connect_to_cluster(spec, run_dir)
            # Ray prints notices, such as a node's failure, to stdout, which is for workers only.
            self._exit_stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            self._exit_stack.callback(ray.shutdown)
        has_working_dir = bool(ray.get_runtime_context().runtime_env.get("working_dir"))
        if has_working_dir and script_path.is_relative_to(Path.cwd()):
            self.script_path = str(script_path.relative_to(Path.cwd()))
        self._collector: OutputCollector | None = None
        if has_working_dir:  # Workers run in a copy, which Ray deletes.
            self._collector = OutputCollector(Path.cwd(), run_dir / _BACKUP_DIRECTORY)
        self._collection_executor = ThreadPoolExecutor()
        self._collections: list[Future[None]] = []
        # By default half of the CPUs stay free, for the replacements of a lost node's processes.
        cpu_share = ray.available_resources().get("CPU", 0) / (spec.workers + spec.servers) / 2
        self._cpus_per_process = spec.ray_cpus or min(
            1.0, max(0.01, math.floor(cpu_share * 100) / 100)
        )
        self._server_agents: list[AgentClient] = []
        self._agents_by_rank: dict[int, AgentClient] = {}
        self._connections_by_agent: dict[AgentClient, ActorConnection] = {}
        self._groups_by_agent: dict[AgentClient, PlacementGroup] = {}

    def place_servers(self) -> list[Placement]:
        if not self._server_agents or any(agent.is_lost for agent in self._server_agents):
            for agent in self._server_agents:
                self._release_agent(agent)
            bundles = [{"CPU": self._cpus_per_process} for _ in range(self._spec.servers)]
            group = placement_group(bundles, strategy="SPREAD")
            self._server_agents = [
                self._start_agent(group, index, gpu_count=0, collector=None)
                for index in range(len(bundles))
            ]
        return [Placement(agent, get_forwarded_env()) for agent in self._server_agents]

    def place_worker(self, rank: int) -> Placement:
        if rank not in self._agents_by_rank or self._agents_by_rank[rank].is_lost:
            self.release_worker(rank)
            # One group per worker: the worker count changes, and a group cannot be resized.
            gpu_count = self._spec.ray_gpus
            bundle = {"CPU": self._cpus_per_process, **({"GPU": gpu_count} if gpu_count else {})}
            self._agents_by_rank[rank] = self._start_agent(
                placement_group([bundle]), 0, gpu_count, self._collector
            )
        return Placement(self._agents_by_rank[rank], get_forwarded_env())

    def release_worker(self, rank: int) -> None:
        if not (agent := self._agents_by_rank.pop(rank, None)):
            return
        if agent.is_lost or not agent.host_info:
            self._release_agent(agent)
            return
        agent.close()
        connection, group = self._connections_by_agent.pop(agent), self._groups_by_agent.pop(agent)

        def collect_and_release() -> None:
            try:
                agent.wait_closed()
                connection.collect_outputs()
            finally:
                remove_placement_group(group)

        self._collections.append(self._collection_executor.submit(collect_and_release))

    def get_address(self, agent: AgentClient) -> str:
        return agent.host_name

    def get_thread_count(self, agent: AgentClient) -> int:
        return max(1, int(self._cpus_per_process))

    def was_scheduled(self, agent: AgentClient) -> bool:
        return agent.host_info is not None

    def close(self) -> None:
        with self._exit_stack:
            for rank in list(self._agents_by_rank):
                self.release_worker(rank)
            super().close()
            for agent in list(self._groups_by_agent):
                self._release_agent(agent)
            self._collection_executor.shutdown()
            for collection in self._collections:
                collection.result()

    def _start_agent(
        self,
        group: PlacementGroup,
        bundle_index: int,
        gpu_count: float,
        collector: OutputCollector | None,
    ) -> AgentClient:
        actor_class = ray.remote(AgentActor).options(
            num_cpus=self._cpus_per_process,
            num_gpus=gpu_count,
            max_concurrency=3,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
        )
        resources = f"{self._cpus_per_process:g} CPUs"
        if gpu_count:
            resources += f" and {gpu_count:g} GPUs"
        timeout_seconds = get_agent_timeout(self._spec)
        actor = actor_class.remote(timeout_seconds)
        connection = ActorConnection(
            actor, f"a Ray node with {resources} free", timeout_seconds, collector
        )
        agent = AgentClient(connection, self._on_event, timeout_seconds)
        self.agents.append(agent)
        self._connections_by_agent[agent], self._groups_by_agent[agent] = connection, group
        return agent

    def _release_agent(self, agent: AgentClient) -> None:
        agent.close()
        del self._connections_by_agent[agent]
        group = self._groups_by_agent.pop(agent)
        if group not in self._groups_by_agent.values():
            remove_placement_group(group)


def list_excluded_paths(spec: JobSpec, run_dir: Path) -> list[str]:
    """What Ray must not ship. The list goes to the cluster, so it must not contain a URL."""
    working_dir = Path.cwd()
    candidates: list[StrPath | None]
    candidates = [DEFAULT_PARENT_DIRECTORY, run_dir, spec.tls_key]
    candidates += [spec.checkpoint_url, spec.init_url]
    excluded_paths = [
        Path(path).absolute() for path in candidates if path and "://" not in str(path)
    ]
    return [
        f"/{path.relative_to(working_dir)}"
        for path in excluded_paths
        if path != working_dir and path.is_relative_to(working_dir)
    ]


def _connect_to_cluster(spec: JobSpec, run_dir: Path) -> None:
    runtime_env = {"working_dir": str(Path.cwd()), "excludes": list_excluded_paths(spec, run_dir)}
    address = str(spec.ray)
    try:
        if ":" in address and "://" not in address:
            # Ray would retry a mistyped address for many minutes.
            socket.create_connection(parse_address(address), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(
            address=address,
            runtime_env=runtime_env,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (RuntimeError, OSError, RayError) as error:
        message = f"cannot use the Ray cluster at {address}: {error}"
        raise JobError(redact_secrets(message, address)) from None
