"""A step-time model that extrapolates to larger clusters and gives prediction intervals."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psstrategy.goodput import cost_model
from psstrategy.goodput.cost_model import Configurations
from psstrategy.goodput.regression import Regression, compute_margin
from psstrategy.goodput.timings import (
    FloatArray,
    Timings,
    validate_configurations,
    validate_timings,
)

MAX_ROWS = 10_000
_CHUNK_ROWS = 2048  # Rows predicted at once. Each takes a few hundred floats of features.


class PredictionInterval(NamedTuple):
    """Bounds in seconds on a new measurement, and where they depend mostly on the priors."""

    low: FloatArray
    high: FloatArray
    extrapolates: NDArray[np.bool_]


class StepTimeModel:
    """Seconds per step for any placement and batch size. Immutable, so threads may share one.

    >>> model = StepTimeModel.fit([1, 1, 2], [1, 2, 4], [32, 64, 32], [.1, .15, .1], [.1, .16, .3])
    >>> model.predict(2, 4, [32, 64]).round(1)
    array([0.3, 0.3])
    >>> model.interval([2, 8], [4, 32], 32).extrapolates
    array([False,  True])
    """

    def __init__(self, timings: Timings) -> None:
        self.timings = timings = Timings(*np.array(validate_timings(*timings)))
        if (row_count := len(timings.num_nodes)) > MAX_ROWS:
            raise ValueError(
                f"{row_count} rows of timings exceed the limit of {MAX_ROWS}: "
                "average them per configuration, as TimingProfile does"
            )
        self._mean_log_batch_size = np.log(timings.atomic_bsz).mean()
        self._measured = measured = self._make_configurations(*timings[:3])
        # Compute is measured by itself, so it is fitted first and the step fit builds on it.
        self._compute_fit = Regression(
            cost_model.predict_log_compute_time,
            cost_model.make_compute_effects(timings),
            measured,
            np.log(timings.accum_step_time),
        )
        measured, log_step_times = (
            self._attach_compute_time(measured),
            np.log(timings.optim_step_time),
        )
        candidates = [
            (
                Regression(
                    cost_model.predict_log_step_time,
                    make_effects(timings),
                    measured,
                    log_step_times,
                ),
                log_odds,
            )
            for make_effects, log_odds in cost_model.NETWORK_HYPOTHESES
        ]
        self._step_fit, _ = max(
            candidates, key=lambda candidate: candidate[0].log_evidence + candidate[1]
        )

    @classmethod
    def fit(
        cls,
        num_nodes: ArrayLike,
        num_replicas: ArrayLike,
        atomic_bsz: ArrayLike,
        accum_step_time: ArrayLike,
        optim_step_time: ArrayLike,
    ) -> Self:
        """Fit to mean step times in seconds, one per configuration. One is enough."""
        return cls(
            validate_timings(num_nodes, num_replicas, atomic_bsz, accum_step_time, optim_step_time)
        )

    def predict(
        self, num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
    ) -> FloatArray:
        """Seconds for a step that also exchanges gradients and runs the optimizer."""
        configuration = num_nodes, num_replicas, atomic_bsz
        return np.asarray(np.exp(self._map_chunks(self._predict_log_step_time, *configuration)))

    def predict_accum(
        self, num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
    ) -> FloatArray:
        """Seconds for a step that only accumulates gradients."""
        configuration = num_nodes, num_replicas, atomic_bsz
        return np.asarray(np.exp(self._map_chunks(self._predict_log_compute_time, *configuration)))

    def interval(
        self,
        num_nodes: ArrayLike,
        num_replicas: ArrayLike,
        atomic_bsz: ArrayLike,
        confidence: float = 0.9,
    ) -> PredictionInterval:
        """Return the range that contains a measured step time with probability `confidence`."""
        configuration = num_nodes, num_replicas, atomic_bsz
        median = self.predict(*configuration)
        compute_log_margin = partial(self._compute_log_margin, confidence=confidence)
        margin = np.exp(self._map_chunks(compute_log_margin, *configuration))
        extrapolates = self._map_chunks(self._is_extrapolation, *configuration)
        return PredictionInterval(median / margin, median * margin, extrapolates)

    def __reduce__(self) -> tuple[type[Self], tuple[Timings]]:
        # The fit is deterministic and quick, so the timings are the whole state.
        return type(self), (self.timings,)

    def _map_chunks(
        self, function: Callable[[Configurations], NDArray[Any]], *configuration: ArrayLike
    ) -> NDArray[Any]:
        """Apply `function` to the broadcast configurations, a chunk at a time."""
        columns = np.array(validate_configurations(*configuration))
        flat_columns = columns.reshape(3, columns[0].size)
        chunks = np.array_split(flat_columns, flat_columns.shape[1] // _CHUNK_ROWS + 1, axis=1)
        results = [function(self._make_configurations(*chunk)) for chunk in chunks]
        return np.concatenate(results).reshape(columns.shape[1:])

    def _make_configurations(
        self, nodes: FloatArray, replicas: FloatArray, batch_size: FloatArray
    ) -> Configurations:
        return Configurations(
            np.log(nodes), np.log(replicas), np.log(batch_size) - self._mean_log_batch_size
        )

    def _predict_log_compute_time(self, configs: Configurations) -> FloatArray:
        return self._compute_fit.predict_mean(configs, len(configs.log_nodes))

    def _attach_compute_time(
        self, configs: Configurations, shift: FloatArray | float = 0.0
    ) -> Configurations:
        return replace(configs, log_compute_time=self._predict_log_compute_time(configs) + shift)

    def _predict_log_step_time(
        self, configs: Configurations, shift: FloatArray | float = 0.0
    ) -> FloatArray:
        return self._step_fit.predict_mean(
            self._attach_compute_time(configs, shift), len(configs.log_nodes)
        )

    def _compute_log_margin(self, configs: Configurations, confidence: float) -> FloatArray:
        """Combine the uncertainty of the step fit, that of the compute fit, and the noise."""
        row_count = len(configs.log_nodes)
        compute_sd, _ = self._compute_fit.predict_uncertainty(configs, row_count)
        propagated_sd = self._predict_log_step_time(
            configs, compute_sd
        ) - self._predict_log_step_time(configs)
        step_sd, noise = self._step_fit.predict_uncertainty(
            self._attach_compute_time(configs), row_count
        )
        model_sd = np.hypot(step_sd, propagated_sd)
        return compute_margin(model_sd, noise, confidence)

    def _is_extrapolation(self, configs: Configurations) -> NDArray[np.bool_]:
        """True outside the measured batch sizes, or the measured placements of the same kind."""
        extrapolates = ~_is_within_range(configs.log_batch_size, self._measured.log_batch_size)
        for placement_kind in range(3):
            is_requested, is_measured = (
                _classify_placement(configs) == placement_kind,
                _classify_placement(self._measured) == placement_kind,
            )
            for axis in ("log_nodes", "log_replicas", "log_replicas_per_node"):
                extrapolates |= is_requested & ~_is_within_range(
                    getattr(configs, axis), getattr(self._measured, axis)[is_measured]
                )
        return extrapolates


def _classify_placement(configs: Configurations) -> NDArray[np.int_]:
    """Return 0 for one replica, 1 for one node and 2 for several, whose network costs differ."""
    return np.select([configs.log_nodes > 0, configs.log_replicas > 0], [2, 1], 0)


def _is_within_range(values: FloatArray, measured: FloatArray) -> NDArray[np.bool_]:
    tolerance = 1e-9  # Equal ratios, such as 6 / 2 and 9 / 3, differ in the last bit.
    return (values >= measured.min(initial=np.inf) - tolerance) & (
        values <= measured.max(initial=-np.inf) + tolerance
    )
