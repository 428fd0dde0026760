"""Selection of a strategy by a command-line argument, or by a bare config."""

from pathlib import Path

from psstrategy.strategy.base import Strategy, get_strategy_class
from psstrategy.strategy.configs import DistributeTranspilerConfig
from psstrategy.strategy.files import FILE_SUFFIXES
from psstrategy.strategy.strategies import (
    AsyncStrategy,
    GeoStrategy,
    HalfAsyncStrategy,
    SyncStrategy,
)
from psstrategy.strategy.validators import parse_decimal


def parse_strategy(text: str) -> Strategy:
    """Parse `sync`, `async`, `half-async[:S]`, `geo[:K]` or the path of a strategy file.

    S may be `none`, for no bound. Every failure raises `ValueError`, including an unreadable file.
    """
    if Path(text).suffix.lower() in FILE_SUFFIXES:
        try:
            return Strategy.load(text)
        except OSError as error:
            raise ValueError(f"cannot read the strategy file {text}: {error.strerror}") from None
    mode, colon, argument = text.partition(":")
    try:
        strategy_class = get_strategy_class(mode)
    except ValueError as error:
        raise ValueError(f"{error} A strategy file's name ends in .toml or .json.") from None
    if not colon:
        return strategy_class()
    if not strategy_class._parameter_names:
        raise ValueError(f"{strategy_class.mode} takes no number: only half-async:S and geo:K do")
    return strategy_class(**{strategy_class._parameter_names[0]: parse_decimal(argument)})


def as_strategy(source: Strategy | DistributeTranspilerConfig) -> Strategy:
    """Return a strategy unchanged, or the strategy that a bare config's flags select."""
    if isinstance(source, Strategy):
        return source
    if not isinstance(source, DistributeTranspilerConfig):
        raise TypeError(
            "strategy must come from StrategyFactory or be a DistributeTranspilerConfig, "
            f"not {type(source).__name__}"
        )
    strategy: Strategy
    if source.sync_mode:
        strategy = SyncStrategy()
    elif not source.runtime_split_send_recv:
        strategy = HalfAsyncStrategy()
    elif source.geo_sgd_mode:
        strategy = GeoStrategy(source.geo_sgd_need_push_nums)
    elif source.half_async:
        strategy = HalfAsyncStrategy()
    else:
        strategy = AsyncStrategy()
    strategy.set_program_config(source.copy())
    return strategy
