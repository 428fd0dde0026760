"""The cost model of a synchronous data-parallel step, and the priors of its parameters.

    compute = fixed + per_sample x batch
    slowest = compute x exp(straggling x sqrt(log replicas))
    network = transfer + hop_latency between nodes; intra_node within one; 0 for one replica
    step    = serial part of slowest + soft maximum(overlappable part, network) + update

Every quantity is a logarithm, so a prior `sd` of 0.1 means "within about 10%".
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psstrategy.goodput.regression import (
    Effect,
    LinearEffect,
    NoiseEffect,
    Quantities,
    SmoothEffect,
)
from psstrategy.goodput.timings import FloatArray, Timings


@dataclass(frozen=True)
class Configurations:
    """Configurations in logarithms, with the batch relative to a typical measured one."""

    log_nodes: FloatArray
    log_replicas: FloatArray
    log_batch_size: FloatArray
    log_compute_time: FloatArray | float = 0.0  # From the compute fit, for the step fit.

    @property
    def log_replicas_per_node(self) -> FloatArray:
        """Replicas per node, which share its processors, its bus and its network card."""
        return np.maximum(self.log_replicas - self.log_nodes, 0)

    @property
    def log_peer_count(self) -> FloatArray:
        return np.log(np.maximum(np.expm1(self.log_replicas), 1))

    @property
    def log_ring_volume(self) -> FloatArray:
        """In a ring all-reduce each link carries 2 (R - 1) / R gradients: never more than two."""
        return np.log(np.maximum(-2 * np.expm1(-self.log_replicas), 1))


def predict_log_compute_time(quantities: Quantities, config: Configurations) -> FloatArray:
    return (
        np.logaddexp(quantities["fixed"], quantities["per_sample"] + config.log_batch_size)
        + quantities["residual"]
    )


def predict_log_step_time(quantities: Quantities, config: Configurations) -> FloatArray:
    # The largest of R draws grows as the square root of log R.
    slowest = config.log_compute_time + np.sqrt(config.log_replicas) * np.exp(
        np.minimum(quantities["straggling"], 3)
    )
    # Communication overlaps only the backward pass, whose fraction has the logit `overlap_logit`.
    serial = slowest - np.logaddexp(0, quantities["overlap_logit"])
    overlappable = slowest - np.logaddexp(0, -quantities["overlap_logit"])
    intra_node = np.where(config.log_replicas > 0, quantities["intra_node"], -np.inf)
    network = (
        np.where(
            config.log_nodes > 0,
            np.logaddexp(quantities["transfer"], quantities["hop_latency"]),
            intra_node,
        )
        + quantities["network"]
    )
    gamma = 1 + np.exp(np.minimum(quantities["overlap_exponent"], 4))
    overlapped = np.logaddexp(gamma * overlappable, gamma * network) / gamma
    return (
        np.logaddexp(np.logaddexp(serial, overlapped), quantities["update"])
        + quantities["residual"]
    )


def make_compute_effects(timings: Timings) -> list[Effect[Configurations]]:
    """Return priors that split compute time equally into a fixed and a per-sample part."""
    log_half_time = np.log(timings.accum_step_time / 2).mean()
    return [
        _make_intercept("fixed", log_half_time, 1.5),
        _make_intercept("per_sample", log_half_time, 1.5),
        LinearEffect("residual", lambda config: config.log_replicas, 0.005, 0.01),
        LinearEffect("residual", lambda config: config.log_replicas_per_node, 0.005, 0.03),
        LinearEffect("residual", lambda config: config.log_replicas == 0, 0, 0.03),
        SmoothEffect("residual", _get_batch_coordinates, 0.04),
        # Kernels change with the batch size.
        SmoothEffect("residual", lambda config: [config.log_batch_size / 0.25], 0.015),
        SmoothEffect("residual", _get_node_load_coordinates, 0.02),
        SmoothEffect("residual", _get_placement_coordinates, 0.015),
        NoiseEffect("residual", 0.02),
    ]


def make_ring_network_effects(timings: Timings) -> list[Effect[Configurations]]:
    """Return priors for ring all-reduce: transfer time saturates while hop latency grows."""
    network = _estimate_log_network_time(timings)
    return [
        _make_intercept(("transfer", "intra_node"), network, 1.5),
        LinearEffect(("transfer", "intra_node"), lambda config: config.log_ring_volume, 1, 0.2),
        # With two nodes both directions of the ring join the same two hosts. In the Pollux
        # traces that is slower than a ring over three.
        LinearEffect("transfer", lambda config: np.isclose(config.log_nodes, np.log(2)), 0.4, 0.15),
        LinearEffect("transfer", lambda config: config.log_replicas_per_node, 0.05, 0.07),
        LinearEffect("transfer", lambda config: config.log_nodes, 0, 0.04),
        # Seconds per hop. Larger gradients go in more messages, but not proportionally more.
        _make_intercept("hop_latency", -5 + 0.6 * network, 0.6),
        LinearEffect("hop_latency", lambda config: config.log_peer_count, 1, 0.05),
        LinearEffect(
            "hop_latency", lambda config: config.log_replicas_per_node, -0.4, 0.3
        ),  # Hops inside a node are cheaper.
        _make_intercept("intra_node", -1, 0.6),
        LinearEffect("intra_node", lambda config: config.log_replicas - 1, 0.2, 0.4),
        _make_intercept("straggling", -2.8, 0.8),
        LinearEffect("straggling", lambda config: config.log_batch_size, 0, 0.25),
        LinearEffect("straggling", lambda config: config.log_replicas_per_node - 0.7, 0.2, 0.3),
        SmoothEffect("straggling", _get_node_load_coordinates, 0.3),
        _make_intercept("overlap_logit", 0.3, 0.7),
        _make_intercept("overlap_exponent", 0.7, 0.5),
        *_make_residual_effects(timings, scale=1),
    ]


def make_linear_network_effects(timings: Timings) -> list[Effect[Configurations]]:
    """Return priors in which each replica adds equal network time, as in `PerfParams`."""
    network = _estimate_log_network_time(timings)
    return [
        _make_intercept("transfer", network - 0.5, 1.5),
        _make_intercept("hop_latency", network - 3, 2),
        LinearEffect("hop_latency", lambda config: config.log_peer_count, 1, 0.02),
        _make_intercept("intra_node", network - 1.5, 1.5),
        LinearEffect("intra_node", lambda config: config.log_peer_count, 0.4, 0.4),
        _make_intercept("straggling", -7, 1),
        _make_intercept("overlap_logit", 5, 1),
        _make_intercept("overlap_exponent", -1, 2),
        *_make_residual_effects(timings, scale=0.1),
    ]


# Alternative network models, each with its log prior odds.
NETWORK_HYPOTHESES: tuple[tuple[Callable[[Timings], list[Effect[Configurations]]], float], ...] = (
    (make_ring_network_effects, 0.0),
    (make_linear_network_effects, -4.0),
)


def _make_residual_effects(timings: Timings, scale: float) -> list[Effect[Configurations]]:
    """Return the effects that the formula omits: placement-specific variation and noise."""
    return [
        _make_intercept("update", np.log(timings.accum_step_time.min()) - 4.5, 2),
        LinearEffect("network", lambda config: config.log_batch_size, 0, 0.02 * scale),
        SmoothEffect("network", _get_placement_coordinates, 0.06 * scale),
        SmoothEffect(
            "network", lambda config: [config.log_nodes, config.log_replicas], 0.04 * scale
        ),
        SmoothEffect(
            "network", lambda config: _get_placement_coordinates(config)[:1], 0.03 * scale
        ),
        SmoothEffect("residual", _get_batch_coordinates, 0.02 * scale),
        SmoothEffect("residual", _get_placement_coordinates, 0.02 * scale),
        NoiseEffect(
            "network", 0.06 * scale, lambda config: (np.exp(config.log_replicas) / 8) ** 0.25
        ),
        NoiseEffect("residual", 0.02),
    ]


def _estimate_log_network_time(timings: Timings) -> float:
    """Estimate the log time to send one gradient between nodes, as the mean of wide priors."""
    nodes, replicas, _, accum_time, optim_time = timings
    network = np.log(np.maximum(optim_time - accum_time / 2, optim_time / 20))
    if (nodes > 1).any():
        return float(np.median(network[nodes > 1])) - 0.7
    return float(np.min(network[replicas == replicas.max()])) + 0.5


def _make_intercept(
    targets: str | tuple[str, ...], mean: float, sd: float
) -> LinearEffect[Configurations]:
    return LinearEffect(targets, lambda _: 1.0, mean, sd)


def _get_batch_coordinates(config: Configurations) -> list[FloatArray]:
    return [config.log_batch_size / 1.3]


def _get_node_load_coordinates(config: Configurations) -> list[FloatArray]:
    """Many replicas with large batches can saturate the input pipeline of their node."""
    return [config.log_replicas_per_node.round(9), *_get_batch_coordinates(config)]


def _get_placement_coordinates(config: Configurations) -> list[FloatArray]:
    """Placements within about 20% of each other tend to use the same machines."""
    return [config.log_nodes / 0.2, config.log_replicas / 0.2]
