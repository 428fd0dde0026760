"""An in-process test cluster: real gRPC servers and workers, on threads."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psstrategy as ps
from psstrategy.server import ServerOptions
from psstrategy.server.process import run_server
from psstrategy.strategy import parse_strategy
from psstrategy.transport.control import JobControl
from psstrategy.transport.security import ConnectionConfig, generate_token
from psstrategy.worker import WorkerConfig

MODES = ("sync", "async", "half-async", "geo")


def strategy(
    mode="sync", program=None, build=None, trainer=None, server=None, rpc_timeout_seconds=30
):
    job_strategy = parse_strategy(mode)
    job_strategy.set_program_config(program or {})
    job_strategy.set_build_strategy(build or {})
    job_strategy.set_trainer_runtime_config(
        {"rpc_deadline": int(rpc_timeout_seconds * 1000)} | (trainer or {})
    )
    job_strategy.set_server_runtime_config(server or {})
    return job_strategy


def reserve_address(stack):
    """Reserve a port with a bound, non-listening socket. gRPC can still bind it."""
    bound_socket = stack.enter_context(socket.socket())
    bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound_socket.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{bound_socket.getsockname()[1]}"


class Cluster(contextlib.ExitStack):
    def __init__(
        self, workers=1, servers=1, heartbeat_timeout=16.0, tls=None, addresses=None, **options
    ):
        super().__init__()
        self.workers, self.options = workers, {"supervised": True} | options
        self.connection_config = ConnectionConfig(
            generate_token(), tls, heartbeat_timeout=heartbeat_timeout
        )
        self.addresses = addresses or [reserve_address(self) for _ in range(servers)]
        self.services, self._exit_stacks = {}, {}
        self.event_loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self.event_loop.run_forever, daemon=True)
        thread.start()
        self.callback(self.event_loop.close)
        self.callback(thread.join)
        self.callback(self.event_loop.call_soon_threadsafe, self.event_loop.stop)
        self.callback(lambda: self._wait(self._stop_all()))
        for index in range(len(self.addresses)):
            self.start(index)

    def start(self, index):
        options = ServerOptions(
            index, self.addresses, self.workers, self.connection_config, **self.options
        )
        self._exit_stacks[index] = exit_stack = contextlib.AsyncExitStack()
        startup = exit_stack.enter_async_context(run_server(options, has_launcher=True))
        self.services[index] = self._wait(startup).shard_service

    def stop(self, index):
        self._wait(self._exit_stacks.pop(index).aclose())

    def restart(self, index):
        self.stop(index)
        self.start(index)

    def store(self, index=0):
        return self.services[index].shard.store

    def connect(self, strategy_or_mode="sync", rank=0, addresses=None):
        job_strategy = (
            strategy(strategy_or_mode) if isinstance(strategy_or_mode, str) else strategy_or_mode
        )
        config = WorkerConfig(
            addresses or self.addresses, rank, self.workers, self.connection_config
        )
        return ps.connect(job_strategy, worker_config=config)

    def run(self, script, strategy_or_mode="sync"):
        """Run `script(job)` as every worker. Returns the results by rank."""

        def run_worker(rank):
            with self.connect(strategy_or_mode, rank) as job:
                return script(job)

        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(run_worker, range(self.workers)))

    def poll(self, **poll_arguments):
        with contextlib.closing(JobControl(self.addresses[0], self.connection_config)) as control:
            return control.poll(timeout=30, **poll_arguments)

    def _wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.event_loop).result()

    async def _stop_all(self):
        for exit_stack in self._exit_stacks.values():
            await exit_stack.aclose()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)


def train(script, strategy_or_mode="sync", workers=1, servers=1, **options):
    with Cluster(workers, servers, **options) as cluster:
        return cluster.run(script, strategy_or_mode)


class SimulatedCrash(BaseException):
    """Unwinds a worker's script after `simulate_crash`."""


def simulate_crash(job):
    """End the worker as SIGKILL would: its connections close, and its script stops."""
    job.probe.simulate_crash()
    raise SimulatedCrash


class Counter:
    """A minimal stateful object for `job.track`."""

    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
