"""The cost model of a step of a parameter-server job, and the priors of its parameters.

A worker does `local` work on each batch. Every `fold` batches it exchanges with every server,
which costs both sides time per message and per byte. The step time has three lower bounds:

    round trip = one worker's local work, its messages and one server's response
    server     = the time of the busiest server, which serves all workers in turn
    cores      = the CPU time of all processes divided by the cores that they share

In sync, local work and the exchange add up, because all workers do each at the same time.
Half-async and geo run at the largest bound. Async also overlaps the push with local work.

One formula predicts every metric that a run measures, so each metric constrains some parameters
and a single run identifies most of them. Quantities are logarithms; `*_odds` are of fractions.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from psstrategy.goodput.regression import (
    Effect,
    LinearEffect,
    NoiseEffect,
    Quantities,
    SmoothEffect,
)
from psstrategy.goodput.timings import FloatArray

MODES = ("sync", "half-async", "async", "geo")
METRICS = ("step", "local", "server_busy", "server_cpu", "worker_cpu")
_SYNC, _HALF_ASYNC, _ASYNC, _GEO = range(4)
# Two hypotheses for the odds that local time is CPU time: a script mostly computes or mostly waits.
CPU_BOUND_ODDS = (30.0, 0.05)
# The prior for a batch's fixed cost, in samples. A CPU saturates at a smaller batch than a GPU.
_CPU_OVERHEAD_SAMPLES, _ACCELERATOR_OVERHEAD_SAMPLES = 32, 128
_NOISE_SD_PER_METRIC = {
    "step": 0.03,
    "local": 0.02,
    "server_busy": 0.12,
    "server_cpu": 0.08,
    "worker_cpu": 0.06,
}


@dataclass(frozen=True)
class Queries:
    """Configurations, each with the index in `METRICS` of the metric to predict."""

    workers: FloatArray
    servers: FloatArray
    relative_batch_size: FloatArray  # Over the geometric mean of the measured sizes.
    mode: NDArray[np.int_]
    fold: FloatArray
    exchange_bytes: FloatArray
    cores: FloatArray
    is_multi_host: FloatArray  # 1 if the job spans hosts.
    metric_index: NDArray[np.int_]


def compute_log_metric(quantities: Quantities, query: Queries) -> FloatArray:
    """Return each query's metric, in log seconds per batch of one worker."""
    values = {name: np.exp(np.clip(value, -40, 40)) for name, value in quantities.items()}
    fractions = {
        name.removesuffix("_odds"): odds / (1 + odds)
        for name, odds in values.items()
        if name.endswith("_odds")
    }
    workers, servers, fold = query.workers, query.servers, query.fold

    local = (values["fixed"] + values["per_sample"] * query.relative_batch_size) * values["local"]
    # Processes that share a core evict each other's cache lines.
    cache_penalty = np.maximum((workers + servers) / query.cores, 1) ** fractions["cache_miss"]
    cpu_time = local * fractions["cpu_bound"] * cache_penalty
    idle_time = local * (1 - fractions["cpu_bound"])  # Waiting for a disk or an accelerator.
    local = cpu_time + idle_time

    # With several servers a push is staged on all and then committed. A row pull adds a trip.
    row_pulls = fractions["row_pull"]
    round_trips = 1 + (servers > 1) + row_pulls
    message_count = round_trips * servers * values["messages"]
    send_message_time = (
        values["sent_message"] * message_count * servers ** -fractions["send_batching"]
    )
    worker_comm_time = (
        cache_penalty
        * (values["call"] + send_message_time + values["sent_byte"] * query.exchange_bytes)
        / fold
    )
    apply_time = (values["apply"] * servers + values["applied_byte"] * query.exchange_bytes) / fold
    # Messages that come close together share the cost of waking a thread.
    serve_message_time = (
        values["served_message"] * message_count * workers ** -fractions["serve_batching"]
    )
    server_cpu_time = (
        apply_time + (serve_message_time + values["served_byte"] * query.exchange_bytes) / fold
    )
    per_server_time = (
        server_cpu_time + values["wire_byte"] * query.exchange_bytes / fold
    ) / servers
    round_trip_time = worker_comm_time + per_server_time + values["latency"] * round_trips / fold
    effective_cores = query.cores * values["core_efficiency"]
    comm_cpu_bound = workers * (worker_comm_time + server_cpu_time) / effective_cores
    compute_cpu_bound = workers * cpu_time / effective_cores
    norm_order = 1 + values["norm_order"]

    contended_local = idle_time + _compute_soft_max(2 * norm_order, cpu_time, compute_cpu_bound)
    slowest_local = contended_local * (1 + values["straggling"] * np.sqrt(np.log(workers) / fold))
    queued_round_trip = round_trip_time + (workers - 1) * per_server_time * fractions["queueing"]
    # Workers desynchronize within a round, so some messages overlap other workers' local work.
    serial_comm_time = comm_cpu_bound * (1 - fractions["overlap"] * (1 - 1 / workers))
    sync_step = _compute_soft_max(
        2 * norm_order,
        slowest_local + _compute_soft_max(norm_order, queued_round_trip, serial_comm_time),
        comm_cpu_bound + compute_cpu_bound,
    )

    blocking_fraction = np.where(query.mode == _ASYNC, fractions["async_blocking"], 1.0)
    worker_bound = _compute_soft_max(
        norm_order,
        local + blocking_fraction * round_trip_time,
        round_trip_time * (query.mode == _ASYNC),
    )
    async_step = _compute_soft_max(
        norm_order,
        worker_bound,
        (workers - 1) * per_server_time,
        comm_cpu_bound + compute_cpu_bound,
    )

    step = np.where(query.mode == _SYNC, sync_step, async_step) * values["step"]
    # A worker also waits for a core inside its calls, so local time shows only some contention.
    measured_local = local * (contended_local / local) ** fractions["contention_in_local"]
    metrics = step, measured_local, apply_time, server_cpu_time, cpu_time + worker_comm_time
    return np.log(np.choose(query.metric_index, metrics)) + quantities["noise"]


