"""Reads the shards' state. A failed read is how the coordinator detects a lost server."""

import asyncio
from collections.abc import Callable, Sequence

from psstrategy.goodput.noise import GradientNoise
from psstrategy.server.coordinator.shard_group import METADATA_SHARD_INDEX, ShardGroup
from psstrategy.server.coordinator.task_scope import TaskScope
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.noise import decode_noise
from psstrategy.transport.rpc import methods

_STATS_INTERVAL_SECONDS = 0.25


class ShardMonitor:
    def __init__(
        self,
        generation_id: int,
        shards: ShardGroup,
        tasks: TaskScope,
        get_idle_seconds: Callable[[], float],
    ) -> None:
        self._get_idle_seconds = get_idle_seconds
        self.shard_count = shards.shard_count
        self._generation_id, self._shards, self._tasks = generation_id, shards, tasks
        self._stats_per_shard: dict[int, pb.ServerStats] = {}
        for shard_index in range(shards.shard_count):
            tasks.start_task(self._read_stats_periodically(shard_index))

    def list_stats(self) -> list[pb.ServerStats]:
        """Return the latest stats of each shard that has responded, in shard order."""
        return [stats for _, stats in sorted(self._stats_per_shard.items())]

    async def refresh_stats(self) -> None:
        """An unreachable shard keeps its previous stats."""
        reads = map(self._read_stats, range(self.shard_count))
        await asyncio.gather(*reads, return_exceptions=True)

    def get_noise(self) -> GradientNoise | None:
        """Return the gradient noise as of the latest stats."""
        return _combine_noise_estimates(
            [
                stats.noise_estimate if stats and stats.HasField("noise_estimate") else None
                for stats in map(self._stats_per_shard.get, range(self.shard_count))
            ]
        )

    async def sample_noise(self, sampling_interval: int, round_count: int) -> GradientNoise | None:
        """Set the interval for the next `round_count` rounds, and return the current noise."""
        request = pb.SampleGradientNoiseRequest(
            generation=self._generation_id,
            round_count=round_count,
            sampling_interval=sampling_interval,
        )
        responses = await self._tasks.run_task(
            self._shards.broadcast_request(methods.SAMPLE_GRADIENT_NOISE, request)
        )
        return _combine_noise_estimates(
            [response.estimate if response.HasField("estimate") else None for response in responses]
        )

    async def read_pending_pushes(self) -> dict[int, pb.PendingPush]:
        """Return the staged pushes by rank. Every shard gets every push, so one suffices."""
        request = pb.ListPendingPushesRequest(generation=self._generation_id)
        response = await self._tasks.run_task(
            self._shards.call_shard(METADATA_SHARD_INDEX, methods.LIST_PENDING_PUSHES, request)
        )
        return {push.rank: push for push in response.pushes}

    async def _read_stats(self, shard_index: int) -> None:
        request = pb.GetStatsRequest(
            generation=self._generation_id, idle_seconds=self._get_idle_seconds()
        )
        response = await self._shards.call_shard(shard_index, methods.GET_STATS, request)
        self._stats_per_shard[shard_index] = response.stats

    async def _read_stats_periodically(self, shard_index: int) -> None:
        while True:
            await self._read_stats(shard_index)
            await asyncio.sleep(_STATS_INTERVAL_SECONDS)


def _combine_noise_estimates(
    estimate_per_shard: Sequence[pb.ShardNoiseEstimate | None],
) -> GradientNoise | None:
    """Return the noise of the whole model per sample, or None if a required estimate is missing."""
    if not (metadata_estimate := estimate_per_shard[METADATA_SHARD_INDEX]):
        return None
    if metadata_estimate.covers_whole_model:
        estimate_per_shard = [metadata_estimate]
    noises = [decode_noise(estimate.noise) for estimate in estimate_per_shard if estimate]
    if len(noises) < len(estimate_per_shard):
        return None
    squared_norm, variance, standard_error = map(sum, zip(*noises, strict=True))
    return GradientNoise(
        squared_norm, variance * metadata_estimate.samples_per_weight, standard_error
    )
