import numpy as np
import pytest
from scipy import stats

from psstrategy import optim
from tests.tables.drivers import ADAGRAD, make_sparse_shard, pull_rows


def test_initial_values_depend_only_on_seed_name_and_id():
    table = make_sparse_shard(5)
    values = pull_rows(table, [7, -7, 7])
    assert len(table) == 0
    np.testing.assert_array_equal(
        values[[2, 1]], pull_rows(make_sparse_shard(5, optim.Adam(), 1, 2), [7, -7])
    )
    for other_table in (make_sparse_shard(5, seed=1), make_sparse_shard(5, name="u")):
        assert (pull_rows(other_table, [7, -7, 7]) != values).all()
    table.add_deltas(np.array([7]), np.zeros((1, 5), np.float32))
    np.testing.assert_array_equal(pull_rows(table, [7, -7, 7]), values)


def test_initial_values_are_stable_across_releases():
    assert pull_rows(make_sparse_shard(17, init_std=1), [42])[0, [0, 1, 16]].tolist() == [
        1.117872714996338,
        0.7099315524101257,
        1.1923972368240356,
    ]


def test_initial_values_are_independent_and_normally_distributed():
    values = pull_rows(make_sparse_shard(20, init_std=0.5), np.arange(20_000)) * 2
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.01
    assert abs(stats.kurtosis(values.ravel())) < 0.03
    adjacent_rows = np.hstack([values[1:], values[:-1]])
    assert abs(np.corrcoef(adjacent_rows.T) - np.eye(40)).max() < 0.035


def test_invalid_calls_leave_the_table_unchanged():
    table, hyperparameters = make_sparse_shard(2), ADAGRAD.pack_hyperparameters(0)
    ids, ones = np.arange(2), np.ones((2, 2), np.float32)
    for invalid_call in [
        lambda: table.apply_gradients(ids, ones[0], hyperparameters),
        lambda: table.apply_gradients(ids, ones, hyperparameters[:-8]),
        lambda: table.apply_gradients(ids, ones, hyperparameters, np.int32([1])),
        lambda: table.apply_gradients(ids, ones.astype(float), hyperparameters),
        lambda: table.write_rows(ids, ones[0]),
        lambda: table.lookup(ids, ones[0]),
    ]:
        with pytest.raises((ValueError, TypeError), match="table 't'"):
            invalid_call()
    assert (len(table), table.update_count) == (0, 0)
