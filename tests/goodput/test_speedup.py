from unittest.mock import Mock

import numpy as np
import pytest

from psstrategy.goodput import GoodputFunction, SpeedupFunction


@pytest.fixture
def function(true_params):
    return Mock(wraps=GoodputFunction(true_params, (1.0, 8.0), 128))


def test_speedup_is_best_goodput_over_that_of_one_replica(function):
    limits = 4096, (16, 256), True
    speedup = SpeedupFunction(function, *limits)
    nodes, replicas = [[1], [2]], [40, 4, 4, 2]
    expected = function.optimize(nodes, replicas, *limits)[0] / function.optimize(1, 1, *limits)[0]
    assert speedup(nodes, replicas) == pytest.approx(expected)
    assert speedup([0, 1], [0, 1]).tolist() == [0, 1]
    assert type(speedup(1, 2)) is float
    assert speedup([], []).shape == (0,)


def test_only_placements_below_mem_size_are_cached(function):
    speedup = SpeedupFunction(function, mem_size=4)
    first = speedup(1, [2, 3, 4])
    assert np.array_equal(speedup(1, [2, 3, 4]), first)
    assert function.optimize.call_args.args[1].tolist() == [4]


@pytest.mark.parametrize("placement", [(0, 1), (1, 0), (3, 2), (-1, -1)])
def test_invalid_placements_are_rejected(function, placement):
    with pytest.raises(ValueError, match="num_nodes"):
        SpeedupFunction(function)(*placement)


def test_baseline_is_raised_to_the_min_atomic_size(function):
    speedup = SpeedupFunction(function, atomic_bsz_range=(256, 256))
    expected = function.evaluate(1, 2, 256, 0) / function.evaluate(1, 1, 256, 0)
    assert speedup(1, [1, 2]) == pytest.approx([1, expected])


def test_infeasible_baseline_is_rejected(function):
    with pytest.raises(ValueError, match="allow accumulation"):
        SpeedupFunction(function, atomic_bsz_range=(1, 32))
