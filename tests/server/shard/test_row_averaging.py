import itertools

import numpy as np
import pytest

from psstrategy.optim import SGD, Adagrad
from psstrategy.server.shard.row_averaging import RowAverager
from psstrategy.tables import SparseShard, SparseSpec
from psstrategy.tables.gradient import RowGradient

IDS = np.array([5])


def apply_exchanges(start_values, ranked_deltas, optimizer_class=SGD, **spec_options):
    spec = SparseSpec("rows", 2, optimizer_class().get_state_layout(), init_std=0, **spec_options)
    averager = RowAverager({0: (table := SparseShard(spec))})
    if start_values is not None:
        table.write_rows(IDS, np.float32([start_values]))
    for rank, delta in ranked_deltas:
        deltas = {0: RowGradient(IDS, np.float32([delta]), None, b"")}
        table.add_deltas(IDS, averager.merge_deltas(rank, 0, deltas)[0].values)
    return table.read_rows(IDS)[0]


@pytest.mark.parametrize("start_values", [(0, 0), (100, 0)])
@pytest.mark.parametrize("optimizer_class", [SGD, Adagrad])
def test_equal_deltas_move_a_row_once(start_values, optimizer_class):
    values = apply_exchanges(start_values, enumerate([(1, 2)] * 4), optimizer_class)
    np.testing.assert_allclose(values - start_values, (1, 2), atol=1e-4)


def test_deltas_larger_than_the_row_give_their_mean():
    np.testing.assert_allclose(apply_exchanges((0.5, 0), enumerate([(2, 0), (0, 2)])), (1.5, 1))


def test_small_deltas_in_different_directions_keep_their_norm():
    change = apply_exchanges((100, 0), enumerate([(1, 0), (0, 1)])) - (100, 0)
    np.testing.assert_allclose(change, (0.5**0.5,) * 2, atol=1e-3)


def test_small_orthogonal_deltas_of_adagrad_are_added():
    values = apply_exchanges((100, 0), enumerate([(1, 0), (0, 1)]), Adagrad)
    np.testing.assert_allclose(values, (101, 1), atol=1e-3)


@pytest.mark.parametrize("deltas", [[(1, 0), (-1, 0)], [(0, 0), (0, 0)]])
def test_deltas_that_sum_to_zero_leave_the_row_unchanged(deltas):
    np.testing.assert_array_equal(apply_exchanges((8, 8), enumerate(deltas)), (8, 8))


def test_result_of_a_round_does_not_depend_on_the_order_of_its_exchanges():
    ranked_deltas = list(enumerate([(1, 0), (0.5, -2), (-1, 1)]))
    results = [apply_exchanges((3, 4), order) for order in itertools.permutations(ranked_deltas)]
    np.testing.assert_allclose(results, [results[0]] * 6, rtol=1e-5)


def test_second_exchange_of_a_worker_starts_a_round():
    values = apply_exchanges(None, [(0, (2, 0)), (1, (4, 0)), (0, (5, 0))])
    np.testing.assert_allclose(values, (8, 0))


def test_delta_from_before_admission_is_not_subtracted():
    values = apply_exchanges(None, [(0, (8, 0)), (1, (1, 0))], admit_after=2)
    np.testing.assert_allclose(values, (1, 0))
