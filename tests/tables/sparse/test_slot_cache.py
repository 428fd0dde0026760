import numpy as np
import pytest

from tests.tables.drivers import get_sorted_ids, make_sparse_shard, pull_rows, push_ones


@pytest.mark.parametrize("intervening_ids", [range(500, 1500), range(2000, 3500), []])
def test_push_result_is_independent_of_changes_since_its_pull(intervening_ids):
    ids, tables = (
        np.arange(1000),
        [make_sparse_shard(max_rows=2000), make_sparse_shard(max_rows=2000)],
    )
    for table in tables:
        push_ones(table, ids[::2])
        if table is tables[0]:
            pull_rows(table, ids)
        push_ones(table, intervening_ids)
        push_ones(table, range(4000, 4200))
        push_ones(table, ids)
    assert get_sorted_ids(tables[0]) == get_sorted_ids(tables[1])
    np.testing.assert_array_equal(*(pull_rows(table, range(4200)) for table in tables))


def test_push_does_not_reuse_slots_of_other_ids_with_the_same_cache_key():
    table, ids = make_sparse_shard(init_std=0), np.arange(2000)
    push_ones(table, ids)
    pull_rows(table, ids[1000:])
    push_ones(table, [*ids[:999], ids[-1]])
    assert np.flatnonzero(pull_rows(table, ids)[:, 0] < -0.6).tolist() == [*range(999), 1999]
