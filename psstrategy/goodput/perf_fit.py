"""Fitting `PerfParams` to measured step times, on AdaptDL's objective."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.goodput.params import MIN_SECONDS, PerfParams
from psstrategy.goodput.timings import FloatArray, Timings, validate_timings

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_GAMMA_PENALTY = 1e-3
_SLOPE_PENALTY = 1e-2
_MAX_GAMMA = 10.0
_MAX_ITERATIONS = 500
_TOLERANCE = 1e-10
# An RMS error is not differentiable at zero, which few or noiseless points reach, and solvers
# stall there. It is smoothed by each of these amounts in turn.
_SMOOTHING_SCHEDULE = (1e-3, 1e-5, 1e-7)
# The objective can have one local minimum with little overlap and another with much.
_START_GAMMAS = (1.2, 3.0)


class FitError(RuntimeError):
    """The solver found no minimum for timings that passed the input checks."""


def fit_perf_params(
    num_nodes: ArrayLike,
    num_replicas: ArrayLike,
    atomic_bsz: ArrayLike,
    accum_step_time: ArrayLike,
    optim_step_time: ArrayLike,
) -> PerfParams:
    """Return the parameters that minimize `perf_loss`. Unidentifiable ones get fixed values."""
    problem = _FitProblem(
        validate_timings(num_nodes, num_replicas, atomic_bsz, accum_step_time, optim_step_time)
    )
    results = [
        problem.solve(problem.make_initial_guess(gamma), _SMOOTHING_SCHEDULE[0])
        for gamma in _START_GAMMAS
    ]
    converged = [result for result in results if result.success and np.isfinite(result.fun)]
    if not converged:
        raise FitError(f"the step-time fit did not converge: {results[0].message}")
    variables = min(converged, key=lambda result: result.fun).x
    for smoothing in _SMOOTHING_SCHEDULE[1:]:
        refined = problem.solve(variables, smoothing)
        improvement = problem.compute_loss_and_gradient(variables, smoothing)[0] - refined.fun
        if not improvement > _TOLERANCE:
            break
        variables = refined.x
    return problem.to_params(variables)


def perf_loss(params: PerfParams, timings: Timings) -> float:
    """RMS log error of both step times, plus penalties on overlap and on network slopes."""
    params = PerfParams(*params)
    *configuration, accum_time, optim_time = validate_timings(*timings)
    errors = np.log(
        [
            params.predict_accum(*configuration) / accum_time,
            params.predict(*configuration) / optim_time,
        ]
    )
    slopes = (params.beta_n / params.alpha_n) ** 2 + (params.beta_r / params.alpha_r) ** 2
    return float(
        np.sqrt(np.mean(errors**2, axis=1)).sum()
        + _GAMMA_PENALTY * (params.gamma - 1) ** 2
        + _SLOPE_PENALTY * slopes
    )


class _FitProblem:
    """`perf_loss` and its gradient over the free parameters, each divided by a typical value.

    Times range from microseconds to minutes and slopes are far smaller than intercepts. On a
    common scale the solver needs tens of iterations, not hundreds.
    """

    def __init__(self, timings: Timings) -> None:
        nodes, replicas, batch_size, accum_time, optim_time = self._timings = timings
        is_inter_node = nodes > 1
        is_intra_node = ~is_inter_node & (replicas > 1)
        extra_replicas = np.maximum(replicas - 2, 0)
        self._is_single_node = not is_inter_node.any()
        self._compute_terms = np.array([np.ones_like(batch_size), batch_size])
        self._network_terms = np.array(
            [
                is_inter_node,
                is_inter_node * extra_replicas,
                is_intra_node,
                is_intra_node * extra_replicas,
            ]
        )
        self._network_floor = MIN_SECONDS * ~(is_inter_node | is_intra_node)
        self._log_accum, self._log_optim = np.log(accum_time), np.log(optim_time)

        self._fixed_values = np.full(7, MIN_SECONDS)
        self._fixed_values[0] = accum_time.mean() / 2
        is_free = np.r_[np.ptp(batch_size) > 0, True, self._network_terms.any(axis=1), True]
        self._free_indices = np.flatnonzero(is_free)
        # On one node the `_n` pair is a multiple of the `_r` pair, so its penalty counts twice.
        self._slope_penalty = _SLOPE_PENALTY * np.array([1, 2 if self._is_single_node else 1])

        # The scale of a parameter is the change that would move its step times by about 100%.
        relative_terms = np.vstack(
            [self._compute_terms / accum_time, self._network_terms / optim_time]
        )
        scale = np.append(np.mean(relative_terms**2, axis=1)[self._free_indices[:-1]] ** -0.5, 10.0)
        self._scale = scale * 0.3
        lower = np.append(np.full(6, MIN_SECONDS), 1)[self._free_indices] / self._scale
        upper = np.append(np.full(6, np.inf), _MAX_GAMMA)[self._free_indices] / self._scale
        self._bounds = np.column_stack([lower, upper])

    def make_initial_guess(self, gamma: float) -> FloatArray:
        """Fit lines to the compute times and to the network times that `gamma` implies."""
        *_, accum_time, optim_time = self._timings
        network = optim_time * np.maximum(
            1 - np.minimum(accum_time / optim_time, 1) ** gamma, 0.02
        ) ** (1 / gamma)
        guess = np.append(
            np.concatenate(
                [
                    np.linalg.lstsq((terms / time).T, np.ones_like(time), rcond=None)[0]
                    for terms, time in [
                        (self._compute_terms, accum_time),
                        (self._network_terms, network),
                    ]
                ]
            ),
            gamma,
        )
        if self._free_indices[0] > 0:
            guess[1] = self._fixed_values[0] / self._timings.atomic_bsz[0]
        variables = np.maximum(guess[self._free_indices] / self._scale, 0.01)
        return np.clip(variables, *self._bounds.T)

    def solve(self, variables: FloatArray, smoothing: float) -> "OptimizeResult":
        from scipy.optimize import minimize

        return minimize(
            self.compute_loss_and_gradient,
            variables,
            args=(smoothing,),
            jac=True,
            method="SLSQP",
            bounds=self._bounds,
            options={"ftol": _TOLERANCE, "maxiter": _MAX_ITERATIONS},
        )

    def _to_values(self, variables: FloatArray) -> FloatArray:
        values = self._fixed_values.copy()
        values[self._free_indices] = np.maximum(variables * self._scale, MIN_SECONDS)
        return values

    def to_params(self, variables: FloatArray) -> PerfParams:
        values = self._to_values(variables)
        values[6] = np.clip(values[6], 1, _MAX_GAMMA)
        if self._is_single_node:
            values[2:4] = 1.1 * values[4:6]
        return PerfParams(*values.tolist())

    def compute_loss_and_gradient(
        self, variables: FloatArray, smoothing: float
    ) -> tuple[float, FloatArray]:
        values = self._to_values(variables)
        gamma = values[6]
        compute = values[:2] @ self._compute_terms
        network = values[2:6] @ self._network_terms + self._network_floor
        log_compute = np.log(compute)
        log_ratio = np.log(network) - log_compute
        log_overhead = np.logaddexp(0, gamma * log_ratio) / gamma  # log(optim / compute)
        network_fraction = np.exp(gamma * (log_ratio - log_overhead))

        accum_rms, accum_gradient = _compute_smoothed_rms(log_compute - self._log_accum, smoothing)
        optim_rms, optim_gradient = _compute_smoothed_rms(
            log_compute + log_overhead - self._log_optim, smoothing
        )
        network_gradient = optim_gradient * network_fraction
        slopes = values[3:6:2] / values[2:6:2]
        slope_gradient = 2 * self._slope_penalty * slopes

        gradient = np.empty(7)
        gradient[:2] = self._compute_terms @ (
            (accum_gradient + optim_gradient - network_gradient) / compute
        )
        gradient[2:6] = self._network_terms @ (network_gradient / network)
        gradient[2:6:2] -= slope_gradient * slopes / values[2:6:2]
        gradient[3:6:2] += slope_gradient / values[2:6:2]
        gradient[6] = (network_gradient @ log_ratio - optim_gradient @ log_overhead) / gamma
        gradient[6] += 2 * _GAMMA_PENALTY * (gamma - 1)
        loss = (
            accum_rms + optim_rms + _GAMMA_PENALTY * (gamma - 1) ** 2 + slope_gradient @ slopes / 2
        )
        return float(loss), gradient[self._free_indices] * self._scale


def _compute_smoothed_rms(errors: FloatArray, smoothing: float) -> tuple[float, FloatArray]:
    """Return the root mean square and its gradient."""
    rms = math.sqrt(errors @ errors / len(errors) + smoothing**2)
    return rms, errors / (rms * len(errors))
