"""Bayesian regression through a nonlinear cost model.

A formula maps named quantities, such as the log network time, to a log step time. Each quantity
is a sum of effects with Gaussian priors: a `LinearEffect` is one coefficient, and a `SmoothEffect`
is a Gaussian process.

The fit takes Gauss-Newton steps to the posterior mode. Between steps it re-estimates the variance
of each effect (MacKay's evidence updates), which widens a prior that the data contradict, and it
down-weights outliers as Student's t does. Intervals and evidence come from the Laplace
approximation at the mode. The fit is deterministic.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psstrategy.goodput.blas import limit_blas_threads
from psstrategy.goodput.timings import FloatArray

Inputs = TypeVar("Inputs")
Quantities = Mapping[str, FloatArray]

_STUDENT_T_DEGREES = 4  # Real timings have rare, large outliers.
_PRIOR_COUNT = 4.0  # The weight of an effect's prior variance, in measurements.
_MAX_KNOTS = 80  # Per smooth effect. Keeps the cost linear in the number of measurements.
_MAX_ITERATIONS = 40
_CONVERGENCE_TOLERANCE = 3e-4  # On the largest change in a fitted log time.
_FINITE_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class LinearEffect(Generic[Inputs]):
    """Adds coefficient x `feature(inputs)` to `target`. The prior is normal(`mean`, `sd`)."""

    target: str | tuple[str, ...]
    feature: Callable[[Inputs], ArrayLike]
    mean: float
    sd: float


@dataclass(frozen=True)
class SmoothEffect(Generic[Inputs]):
    """Adds a Gaussian process with prior standard deviation `sd` to the quantity `target`.

    `coordinates(inputs)` is scaled so that the correlation length is 1.
    """

    target: str
    coordinates: Callable[[Inputs], Sequence[FloatArray]]
    sd: float


@dataclass(frozen=True)
class NoiseEffect(Generic[Inputs]):
    """Adds independent noise with a prior scale of `sd` x `feature(inputs)` to `target`."""

    target: str
    sd: float
    feature: Callable[[Inputs], ArrayLike] = lambda _: 1.0


Effect = LinearEffect[Inputs] | SmoothEffect[Inputs] | NoiseEffect[Inputs]


class Regression(Generic[Inputs]):
    """The posterior of `effects`, given that `formula` gave `observed` at `inputs`.

    `log_evidence` ranks regressions of the same observations: higher is more plausible.
    """

    @limit_blas_threads()
    def __init__(
        self,
        formula: Callable[[Quantities, Inputs], FloatArray],
        effects: Sequence[Effect[Inputs]],
        inputs: Inputs,
        observed: FloatArray,
    ) -> None:
        self._formula = formula
        self._linear_effects = [effect for effect in effects if isinstance(effect, LinearEffect)]
        self._smooth_effects = [effect for effect in effects if isinstance(effect, SmoothEffect)]
        self._noise_effects = [effect for effect in effects if isinstance(effect, NoiseEffect)]
        self._bases = [
            _MaternBasis(np.column_stack(effect.coordinates(inputs)))
            for effect in self._smooth_effects
        ]

        # One weight per linear effect, then one per knot of each smooth effect.
        weighted_effects: list[LinearEffect[Inputs] | SmoothEffect[Inputs]] = [
            *self._linear_effects,
            *self._smooth_effects,
        ]
        widths = [1] * len(self._linear_effects) + [basis.width for basis in self._bases]
        self._effect_index_per_weight = np.repeat(np.arange(len(weighted_effects)), widths)
        targets = [np.atleast_1d(effect.target).tolist() for effect in weighted_effects]
        self._quantity_names = sorted({name for names in targets for name in names})
        incidence = np.array(
            [[name in names for names in targets] for name in self._quantity_names], float
        )
        self._incidence = incidence[:, self._effect_index_per_weight]
        means = [effect.mean for effect in self._linear_effects] + [0.0] * len(self._smooth_effects)
        self._weights = np.array(means)[self._effect_index_per_weight]
        self._variances = np.array([effect.sd**2 for effect in weighted_effects])
        self._noise_variances = np.array([effect.sd**2 for effect in self._noise_effects])
        self._fit(inputs, observed)

    def predict_mean(self, inputs: Inputs, row_count: int) -> FloatArray:
        """Evaluate the formula at the posterior mode, for `inputs` of length `row_count`."""
        return self._evaluate(
            self._compute_quantities(self._compute_features(inputs, row_count), self._weights),
            inputs,
        )

    def predict_uncertainty(self, inputs: Inputs, row_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the standard deviation of `predict_mean` and the scale of the noise."""
        features = self._compute_features(inputs, row_count)
        _, sensitivity = self._linearize(features, self._weights, inputs)
        jacobian = features * (sensitivity.T @ self._incidence)
        variance = ((jacobian @ self._covariance) * jacobian).sum(axis=1)
        # Far from its knots an effect's features decay to 0, but its variance does not.
        for index, effect in enumerate(self._smooth_effects, start=len(self._linear_effects)):
            unexplained = 1 - (features[:, self._effect_index_per_weight == index] ** 2).sum(axis=1)
            gain = sensitivity[self._quantity_names.index(effect.target)] ** 2
            variance += self._variances[index] * unexplained * gain
        noise = self._noise_variances @ self._compute_noise_gains(sensitivity, inputs)
        return np.sqrt(variance), np.sqrt(noise)

    def _fit(self, inputs: Inputs, observed: FloatArray) -> None:
        features = self._compute_features(inputs, len(observed))
        prior_weights = self._weights
        prior_variances, prior_noise_variances = self._variances, self._noise_variances
        robust_weights = np.ones_like(observed)
        is_near_mode = False
        for _ in range(_MAX_ITERATIONS):
            fitted, sensitivity = self._linearize(features, self._weights, inputs)
            jacobian = features * (sensitivity.T @ self._incidence)
            noise_components = self._noise_variances[:, None] * self._compute_noise_gains(
                sensitivity, inputs
            )
            noise = noise_components.sum(axis=0)
            precision, prior_precision = (
                robust_weights / noise,
                1 / self._variances[self._effect_index_per_weight],
            )
            weighted_jacobian = jacobian * np.sqrt(precision)[:, None]
            self._covariance = np.linalg.inv(
                weighted_jacobian.T @ weighted_jacobian + np.diag(prior_precision)
            )

            errors, weight_offsets = observed - fitted, self._weights - prior_weights
            cost = precision @ errors**2 + prior_precision @ weight_offsets**2
            step = self._covariance @ (
                jacobian.T @ (precision * errors) - prior_precision * weight_offsets
            )
            for step_size in 0.5 ** np.arange(20):
                weights = self._weights + step_size * step
                new_fitted = self._evaluate(self._compute_quantities(features, weights), inputs)
                errors, weight_offsets = observed - new_fitted, weights - prior_weights
                if precision @ errors**2 + prior_precision @ weight_offsets**2 <= cost:
                    self._weights = weights
                    break
            change = np.abs(new_fitted - fitted).max()
            if is_near_mode and change < _CONVERGENCE_TOLERANCE:
                break
            # Residuals far from the mode do not estimate the noise.
            is_near_mode = is_near_mode or change < 0.05
            if not is_near_mode:
                continue

            leverage = ((weighted_jacobian @ self._covariance) * weighted_jacobian).sum(axis=1)
            standardized_squares = errors**2 / noise
            self._noise_variances = _estimate_variance(
                prior_noise_variances,
                self._noise_variances
                * ((noise_components / noise) @ (robust_weights * standardized_squares)),
                (noise_components / noise) @ (1 - leverage),
            )
            effective_parameters = 1 - prior_precision * np.diag(self._covariance)
            self._variances = _estimate_variance(
                prior_variances,
                np.bincount(self._effect_index_per_weight, weight_offsets**2),
                np.bincount(self._effect_index_per_weight, effective_parameters),
            )
            robust_weights = (_STUDENT_T_DEGREES + 1) / (
                _STUDENT_T_DEGREES + standardized_squares + leverage / robust_weights
            )

        inflation = np.r_[
            self._variances / prior_variances, self._noise_variances / prior_noise_variances
        ]
        self.log_evidence = -0.5 * float(
            np.sum(
                (_STUDENT_T_DEGREES + 1) * np.log1p(errors**2 / noise / _STUDENT_T_DEGREES)
                + np.log(noise)
            )
            + np.sum(prior_precision * weight_offsets**2 - np.log(prior_precision))
            - np.linalg.slogdet(self._covariance)[1]
            + _PRIOR_COUNT * np.sum(1 / inflation + np.log(inflation) - 1)
        )

    def _compute_features(self, inputs: Inputs, row_count: int) -> FloatArray:
        linear_features = [
            np.broadcast_to(effect.feature(inputs), row_count) for effect in self._linear_effects
        ]
        smooth_features = [
            basis.compute_features(np.column_stack(effect.coordinates(inputs)))
            for effect, basis in zip(self._smooth_effects, self._bases, strict=True)
        ]
        return np.column_stack(linear_features + smooth_features)

    def _compute_quantities(self, features: FloatArray, weights: FloatArray) -> FloatArray:
        return (self._incidence * weights) @ features.T

    def _evaluate(self, quantities: FloatArray, inputs: Inputs) -> FloatArray:
        return self._formula(dict(zip(self._quantity_names, quantities, strict=True)), inputs)

    def _linearize(
        self, features: FloatArray, weights: FloatArray, inputs: Inputs
    ) -> tuple[FloatArray, FloatArray]:
        """Return the formula's values and its derivative by each quantity, in one call."""
        perturbations = _FINITE_DIFFERENCE_STEP * np.eye(
            len(self._quantity_names), len(self._quantity_names) + 1, k=1
        )
        quantities = self._compute_quantities(features, weights)
        values = self._evaluate(quantities[:, None] + perturbations[..., None], inputs)
        return values[0], (values[1:] - values[0]) / _FINITE_DIFFERENCE_STEP

    def _compute_noise_gains(self, sensitivity: FloatArray, inputs: Inputs) -> FloatArray:
        return np.square(
            [
                sensitivity[self._quantity_names.index(effect.target)] * effect.feature(inputs)
                for effect in self._noise_effects
            ]
        )


