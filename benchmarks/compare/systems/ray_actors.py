"""A parameter server as Ray actors."""

import logging
import sys
from typing import Any

import ray

from benchmarks.compare.driver import run_workloads
from benchmarks.compare.isolation import require_isolation
from benchmarks.compare.systems.ray_server import NumpyServer
from benchmarks.compare.systems.rpc_server import RemoteClient
from benchmarks.compare.task import Task


class WorkerActor:
    def run_task(self, server: Any, task: Task, rank: int) -> None:
        def call_server(method: str, *arguments: Any) -> Any:
            return ray.get(getattr(server, method).remote(*arguments))

        run_workloads(RemoteClient(call_server, rank), task, rank)


def main(directory: str) -> None:
    require_isolation()
    task = Task.load(directory)
    ray.init(
        address="local",
        num_cpus=task.worker_count + 1,
        # Set explicitly, or Ray would query cloud metadata addresses about accelerators.
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=2**30,
        _temp_dir=str(task.get_path("r")),  # Short, as socket paths go under it.
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    try:
        server = ray.remote(num_cpus=0)(NumpyServer).remote()
        workers: list[Any] = [
            ray.remote(num_cpus=0)(WorkerActor).remote() for _ in range(task.worker_count)
        ]
        ray.get([worker.run_task.remote(server, task, rank) for rank, worker in enumerate(workers)])
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
