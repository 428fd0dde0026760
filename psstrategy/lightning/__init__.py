"""Training with Lightning: `Trainer(strategy=ParameterServerStrategy())`."""

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "psstrategy.lightning needs Lightning: pip install 'psstrategy[lightning]'"
    ) from error

from psstrategy.lightning.strategy import ParameterServerStrategy

__all__ = ["ParameterServerStrategy"]