def make_effects(
    local_seconds: float, batch_size: float, has_sparse_rows: bool, cpu_bound_odds: float
) -> list[Effect[Queries]]:
    """Return priors in seconds, calibrated on one host, for a typical measured batch."""
    overhead_samples = (
        _CPU_OVERHEAD_SAMPLES if cpu_bound_odds > 1 else _ACCELERATOR_OVERHEAD_SAMPLES
    )
    priors = {
        "fixed": (local_seconds * overhead_samples / (overhead_samples + batch_size), 1.0),
        "per_sample": (local_seconds * batch_size / (overhead_samples + batch_size), 1.0),
        "cpu_bound_odds": (cpu_bound_odds, 1.5),
        "row_pull_odds": (4.0 if has_sparse_rows else 0.02, 1.0),
        "cache_miss_odds": (0.15, 0.4),
        "send_batching_odds": (0.25, 0.4),
        "serve_batching_odds": (0.2, 0.4),
        "contention_in_local_odds": (1.5, 0.6),
        "call": (1.5e-4, 0.7),
        "sent_message": (7e-5, 0.7),
        "served_message": (7e-5, 0.7),
        "apply": (7e-5, 1.0),
        "sent_byte": (2e-10, 1.2),
        "applied_byte": (1e-10, 1.5),
        "served_byte": (5e-11, 1.5),
        "wire_byte": (2e-11, 1.5),
        "latency": (5e-5, 2.0),
        "core_efficiency": (0.9, 0.08),
        "norm_order": (2.0, 0.4),
        "straggling": (0.03, 0.6),
        "queueing_odds": (2.0, 0.8),
        "overlap_odds": (0.2, 0.8),
        "async_blocking_odds": (4.0 if has_sparse_rows else 0.4, 1.0),
    }
    return [
        *(
            LinearEffect(name, lambda _: 1.0, np.log(median), sd)
            for name, (median, sd) in priors.items()
        ),
        # A slower processor slows every part of an exchange alike.
        LinearEffect(
            ("call", "messages", "apply", "sent_byte", "applied_byte"), lambda _: 1.0, 0, 0.5
        ),
        LinearEffect("messages", lambda query: query.is_multi_host, 1.0, 0.3),
        LinearEffect("wire_byte", lambda query: query.is_multi_host, 3.5, 1.2),
        LinearEffect("served_byte", lambda query: query.is_multi_host, 2.5, 0.7),
        LinearEffect("latency", lambda query: query.is_multi_host, 1.5, 1.2),
        # A geo worker runs the optimizer on each batch.
        LinearEffect("call", lambda query: query.mode == _GEO, 2.0, 1.5),
        LinearEffect("local", lambda query: np.log(query.workers), 0.0, 0.02),
        SmoothEffect("local", lambda query: [np.log(query.relative_batch_size)], 0.06),
        SmoothEffect(
            "step",
            lambda query: [np.log(query.workers), np.log(query.servers), 3.0 * query.mode],
            0.04,
        ),
        SmoothEffect(
            "messages", lambda query: [np.log(query.workers) / 2, np.log(query.servers) / 2], 0.1
        ),
        NoiseEffect(
            "noise",
            1.0,
            lambda query: np.array([_NOISE_SD_PER_METRIC[name] for name in METRICS])[
                query.metric_index
            ],
        ),
        LinearEffect("noise", lambda _: 0.0, 0, 1),
    ]


def _compute_soft_max(norm_order: FloatArray, *times: FloatArray) -> FloatArray:
    """Return the p-norm of `times`: between their maximum and sum, as overlap is imperfect."""
    stacked_times = np.array(np.broadcast_arrays(*times))
    longest = stacked_times.max(axis=0)
    return longest * ((stacked_times / longest) ** norm_order).sum(axis=0) ** (1 / norm_order)
