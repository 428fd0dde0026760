import numpy as np

from psstrategy.tables.sparse import admission
from tests.tables.drivers import get_sorted_ids, make_sparse_shard, pull_rows, push_ones


def test_id_is_admitted_at_the_threshold_and_earlier_gradients_are_dropped():
    table, reference = make_sparse_shard(admit_after=3), make_sparse_shard()
    push_ones(table, [1, 2, 3], [1, 2, 100])
    assert get_sorted_ids(table) == [3]
    push_ones(table, [1, 2])
    push_ones(reference, [2])
    assert get_sorted_ids(table) == [2, 3]
    np.testing.assert_array_equal(pull_rows(table, [1, 2]), pull_rows(reference, [1, 2]))
    table.write_rows(np.array([9]), np.ones((1, 3), np.float32))
    assert get_sorted_ids(table) == [2, 3, 9]


def test_admission_is_exact_within_the_counter_capacity():
    rng, table, total_counts = (
        np.random.default_rng(0),
        make_sparse_shard(admit_after=4),
        np.zeros(30_000),
    )
    for _ in range(20):
        ids, counts = np.unique(rng.integers(0, 30_000, 5000), return_counts=True)
        push_ones(table, ids, counts)
        total_counts[ids] += counts
    assert get_sorted_ids(table) == np.flatnonzero(total_counts >= 4).tolist()


def test_unbounded_stream_uses_bounded_memory_and_admits_only_frequent_ids(monkeypatch):
    monkeypatch.setattr(admission, "GENERATION_CAPACITY", 1000)
    table, sizes_bytes = make_sparse_shard(admit_after=50), []
    for step in range(50):
        assert len(table) == 0
        push_ones(table, np.r_[-1, 900 * step : 900 * (step + 1)], [1] + [49] * 900)
        sizes_bytes.append(table.nbytes)
    assert get_sorted_ids(table) == [-1]
    assert sizes_bytes[5] == sizes_bytes[-2]
