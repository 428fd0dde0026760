"""Gradient noise, from gradients that were taken at the same weights on different samples.

The mean gradient of B samples has an expected squared norm of `sqr + variance / B`. So the norms
of some gradients and that of their mean give both terms (McCandlish et al., 2018).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

from psstrategy.goodput.timings import FloatArray

BatchSize = TypeVar("BatchSize", float, FloatArray)

# Decay per measurement. The true gradient shrinks quickly early in training, and slowly later.
_FAST_DECAY, _SLOW_DECAY = 0.9, 0.99


class GradientNoise(NamedTuple):
    """Gradient statistics. Each field is additive over disjoint parts of a model.

    >>> GradientNoise.from_round(weights=[8, 8], norms=[5.0, 5.0], mean_norm=3.0).scale
    32.0
    """

    sqr: float
    """The squared norm of the true gradient. An estimate of it may be negative."""
    variance: float
    """The variance of one sample's gradient, summed over coordinates."""
    standard_error: float = 0.0
    """The standard error of `sqr`."""

    @classmethod
    def from_round(cls, weights: Sequence[float], norms: Sequence[float], mean_norm: float) -> Self:
        """Estimate without bias from the squared norms of 2+ gradients and of their mean."""
        total_weight = sum(weights)
        sum_of_squares = (
            sum(weight * norm for weight, norm in zip(weights, norms, strict=True))
            - total_weight * mean_norm
        )
        variance = max(sum_of_squares, 0) / (len(weights) - 1)
        return cls(mean_norm - variance / total_weight, variance)

    @property
    def signal(self) -> float:
        """`sqr`, raised to the smallest value that the measurements can distinguish from 0."""
        return max(self.sqr, self.standard_error, 1e-12 * self.variance, 1e-300)

    @property
    def scale(self) -> float:
        """The batch size at which noise equals signal, and half of the samples are wasted."""
        return self.variance / self.signal

    def compute_gain(self, batch_size: BatchSize, reference_size: float) -> BatchSize:
        """Return the progress of a step of `batch_size` samples, in steps of `reference_size`."""
        return (1 + self.scale / reference_size) / (1 + self.scale / batch_size)


class GradientNoiseEstimator:
    """An exponential moving average of per-round estimates, weighted by sample count squared."""

    def __init__(self) -> None:
        self.measurement_count = 0
        self._weight_sum = self._squared_weight_sum = 0.0
        self._sqr = self._variance = self._sqr_variance = 0.0

    def record_sample(
        self, noise: GradientNoise, sample_count: float, use_fast_decay: bool = True
    ) -> None:
        """Add one round's estimate.

        Unless `use_fast_decay`, the decay slows as measurements accumulate.
        """
        if not math.isfinite(noise.sqr + noise.variance):
            return
        self.measurement_count += 1
        decay = (
            _FAST_DECAY
            if use_fast_decay
            else min(max(1 - 4 / self.measurement_count, _FAST_DECAY), _SLOW_DECAY)
        )
        weight = sample_count * sample_count  # The error of a round's `sqr` falls as 1 / samples.
        self._weight_sum = decay * self._weight_sum + weight
        self._squared_weight_sum = decay**2 * self._squared_weight_sum + weight * weight
        update_fraction, deviation = weight / self._weight_sum, noise.sqr - self._sqr
        self._sqr += update_fraction * deviation
        self._variance += update_fraction * (noise.variance - self._variance)
        self._sqr_variance = (1 - update_fraction) * (
            self._sqr_variance + update_fraction * deviation * deviation
        )

    @property
    def noise(self) -> GradientNoise | None:
        if self.measurement_count < 2:
            return None
        standard_error = math.sqrt(self._sqr_variance * self._squared_weight_sum) / self._weight_sum
        return GradientNoise(self._sqr, self._variance, standard_error)
