"""Forecasts speed-ups over a measured configuration, and selects the next one to try."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from psstrategy.advice.steady_intervals import SteadyInterval
from psstrategy.goodput import JobTimeModel
from psstrategy.goodput.batch_choice import MIN_GOODPUT_GAIN
from psstrategy.goodput.timings import FloatArray

_BATCH_SIZE_FACTORS = 2 ** np.arange(7)


class ScalingOption(NamedTuple):
    worker_count: int
    server_count: int
    batch_size: int
    speedup: float


@dataclass(frozen=True)
class SpeedupForecast:
    """A speed-up is in goodput where the base's gradient noise is known, else in throughput."""

    model: JobTimeModel
    base: SteadyInterval
    core_count: float | None = None
    """The cores that all processes share. None means as many as `base` had."""

    @classmethod
    def fit(
        cls, intervals: Sequence[SteadyInterval], core_count: float | None = None
    ) -> "SpeedupForecast":
        """Fit to `intervals`. The last one becomes `base`."""
        return cls(
            JobTimeModel.fit(interval.observation for interval in intervals),
            intervals[-1],
            core_count,
        )

    def predict_speedup(
        self, workers: ArrayLike, servers: ArrayLike, batch_size: ArrayLike
    ) -> FloatArray:
        base, noise = self.base.observation, self.base.noise
        ratio = self.model.throughput(workers, servers, batch_size, cores=self.core_count)
        ratio = ratio / self.model.throughput()
        if noise is None:
            return ratio
        base_global_batch = base.workers * base.batch_size * base.fold
        global_batch = np.multiply(workers, batch_size, dtype=float) * base.fold
        return (
            ratio
            * noise.compute_gain(global_batch, base_global_batch)
            * base_global_batch
            / global_batch
        )

    def build_speedup_table(self) -> pd.DataFrame:
        """Return the columns workers, servers, speedup and extrapolates, at the base batch size."""
        observations = self.model.observations
        counts = [
            _list_candidate_counts([observation.workers for observation in observations], 8),
            _list_candidate_counts([observation.servers for observation in observations], 4),
        ]
        table = pd.MultiIndex.from_product(counts, names=["workers", "servers"]).to_frame(False)
        configuration = table["workers"], table["servers"], self.base.observation.batch_size
        extrapolates = self.model.interval(*configuration).extrapolates
        return table.assign(speedup=self.predict_speedup(*configuration), extrapolates=extrapolates)

    def find_best_layout(self) -> ScalingOption:
        """Return the base layout if it is within 5% of the best, else the smallest that is."""
        base, table = self.base.observation, self.build_speedup_table()
        near_best = table[table["speedup"] * MIN_GOODPUT_GAIN >= table["speedup"].max()]
        base_rows = near_best[
            (near_best["workers"] == base.workers) & (near_best["servers"] == base.servers)
        ]
        near_best = base_rows if len(base_rows) else near_best
        cost = (
            near_best["workers"]
            + near_best["servers"]
            - near_best["speedup"] / near_best["speedup"].max() / 2
        )
        worker_count, server_count, speedup, _ = near_best.loc[cost.idxmin()]
        return ScalingOption(
            int(worker_count), int(server_count), round(base.batch_size), float(speedup)
        )

    def find_best_batch_size(self, layout: ScalingOption) -> ScalingOption | None:
        """Return a larger batch size with over 5% more goodput, or None if none is known."""
        if self.base.noise is None:
            return None
        batch_sizes = layout.batch_size * _BATCH_SIZE_FACTORS
        speedups = self.predict_speedup(layout.worker_count, layout.server_count, batch_sizes)
        best_index = int(speedups.argmax())
        if speedups[best_index] <= MIN_GOODPUT_GAIN * layout.speedup:
            return None
        return layout._replace(
            batch_size=int(batch_sizes[best_index]), speedup=float(speedups[best_index])
        )


def _list_candidate_counts(measured_counts: list[int], min_upper_bound: int) -> list[int]:
    """Return `measured_counts` and the powers of two up to twice the largest of them."""
    return sorted(
        {
            *measured_counts,
            *(
                2**exponent
                for exponent in range(max(2 * max(measured_counts), min_upper_bound).bit_length())
            ),
        }
    )
