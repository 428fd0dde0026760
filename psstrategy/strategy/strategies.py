"""The four strategies and their factory."""

from typing import Any

from psstrategy.strategy.base import Strategy
from psstrategy.strategy.base_config import Config
from psstrategy.strategy.configs import DistributeTranspilerConfig
from psstrategy.strategy.settings import Mode
from psstrategy.strategy.validators import allow_none, integer_validator


class SyncStrategy(Strategy):
    """One optimizer step per round, on the weighted mean of all workers' gradients."""

    mode = Mode.SYNC


class AsyncStrategy(Strategy):
    """Pushes are queued, sent in the background and applied on arrival."""

    mode = Mode.ASYNC


class HalfAsyncStrategy(Strategy):
    """Pushes are applied on arrival, and each worker's lead over the slowest is bounded."""

    mode = Mode.HALF_ASYNC
    _parameter_names = ("max_staleness",)

    def __init__(self, max_staleness: int | None = 8) -> None:
        super().__init__()
        self.max_staleness = max_staleness

    @property
    def max_staleness(self) -> int | None:
        """Maximum lead of a worker over the slowest active one, in steps. None: unbounded."""
        return self._max_staleness

    @max_staleness.setter
    def max_staleness(self, step_count: int | None) -> None:
        self._max_staleness = allow_none(integer_validator(0))("max_staleness", step_count)


class GeoStrategy(Strategy):
    """Workers train locally and exchange parameter deltas every `update_frequency` steps."""

    mode = Mode.GEO
    _parameter_names = ("update_frequency",)

    def __init__(self, update_frequency: int = 100) -> None:
        super().__init__()
        self.update_frequency = update_frequency

    @property
    def update_frequency(self) -> int:
        """Local steps between exchanges."""
        return self._program_config.geo_sgd_need_push_nums

    @update_frequency.setter
    def update_frequency(self, step_count: int) -> None:
        step_count = integer_validator(1)("update_frequency", step_count)
        self._program_config.geo_sgd_need_push_nums = step_count

    def _get_mode_overrides(self, section: str) -> dict[str, Any]:
        overrides = super()._get_mode_overrides(section)
        if section == "program_config":
            overrides["geo_sgd_need_push_nums"] = self.update_frequency
        return overrides

    def _validate_config(self, config: Config) -> None:
        if isinstance(config, DistributeTranspilerConfig) and config.enable_dc_asgd:
            raise ValueError(
                "enable_dc_asgd corrects gradients on the servers, and in geo mode none reach "
                "them: disable it, or choose async or half-async"
            )


class StrategyFactory:
    """Creates a strategy of each mode with default configs."""

    @staticmethod
    def create_sync_strategy() -> SyncStrategy:
        return SyncStrategy()

    @staticmethod
    def create_async_strategy() -> AsyncStrategy:
        return AsyncStrategy()

    @staticmethod
    def create_half_async_strategy(max_staleness: int | None = 8) -> HalfAsyncStrategy:
        return HalfAsyncStrategy(max_staleness)

    @staticmethod
    def create_geo_strategy(update_frequency: int = 100) -> GeoStrategy:
        return GeoStrategy(update_frequency)
