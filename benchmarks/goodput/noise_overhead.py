"""Measure the overhead of gradient noise sampling and step timing.

    python -m benchmarks.goodput.noise_overhead

A real server enables and disables the sampling in alternating blocks of steps of two real workers,
so that the machine's drift cancels. No option disables it, so this patches the server. The step
timer has a fixed cost per step, which is measured alone.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import socket
import time
import timeit

import numpy as np

import psstrategy as ps
from psstrategy.server import ServerOptions
from psstrategy.server.process import serve
from psstrategy.server.shard.noise_sampler import GradientNoiseSampler
from psstrategy.transport.control import JobControl
from psstrategy.transport.security import ConnectionConfig, generate_token
from psstrategy.worker import WorkerConfig
from psstrategy.worker.step_timer import StepTimer

WORKER_COUNT, STEPS_PER_BLOCK, DURATION_SECONDS = 2, 16, 8.0
# The dense size and the number of rows of width 16 per push. The workers compute nothing, which
# maximizes the relative overhead.
WORKLOADS = {"tiny": (100, 0), "dense 4 MB": (1_000_000, 0), "sparse": (20_000, 6_656)}


def is_instrumented(step: int) -> bool:
    return step // STEPS_PER_BLOCK % 2 == 0


def run_server(address: str, connection_config: ConnectionConfig) -> None:
    record_round, steps = GradientNoiseSampler.record_round, itertools.count()
    GradientNoiseSampler.record_round = lambda *args: (
        record_round(*args) if is_instrumented(next(steps)) else None
    )
    serve(ServerOptions(0, [address], WORKER_COUNT, connection_config, supervised=True))


def measure_step_timer_seconds() -> float:
    """Return the time of the timer's calls in a step with two pulls and a push."""
    timer, step_count = StepTimer(), 10_000

    def time_step() -> None:
        for _ in range(2):
            timer.begin_call()
            timer.end_call(is_pull=True)
        timer.begin_call(is_push=True)
        timer.end_step(1, (0, 0.0))

    return min(timeit.repeat(time_step, number=step_count)) / step_count


def run_worker(config: WorkerConfig, dense_size: int, row_count: int) -> tuple[float, float]:
    """Return the seconds per plain step, and the median ratio of instrumented to plain blocks."""
    with ps.connect(worker_config=config) as job:
        dense_table = job.dense("dense", np.zeros(dense_size), ps.optim.Adagrad())
        sparse_table = job.sparse("rows", 16, ps.optim.Adagrad())
        ids = np.arange(row_count) + job.rank * row_count // 2
        gradients = {dense_table: np.ones(dense_size, "float32")}
        if row_count:
            gradients[sparse_table] = ps.Rows(ids, np.ones((row_count, 16), "float32"))
        timestamps = [time.perf_counter()]
        while timestamps[-1] - timestamps[0] < DURATION_SECONDS:
            for _ in range(STEPS_PER_BLOCK):
                dense_table.pull()
                if row_count:
                    sparse_table.pull(ids)
                job.push(gradients)
            timestamps.append(time.perf_counter())
    block_seconds = np.diff(timestamps)[2 : (len(timestamps) - 3) // 2 * 2]
    instrumented_seconds, plain_seconds = block_seconds.reshape(-1, 2).T
    ratio = np.median(instrumented_seconds / plain_seconds)
    return np.median(plain_seconds) / STEPS_PER_BLOCK, ratio


def measure_overhead(dense_size: int, row_count: int) -> tuple[float, float]:
    """Run one job, and return worker 0's result."""
    context = multiprocessing.get_context("spawn")
    connection_config = ConnectionConfig(generate_token())
    with socket.socket() as reserved_socket, context.Pool(WORKER_COUNT + 1) as pool:
        reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        pool.apply_async(run_server, (address, connection_config))
        configs = [
            WorkerConfig([address], rank, WORKER_COUNT, connection_config)
            for rank in range(WORKER_COUNT)
        ]
        results = pool.starmap(run_worker, [(config, dense_size, row_count) for config in configs])
        with contextlib.closing(JobControl(address, connection_config)) as control:
            control.stop(save=False)
    return results[0]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, workload in WORKLOADS.items():
        seconds, ratio = measure_overhead(*workload)
        print(f"{name}: {seconds * 1e3:.2f} ms per step, {ratio - 1:+.1%} with noise sampling")
    print(f"step timer: {measure_step_timer_seconds() * 1e6:.1f} us per step")


if __name__ == "__main__":
    main()
