"""The pooling kernels equal a product with the matrix of each bag's coefficients."""

import numpy as np
import pytest

from psstrategy.tables.pooling import NO_WEIGHTS, Bags


@pytest.mark.parametrize("dim", [1, 5, 16, 50])
@pytest.mark.parametrize(("is_mean", "is_weighted"), [(False, False), (True, False), (False, True)])
def test_pooling_and_its_gradients_match_matrix_products(dim, is_mean, is_weighted):
    rng = np.random.default_rng(dim)
    lengths = np.array([3, 0, 1, 40, 0])
    bag_indices = np.repeat(np.arange(5), lengths)
    rows, inverse = rng.random((7, dim), np.float32), rng.integers(7, size=44, dtype=np.int32)
    weights = rng.random(44, np.float32) if is_weighted else NO_WEIGHTS
    bags = Bags(np.cumsum([9, *lengths]), weights, is_mean, column=2)
    coefficients = np.zeros((5, 7))
    factors = weights if is_weighted else 1 / lengths[bag_indices] if is_mean else 1
    np.add.at(coefficients, (bag_indices, inverse), factors)

    pooled, sums = np.full((5, dim + 3), -1, np.float32), np.ones((7, dim), np.float32)
    bags.pool_rows(rows, inverse, pooled)
    expected = np.pad(coefficients @ rows, ((0, 0), (2, 1)), constant_values=-1)
    np.testing.assert_allclose(pooled, expected, rtol=1e-5)
    gradient = rng.random(pooled.shape, np.float32)
    assert bags.add_gradient(gradient, inverse, sums)
    np.testing.assert_allclose(sums, 1 + coefficients.T @ gradient[:, 2:-1], rtol=1e-5)
    expected = (rows[inverse] * gradient[bag_indices, 2:-1]).sum(axis=1)
    weight_gradient = bags.compute_weight_gradient(gradient, rows, inverse)
    np.testing.assert_allclose(weight_gradient, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("offsets", "inverse", "weight_count", "column"),
    [
        ([0, 3, 2], [0, 1], 0, 0),
        ([0, 1, 3], [0, 1], 0, 0),
        ([0, 1, 2], [0, 2], 0, 0),
        ([0, 1, 2], [-1, 1], 0, 0),
        ([0, 2], [0, 1], 0, 0),
        ([0, 1, 2], [0, 1], 1, 0),
        ([0, 1, 2], [0, 1], 0, 1),
    ],
)
def test_arguments_that_would_access_other_memory_are_rejected(
    offsets, inverse, weight_count, column
):
    bags = Bags(np.array(offsets), np.ones(weight_count, np.float32), False, column)
    inverse, (rows, matrix) = np.array(inverse, np.int32), np.ones((2, 2, 4), np.float32)
    for run_kernel in (
        lambda: bags.pool_rows(rows, inverse, matrix),
        lambda: bags.add_gradient(matrix, inverse, rows),
        lambda: bags.compute_weight_gradient(matrix, rows, inverse),
    ):
        with pytest.raises((IndexError, ValueError)):
            run_kernel()
