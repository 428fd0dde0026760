"""Speed-up forecasts and bottleneck analysis from run records. See docs/advice.md."""

from psstrategy.advice.bottleneck import TimeAttribution, attribute_step_time
from psstrategy.advice.forecast import ScalingOption, SpeedupForecast
from psstrategy.advice.steady_intervals import (
    SteadyInterval,
    find_steady_intervals,
    get_script_name,
    observations,
)

__all__ = [
    "ScalingOption",
    "SpeedupForecast",
    "SteadyInterval",
    "TimeAttribution",
    "attribute_step_time",
    "find_steady_intervals",
    "get_script_name",
    "observations",
]
