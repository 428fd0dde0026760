import numpy as np
import pytest

import psstrategy as ps
from psstrategy.goodput.noise import GradientNoise, GradientNoiseEstimator
from tests.cluster import Cluster

SAMPLE_COUNT, DIM, ID_COUNT = 8192, 64, 50


def test_a_round_is_unbiased_with_unequal_batches():
    rng, weights = np.random.default_rng(0), np.array([4, 20, 8])
    gradients = 0.5 + 3 * rng.standard_normal((4000, 3, 10)) / np.sqrt(weights)[:, None]
    means = weights @ gradients / weights.sum()
    estimate = [
        GradientNoise.from_round(weights, (worker_gradients**2).sum(1), mean @ mean)
        for worker_gradients, mean in zip(gradients, means, strict=True)
    ]
    assert np.mean(estimate, axis=0)[:2] == pytest.approx([2.5, 90], rel=0.04)


def test_signal_below_standard_error_gives_a_finite_scale():
    assert GradientNoise(sqr=-0.1, variance=50, standard_error=0.25).scale == 200
    assert GradientNoise(0, 0).compute_gain(256, 16) == 1


def test_estimator_ignores_overflow_and_weights_large_rounds():
    estimator = GradientNoiseEstimator()
    for noise, samples in [
        (GradientNoise(9, 9), 1),
        (GradientNoise(np.inf, 1), 100),
        (GradientNoise(1, 2), 100),
    ]:
        estimator.record_sample(noise, samples)
    assert estimator.noise[:2] == pytest.approx((1, 2), rel=0.01)


def make_known_problem():
    """Each sample's dense gradient, id and row gradient, and the noise scale of them all."""
    rng = np.random.default_rng(0)
    dense = 0.1 + rng.standard_normal((SAMPLE_COUNT, DIM))
    ids, rows = rng.integers(0, ID_COUNT, SAMPLE_COUNT), 2 + rng.standard_normal((SAMPLE_COUNT, 32))
    mean_rows = np.zeros((ID_COUNT, 32))
    np.add.at(mean_rows, ids, rows / SAMPLE_COUNT)
    sqr = (dense.mean(0) ** 2).sum() + (mean_rows**2).sum()
    return dense, ids, rows, ((dense**2).sum() + (rows**2).sum()) / SAMPLE_COUNT / sqr - 1


def measure_noise_scale(workers, servers, mode="sync", weight=None, epochs=4, **limits):
    dense, ids, rows, _ = make_known_problem()

    def script(job):
        dense_table = job.dense("w", np.zeros(DIM), ps.optim.SGD(lr=0))
        table = job.sparse("rows", 32, ps.optim.SGD(lr=0))
        for batch in job.batches(SAMPLE_COUNT, 64, epochs, **limits):
            sparse = ps.Rows(ids[batch], rows[batch] / len(batch))
            job.push(
                {dense_table: dense[batch].mean(0), table: sparse},
                weight=weight and len(batch) * weight,
            )

    with Cluster(workers, servers) as cluster:
        cluster.run(script, mode)
        return cluster.poll()["status"]["noise_scale"]


@pytest.mark.parametrize(("workers", "servers", "weight"), [(2, 2, None), (3, 1, 0.01)])
def test_servers_find_the_noise_scale_of_dense_and_sparse_gradients(workers, servers, weight):
    estimate = measure_noise_scale(workers, servers, weight=weight)
    assert estimate == pytest.approx(make_known_problem()[-1], rel=0.15)


def test_single_worker_measures_noise_between_accumulated_batches():
    estimate = measure_noise_scale(1, 2, epochs=1, max_batch_size=256)
    assert estimate == pytest.approx(make_known_problem()[-1], rel=0.15)


@pytest.mark.parametrize(("workers", "mode"), [(1, "sync"), (2, "half-async")])
def test_noise_scale_is_none_without_two_gradients_at_equal_weights(workers, mode):
    assert measure_noise_scale(workers, 1, mode, epochs=1) is None
