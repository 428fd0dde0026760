"""AdaptDL's step-time formula and gradient statistics (Qiao et al., Pollux, OSDI 2021)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.goodput.timings import FloatArray, validate_configurations

# Used instead of zero, so that the logarithm of every time is finite.
MIN_SECONDS = 1e-8


class PerfParams(NamedTuple):
    """Step time as linear compute and linear network time that partly overlap.

    >>> params = PerfParams(0.1, 0.01, 0.5, 0.05, 0.1, 0.01, 1.0)
    >>> round(float(params.predict(num_nodes=2, num_replicas=4, atomic_bsz=10)), 6)
    0.8
    """

    alpha_c: float  # Compute: seconds per step,
    beta_c: float  # and per sample.
    alpha_n: float  # Network between nodes: seconds for two replicas,
    beta_n: float  # and for each further one.
    alpha_r: float  # The same two within one node.
    beta_r: float
    gamma: float  # At 1 compute and network add up; by 10 the longer hides the shorter.

    def predict_accum(
        self, num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
    ) -> FloatArray:
        """Seconds for a step that only accumulates gradients."""
        *_, batch_size = validate_configurations(num_nodes, num_replicas, atomic_bsz)
        return self.alpha_c + self.beta_c * batch_size

    def predict(
        self, num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
    ) -> FloatArray:
        """Seconds for a step that also exchanges gradients and runs the optimizer."""
        nodes, replicas, batch_size = validate_configurations(num_nodes, num_replicas, atomic_bsz)
        compute = self.alpha_c + self.beta_c * batch_size
        extra_replicas = np.maximum(replicas - 2, 0)
        intra_node = np.where(
            replicas > 1, self.alpha_r + self.beta_r * extra_replicas, MIN_SECONDS
        )
        network = np.where(nodes > 1, self.alpha_n + self.beta_n * extra_replicas, intra_node)
        return (compute**self.gamma + network**self.gamma) ** (1 / self.gamma)


class GradParams(NamedTuple):
    """Gradient statistics at the initial batch size."""

    sqr: float  # The squared norm of the true gradient.
    var: float  # The variance of a batch's gradient, summed over coordinates.
