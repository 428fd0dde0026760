"""The definition of a run's samples per second, for every command that reports it.

It is the samples of the timed steps divided by the sum of their durations. A step lasts from the
end of the previous one, so stalls, evaluation and checkpoints count. Start-up, recoveries,
rolled-back steps and the warm-up steps of each launch do not.

The launcher imports this module, so it must not import pandas.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]

DEFAULT_WARM_UP = 1  # The first step includes the script's own start-up.


class TimedSteps(NamedTuple):
    """The row index, work (samples, tokens or steps) and duration of each timed step."""

    rows: NDArray[np.intp]
    work: FloatArray
    seconds: FloatArray

    @classmethod
    def select(
        cls,
        samples: ArrayLike,
        seconds: ArrayLike,
        warm_up: int,
        max_samples: float = math.inf,
        launch_rows: Sequence[int] = (0,),
    ) -> Self:
        """Select the steps that start before `max_samples`, given cumulative `samples`.

        The `warm_up` steps from each of `launch_rows` on are excluded.
        """
        sample_counts = compute_step_sample_counts(samples)
        is_timed = np.asarray(samples) - sample_counts < max_samples
        for row in launch_rows:
            is_timed[row : row + warm_up] = False
        rows = np.flatnonzero(is_timed)
        return cls(rows, sample_counts[rows], np.asarray(seconds, dtype=float)[rows])

    @property
    def throughput(self) -> float:
        """Work per second, or 0 if there is no timed step or a duration is missing."""
        seconds = self.seconds.sum()
        return float(self.work.sum() / seconds) if 0 < seconds < math.inf else 0.0


def select_timed_steps(
    steps: Mapping[str, Any],
    parameters: Mapping[str, Any],
    warm_up: int = DEFAULT_WARM_UP,
    max_samples: float = math.inf,
) -> TimedSteps:
    """Select from the columns samples, time and iter_time of a record with these `parameters`."""
    samples = np.asarray(steps["samples"], dtype=float)
    if warm_up and (update_frequency := get_geo_update_frequency(parameters)):
        # All steps of a geo exchange are recorded at one instant, so the first has the duration of
        # all. The warm-up is therefore every worker's first exchange, or none in a very short run.
        exchange_steps = update_frequency * parameters["workers"]
        is_short = np.count_nonzero(samples <= max_samples) < 2 * exchange_steps
        warm_up = 0 if is_short else math.ceil(warm_up / exchange_steps) * exchange_steps
    resume_times = [launch["first_step_began"] for launch in parameters.get("launches", [])[1:]]
    launch_rows = [0, *np.searchsorted(np.asarray(steps["time"]), resume_times).tolist()]
    seconds = np.asarray(steps["iter_time"]) / 1e3  # Native records are in milliseconds.
    return TimedSteps.select(samples, seconds, warm_up, max_samples, launch_rows)


def compute_step_sample_counts(samples: ArrayLike) -> FloatArray:
    """Return each step's sample count, given the cumulative `samples`.

    A record may start mid-job, so the first count is capped at the largest later one.
    """
    sample_counts = np.diff(np.asarray(samples, dtype=float), prepend=0)
    if len(sample_counts) > 1:
        sample_counts[0] = min(sample_counts[0], sample_counts[1:].max())
    return sample_counts


def get_geo_update_frequency(parameters: Mapping[str, Any]) -> int | None:
    """Return the steps per exchange of a recorded geo run, or None for any other mode."""
    return (parameters.get("strategy") or {}).get("update_frequency")
