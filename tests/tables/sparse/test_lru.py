import numpy as np
import pytest

from psstrategy.tables.sparse import lru
from tests.tables.drivers import get_sorted_ids, make_sparse_shard, pull_rows, push_ones


@pytest.mark.parametrize(
    ("max_age", "max_rows"), [(1, None), (9, None), (None, 1), (None, 25), (None, 150), (30, 100)]
)
def test_eviction_matches_a_reference_model(monkeypatch, max_age, max_rows):
    monkeypatch.setattr(lru, "_BLOCK_SIZE", 16)
    rng, model = np.random.default_rng(0), {}
    table = make_sparse_shard(1, init_std=0, max_age=max_age, max_rows=max_rows)
    for update_count in range(1, 400):
        ids = rng.permutation(np.unique(rng.zipf(1.3, rng.integers(80)) % 300))
        table.add_deltas(ids, np.ones((len(ids), 1), np.float32))
        for row_id in sorted(ids.tolist(), key=lambda row_id: row_id not in model):
            model[row_id] = (model.pop(row_id, (0,))[0] + 1, update_count)
        unexpired_items = [
            item for item in model.items() if update_count - item[1][1] < (max_age or 1000)
        ]
        model = dict(unexpired_items[-(max_rows or 1000) :])
        assert get_sorted_ids(table) == sorted(model)
        assert pull_rows(table, list(model))[:, 0].tolist() == [
            push_count for push_count, _ in model.values()
        ]


def test_evicted_id_is_reinitialized_and_must_be_admitted_again():
    table, reference = make_sparse_shard(max_rows=1, admit_after=2), make_sparse_shard()
    push_ones(table, [1], [2])
    push_ones(table, [2], [2])
    push_ones(table, [1])
    assert get_sorted_ids(table) == [2]
    push_ones(table, [1])
    push_ones(reference, [1])
    np.testing.assert_array_equal(pull_rows(table, [1, 2]), pull_rows(reference, [1, 2]))


@pytest.mark.parametrize("max_rows", [2, 100])
def test_max_rows_is_divided_over_the_shards(max_rows):
    shards = [
        make_sparse_shard(shard_index=shard_index, shard_count=3, max_rows=max_rows)
        for shard_index in range(3)
    ]
    for table in shards:
        push_ones(table, range(500))
    assert sum(map(len, shards)) == max_rows


@pytest.mark.parametrize("pushes_new_ids", [True, False])
def test_memory_is_bounded_under_max_rows(pushes_new_ids):
    table, sizes_bytes = make_sparse_shard(16, max_rows=20_000), []
    push_ones(table, -1 - np.arange(20_000))
    for step in range(300):
        push_ones(table, np.arange(2000) + 2000 * step * pushes_new_ids)
        sizes_bytes.append(table.nbytes)
    assert max(sizes_bytes[150:]) <= 1.05 * max(sizes_bytes[:150])
