"""Training strategies: the four modes, their configs and their file formats."""

from psstrategy.strategy.base import Strategy
from psstrategy.strategy.configs import (
    BuildStrategy,
    DistributeTranspilerConfig,
    HashName,
    RoundRobin,
    ServerRuntimeConfig,
)
from psstrategy.strategy.selection import as_strategy, parse_strategy
from psstrategy.strategy.settings import Mode, Settings
from psstrategy.strategy.strategies import (
    AsyncStrategy,
    GeoStrategy,
    HalfAsyncStrategy,
    StrategyFactory,
    SyncStrategy,
)
from psstrategy.strategy.trainer_config import TrainerRuntimeConfig

__all__ = [
    "AsyncStrategy",
    "BuildStrategy",
    "DistributeTranspilerConfig",
    "GeoStrategy",
    "HalfAsyncStrategy",
    "HashName",
    "Mode",
    "RoundRobin",
    "ServerRuntimeConfig",
    "Settings",
    "Strategy",
    "StrategyFactory",
    "SyncStrategy",
    "TrainerRuntimeConfig",
    "as_strategy",
    "parse_strategy",
]
