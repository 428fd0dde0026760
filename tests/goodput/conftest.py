import itertools

import numpy as np
import pytest

from psstrategy.goodput import PerfParams, Timings


@pytest.fixture
def true_params():
    return PerfParams(0.1, 0.002, 0.2, 0.02, 0.05, 0.005, 1.5)


@pytest.fixture
def make_timings(true_params):
    """Timings of `true_params` on a grid of placements and batch sizes, with log-normal noise."""

    def make_timings(nodes=(1, 2, 4), per_node=(1, 2, 4), batches=(16, 64, 256), noise=0.0):
        node_counts, replicas_per_node, batch_sizes = np.transpose(
            list(itertools.product(nodes, per_node, batches))
        )
        configuration = node_counts, node_counts * replicas_per_node, batch_sizes
        noise_factors = np.random.default_rng(0).lognormal(0, noise, (2, len(batch_sizes)))
        return Timings(
            *configuration,
            *(
                [true_params.predict_accum(*configuration), true_params.predict(*configuration)]
                * noise_factors
            ),
        )

    return make_timings