def compute_margin(model_sd: FloatArray, noise_scale: FloatArray, confidence: float) -> FloatArray:
    """Return the half-width of a prediction interval, from `predict_uncertainty`'s results."""
    from scipy.special import ndtri, stdtrit

    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.9, got {confidence}")
    quantile = (1 + confidence) / 2
    return np.hypot(ndtri(quantile) * model_sd, stdtrit(_STUDENT_T_DEGREES, quantile) * noise_scale)


class _MaternBasis:
    """Features whose dot products give a Matern 3/2 kernel, exactly so at the knots (Nystrom)."""

    def __init__(self, points: FloatArray) -> None:
        knots = np.unique(points, axis=0)
        self.width = min(len(knots), _MAX_KNOTS)
        self._knots = knots[np.linspace(0, len(knots) - 1, self.width).round().astype(int)]
        gram = self._compute_kernel(self._knots) + 1e-6 * np.eye(self.width)
        self._whitening_matrix = np.linalg.inv(np.linalg.cholesky(gram)).T

    def compute_features(self, points: FloatArray) -> FloatArray:
        return self._compute_kernel(points) @ self._whitening_matrix

    def _compute_kernel(self, points: FloatArray) -> FloatArray:
        offsets = (np.subtract.outer(*axis) for axis in zip(points.T, self._knots.T, strict=True))
        distance = np.sqrt(3 * sum(offset**2 for offset in offsets))
        return (1 + distance) * np.exp(-distance)


def _estimate_variance(
    prior: FloatArray, sum_of_squares: NDArray[Any], degrees_of_freedom: NDArray[Any]
) -> FloatArray:
    """Return the posterior variance, given a sum of squares and the `prior` variance."""
    return (_PRIOR_COUNT * prior + sum_of_squares) / (_PRIOR_COUNT + degrees_of_freedom)
