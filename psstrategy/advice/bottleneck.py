"""Attributes a job's step time to its causes."""

from typing import Literal, NamedTuple

from psstrategy.advice.steady_intervals import SteadyInterval
from psstrategy.goodput import Observation

Cause = Literal["data", "compute", "network", "server", "straggler"]


class TimeAttribution(NamedTuple):
    cause: Cause
    fraction: float
    """The fraction of the slowest worker's step."""
    source: int | None = None
    """A server's index or a worker's rank."""


def attribute_step_time(interval: SteadyInterval) -> list[TimeAttribution]:
    """Split the slowest worker's step by cause, in descending order of fraction."""
    phase_seconds, server_load = interval.phase_seconds, interval.server_load
    local_seconds = phase_seconds["data"] + phase_seconds["compute"]
    slowest_rank = int(local_seconds.idxmax())
    median_seconds = (
        phase_seconds.drop(slowest_rank) if len(phase_seconds) > 1 else phase_seconds
    ).median()
    data, compute = (
        min(median_seconds[phase], phase_seconds[phase][slowest_rank])
        for phase in ("data", "compute")
    )
    step_seconds = phase_seconds.loc[slowest_rank].sum()
    exchange_seconds = step_seconds - local_seconds[slowest_rank]
    server_seconds = (
        min(exchange_seconds, server_load.max() * interval.observation.step)
        if len(server_load)
        else 0.0
    )
    contention_seconds = min(
        exchange_seconds - server_seconds,
        max(_estimate_cpu_bound_seconds(interval.observation) - local_seconds[slowest_rank], 0),
    )
    contention_factor = 1 + contention_seconds / max(data + compute, 1e-9)
    attributions = [
        TimeAttribution("data", data * contention_factor / step_seconds),
        TimeAttribution("compute", compute * contention_factor / step_seconds),
        TimeAttribution(
            "network", (exchange_seconds - server_seconds - contention_seconds) / step_seconds
        ),
        TimeAttribution(
            "server",
            server_seconds / step_seconds,
            int(server_load.idxmax()) if len(server_load) else None,
        ),
        TimeAttribution(
            "straggler", (local_seconds[slowest_rank] - data - compute) / step_seconds, slowest_rank
        ),
    ]
    return sorted(attributions, key=lambda attribution: -attribution.fraction)


def _estimate_cpu_bound_seconds(observation: Observation) -> float:
    """Return the time for all local work on the shared cores. Workers record it as waiting."""
    if not (observation.cores and observation.worker_cpu):
        return 0.0
    # Messages cost a worker about as much as they cost the servers.
    cpu_seconds = min(observation.local, observation.worker_cpu - (observation.server_cpu or 0))
    return observation.workers * cpu_seconds / observation.cores
