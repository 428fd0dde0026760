import itertools

import numpy as np
import pytest

from psstrategy import optim
from psstrategy.kernels.table_layout import SCAN_KEY_COUNT
from psstrategy.tables.sparse import admission
from tests.tables.drivers import get_sorted_ids, make_sparse_shard, pull_rows, push_ones


def assign_ones(table, ids):
    table.assign_rows(np.array(ids, np.int64), np.ones((len(ids), table.spec.dim), np.float32))


@pytest.mark.parametrize(
    ("optimizer", "initial_state"),
    [
        (optim.SGD(), []),
        (optim.Adagrad(initial_accumulator_value=2), [2, 2]),
        (optim.RowWiseAdagrad(initial_accumulator_value=2), [2]),
        (optim.Ftrl(initial_accumulator_value=2), [2, 2, 0, 0]),
        (optim.Adam(), [0, 0, 0, 0]),
    ],
)
def test_assignment_resets_optimizer_state(optimizer, initial_state):
    table, gradients = make_sparse_shard(2, optimizer), np.ones((1, 2), np.float32)
    table.apply_gradients(np.array([1]), gradients, optimizer.pack_hyperparameters(0))
    assign_ones(table, [1, 2])
    assert table.create_snapshot().pop_chunk(1000).rows.tolist() == [[1, 1, *initial_state]] * 2


def test_assignment_skips_admission_and_counts_as_use_for_eviction():
    table = make_sparse_shard(admit_after=3, max_rows=2)
    assign_ones(table, [1, 2])
    assign_ones(table, [1])
    assign_ones(table, [3])
    assert get_sorted_ids(table) == [1, 3]
    assert (pull_rows(table, [1, 3]) == 1).all()


def test_deletion_erases_only_its_admission_counts(monkeypatch):
    monkeypatch.setattr(admission, "GENERATION_CAPACITY", 300)
    table, ids = make_sparse_shard(admit_after=2), np.arange(500)
    push_ones(table, ids)
    table.delete_rows(ids[::3].copy())
    counts = table.create_snapshot().admission_counts
    assert sorted([*counts["recent_ids"], *counts["older_ids"]]) == [i for i in ids if i % 3]
    push_ones(table, ids[:100])
    assert get_sorted_ids(table) == [i for i in range(100) if i % 3]


def test_clearing_reaches_next_snapshot_but_not_open_one():
    table = make_sparse_shard(admit_after=2)
    assign_ones(table, [1, 2])
    push_ones(table, [5])
    snapshot = table.create_snapshot()
    table.clear()
    assign_ones(table, [2, 3])
    push_ones(table, [5])
    assert sorted(snapshot.pop_chunk(1000).ids) == [1, 2]
    increment = table.create_snapshot(changed_only=True)
    assert (increment.removed_ids.tolist(), sorted(increment.pop_chunk(1000).ids)) == ([1], [2, 3])


@pytest.mark.parametrize("row_count", [0, 1, 3000, 20_000])
def test_scan_returns_each_row_once_while_others_are_inserted_and_deleted(row_count):
    rng, table = np.random.default_rng(row_count), make_sparse_shard(1)
    stable_ids = np.arange(row_count)
    table.assign_rows(stable_ids, np.float32(stable_ids))
    keys = [0, 0, *np.sort(rng.integers(SCAN_KEY_COUNT, size=500)).tolist(), SCAN_KEY_COUNT]
    scanned_ids = []
    for start_key, stop_key in itertools.pairwise(keys):
        ids, values = table.scan_rows(start_key, stop_key)
        assert np.array_equal(values[:, 0], ids)
        scanned_ids += ids.tolist()
        unstable_ids = -1 - rng.choice(5000, 40, replace=False)
        table.assign_rows(unstable_ids[:30], np.float32(unstable_ids[:30]))
        table.delete_rows(unstable_ids[30:])
    assert len(set(scanned_ids)) == len(scanned_ids)
    assert sorted(i for i in scanned_ids if i >= 0) == stable_ids.tolist()
