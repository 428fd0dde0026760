import numpy as np
import pytest

from psstrategy.tables import RowChunk, compute_shard_indices
from psstrategy.tables.sparse import admission
from tests.tables.drivers import get_sorted_ids, make_sparse_shard, pull_rows, push_ones

LIMITS = {"admit_after": 2, "max_age": 25, "max_rows": 120}


def train_tables(tables, rng, step_count):
    for _ in range(step_count):
        ids, counts = np.unique(rng.zipf(1.1, 60) % 500, return_counts=True)
        for table in tables:
            owned_mask = compute_shard_indices(ids, table.shard_count) == table.shard_index
            push_ones(table, ids[owned_mask], counts[owned_mask])


def read_chunks(snapshot, after_each_chunk=lambda: None):
    chunks = []
    while (chunk := snapshot.pop_chunk(400)) is not None:
        assert 0 < chunk.rows.nbytes <= 400
        chunks.append(chunk)
        after_each_chunk()
    snapshot.close()
    return chunks


def index_rows_by_id(chunks):
    rows = {
        row_id: (chunk.rows[i].tobytes(), None if chunk.timestamps is None else chunk.timestamps[i])
        for chunk in chunks
        for i, row_id in enumerate(chunk.ids.tolist())
    }
    assert len(rows) == sum(len(chunk.ids) for chunk in chunks)
    return rows


def read_rows_by_id(*tables):
    return index_rows_by_id(
        [chunk for table in tables for chunk in read_chunks(table.create_snapshot(False))]
    )


def restore_table(target, *sources):
    for source in sources:
        snapshot = source.create_snapshot(False)
        for chunk in reversed(read_chunks(snapshot)):
            target.load_rows(chunk)
        target.load_admission_counts(snapshot.admission_counts)
        target.update_count = snapshot.update_count
    return target


@pytest.mark.parametrize("limits", [{}, LIMITS])
@pytest.mark.parametrize("removals_first", [True, False])
def test_incremental_snapshots_read_during_training_are_consistent(limits, removals_first):
    rng = np.random.default_rng(0)
    table, reference, replica = (make_sparse_shard(**limits) for _ in range(3))
    for index in range(12):
        train_tables([table, reference], rng, 3)
        snapshot, expected = table.create_snapshot(True), read_rows_by_id(reference)
        assert (snapshot.is_full, snapshot.row_count, snapshot.update_count) == (
            index == 0,
            len(reference),
            reference.update_count,
        )
        train_tables([table, reference], rng, index % 3)
        chunks = read_chunks(snapshot, lambda: train_tables([table, reference], rng, 1))
        assert not set(index_rows_by_id(chunks)) & set(snapshot.removed_ids.tolist())
        replica.remove(snapshot.removed_ids[: None if removals_first else 0])
        for chunk in chunks:
            replica.load_rows(chunk)
        replica.remove(snapshot.removed_ids)
        assert read_rows_by_id(replica) == expected


def test_incremental_snapshot_has_only_modified_and_removed_rows():
    table = make_sparse_shard(max_rows=4)
    push_ones(table, [1, 2, 3, 4])
    read_chunks(table.create_snapshot(False))
    push_ones(table, [4, 5])
    table.write_rows(np.array([3]), np.ones((1, 3), np.float32))
    snapshot = table.create_snapshot(True)
    assert (sorted(index_rows_by_id(read_chunks(snapshot))), snapshot.removed_ids.tolist()) == (
        [3, 4, 5],
        [1],
    )
    assert read_chunks(table.create_snapshot(True)) == []


@pytest.mark.parametrize("modified_ids", [[], [1, 2]])
def test_partly_read_snapshot_makes_the_next_one_full(modified_ids):
    table = make_sparse_shard()
    push_ones(table, [1, 2])
    unread_snapshot = table.create_snapshot(False)
    push_ones(table, modified_ids)
    snapshot = table.create_snapshot(True)
    assert (snapshot.is_full, sorted(index_rows_by_id(read_chunks(snapshot)))) == (True, [1, 2])
    with pytest.raises(ValueError, match="closed"):
        unread_snapshot.pop_chunk(100)


def test_too_many_removals_make_the_next_snapshot_full(monkeypatch):
    monkeypatch.setattr("psstrategy.tables.sparse.snapshot._MIN_REMOVAL_LIMIT", 4)
    table = make_sparse_shard(max_rows=20)
    push_ones(table, range(20))
    read_chunks(table.create_snapshot(False))
    push_ones(table, range(20, 35))
    snapshot = table.create_snapshot(True)
    assert (
        snapshot.is_full,
        len(snapshot.removed_ids),
        len(index_rows_by_id(read_chunks(snapshot))),
    ) == (
        True,
        0,
        20,
    )


@pytest.mark.parametrize("generation_capacity", [50, 10_000])
def test_training_is_bit_identical_after_restore(monkeypatch, generation_capacity):
    monkeypatch.setattr(admission, "GENERATION_CAPACITY", generation_capacity)
    rng, table = np.random.default_rng(0), make_sparse_shard(**LIMITS)
    for _ in range(4):
        train_tables([table], rng, 17)
        restored_table = restore_table(make_sparse_shard(**LIMITS), table)
        train_tables([table, restored_table], rng, 15)
        assert read_rows_by_id(restored_table) == read_rows_by_id(table)


def test_rows_and_admission_counts_restore_to_another_shard_count():
    rng = np.random.default_rng(0)
    old_shards = [
        make_sparse_shard(shard_index=shard_index, shard_count=2, admit_after=3)
        for shard_index in range(2)
    ]
    train_tables(old_shards, rng, 10)
    new_shards = [
        restore_table(
            make_sparse_shard(shard_index=shard_index, shard_count=3, admit_after=3), *old_shards
        )
        for shard_index in range(3)
    ]
    train_tables(old_shards + new_shards, rng, 10)
    assert read_rows_by_id(*new_shards) == read_rows_by_id(*old_shards)


def test_loading_more_than_max_rows_keeps_the_most_recent_rows():
    table = make_sparse_shard(max_rows=10)
    for row_id in range(10):
        push_ones(table, [row_id])
    small_table = restore_table(make_sparse_shard(max_rows=3), table)
    assert get_sorted_ids(small_table) == [7, 8, 9]
    np.testing.assert_array_equal(pull_rows(small_table, [9]), pull_rows(table, [9]))


def test_chunk_with_wrong_width_or_no_timestamps_is_rejected():
    with pytest.raises(ValueError, match=r"table 't'.*\(2, 6\)"):
        make_sparse_shard().load_rows(RowChunk(np.arange(2), np.zeros((2, 3), np.float32), None))
    with pytest.raises(ValueError, match="LRU timestamp"):
        make_sparse_shard(max_age=5).load_rows(
            RowChunk(np.arange(2), np.zeros((2, 6), np.float32), None)
        )


def test_lost_pending_flag_raises_instead_of_scanning_forever():
    table = make_sparse_shard()
    push_ones(table, [1, 2])
    snapshot = table.create_snapshot(False)
    table._row_store.flags[1] = 0  # As an unsynchronized update from another thread can leave it.
    with pytest.raises(RuntimeError, match="table 't' is inconsistent"):
        snapshot.pop_chunk(400)
