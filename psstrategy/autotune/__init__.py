"""Search for the fastest configuration of a training script. See docs/autotuning.md."""

from psstrategy.autotune.autotuner import Autotuner
from psstrategy.autotune.resources import ResourceManager

__all__ = ["Autotuner", "ResourceManager"]
