"""Writing and iterating over rows, without faults."""

import threading

import numpy as np
import psutil
import pytest

import psstrategy as ps
from psstrategy.worker.rows import row_write, scanner
from tests.cluster import MODES, Cluster, strategy, train
from tests.worker.rows.tables import ADAGRAD, fill_rows, push_ones, read_table

IDS = np.arange(-50, 250)
VALUES = np.random.default_rng(0).standard_normal((len(IDS), 2), np.float32)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(row_write, "CHUNK_BYTES", 1600)
    monkeypatch.setattr(scanner, "_READ_BYTES", 1600)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_assigned_rows_are_pulled_and_iterated_exactly(monkeypatch, transport):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", transport)
    monkeypatch.setattr(row_write, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(scanner, "_READ_BYTES", 1 << 16)
    ids, values = np.arange(10_000), np.random.default_rng(0).random((10_000, 2), np.float32)
    job_strategy = strategy(build={"wire_dtype": "bfloat16"})
    with Cluster(servers=3) as cluster, cluster.connect(job_strategy) as job:
        table = job.sparse("t", 2, ADAGRAD)
        assert list(table.iter_rows()) == []
        table.assign_rows(ids.reshape(100, 100), values.astype(float).reshape(100, 100, 2))
        assert np.array_equal(table.pull(ids), values)
        assert all(1 <= len(chunk_ids) <= 70 for chunk_ids, _ in table.iter_rows(70))
        assert read_table(table) == dict(zip(ids.tolist(), values[:, 0].tolist(), strict=True))


@pytest.mark.parametrize("mode", MODES)
def test_writes_follow_earlier_pushes_and_reset_optimizer_state(mode):
    with Cluster(servers=2) as cluster, cluster.connect(mode) as job:
        table = job.sparse("t", 2, ADAGRAD, init_std=0)
        for _ in range(3):
            job.prefetch({table: [1, 2, 3, 4]})
            push_ones(job, table, [1, 2, 3, 4])
        table.assign_rows([1, 1], [[7, 7], [5, 5]])
        table.assign_rows([2], [[5, 5]], keep_optimizer_state=True)
        table.delete_rows([3, 3, 99])
        assert table.pull([1, 2, 3, 4])[:3, 0].tolist() == [5, 5, 0]
        assert read_table(table).keys() == {1, 2, 4}
        push_ones(job, table, [1, 2, 3])
        job.flush()
        assert table.pull([1, 2, 3])[:, 0].tolist() == [4, 4.5, -1]
        table.replace_rows([2, 9], fill_rows([2, 9], 3))
        push_ones(job, table, [1, 2])
        assert read_table(table) == {1: -1, 2: 2, 9: 3}
        table.replace_rows([], [])
        assert len(table) == 0


@pytest.mark.parametrize("mode", MODES)
def test_other_workers_forget_written_rows(mode):
    def script(job):
        table = job.sparse("t", 2, ADAGRAD, init_std=0)
        for _ in range(2):
            job.prefetch({table: IDS})
            push_ones(job, table, IDS)
        job.barrier()
        if job.rank == 0:
            table.assign_rows(IDS[:100], fill_rows(IDS[:100], 5))
            table.delete_rows(IDS[100:200])
        job.barrier()
        assert table.pull(IDS)[:200, 0].tolist() == [5] * 100 + [0] * 100
        job.barrier()
        for _ in job.batches(2, 1):
            push_ones(job, table, IDS[200:])
        return read_table(table)

    for rows in train(script, mode, workers=2, servers=2):
        assert [rows.get(i) for i in IDS[:200]] == [5] * 100 + [None] * 100


def test_unsent_geo_change_does_not_restore_deleted_row():
    with Cluster(workers=2) as cluster, cluster.connect("geo") as job:
        with cluster.connect("geo", rank=1) as other_job:
            table, other_table = (each.sparse("t", 2, ADAGRAD) for each in (job, other_job))
            push_ones(other_job, other_table, [1, 2])
            table.delete_rows([1])
        assert read_table(table).keys() == {2}


@pytest.mark.parametrize("accumulation_steps", [1, 3])
def test_one_workers_writes_leave_sync_rounds_unchanged(tmp_path, monkeypatch, accumulation_steps):
    monkeypatch.setenv("CPU_NUM", str(accumulation_steps))

    def script(job, writes):
        weights, table = job.dense("w", 1.0, ADAGRAD), job.sparse("t", 2, ADAGRAD)
        for batch in job.batches(24, 2):
            if writes and job.rank == 1:
                table.assign_rows(batch, fill_rows(batch, 1))
                assert read_table(table).keys() >= set(batch)
            job.push({weights: weights.pull() * batch.sum()})
        return job.step, weights.pull().item()

    options = {"workers": 2, "servers": 2}
    actual = train(lambda job: script(job, True), checkpoint_dir=str(tmp_path), **options)
    assert actual == train(lambda job: script(job, False), **options)


def test_iteration_yields_each_row_once_while_table_changes(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        table = job.sparse("t", 2, ADAGRAD)
        table.assign_rows(IDS, VALUES)
        yielded_ids = []
        for index, (ids, values) in enumerate(table.iter_rows(40)):
            yielded_ids += ids.tolist()
            table.delete_rows(ids)
            table.assign_rows(ids, values)
            if index == 0:
                push_ones(job, table, np.arange(1000, 4000))
                job.save()
        assert len(set(yielded_ids)) == len(yielded_ids)
        assert set(yielded_ids) >= set(IDS)


def test_every_workers_copy_of_write_is_applied_once():
    has_pushed = threading.Event()

    def script(job):
        table = job.sparse("t", 2, ADAGRAD)
        if job.rank == 1:
            assert has_pushed.wait(30)
        table.assign_rows([1], [[5, 5]])
        table.assign_rows([2], fill_rows([2], job.rank))
        if job.rank == 0:
            push_ones(job, table, [1])
            job.flush()
            has_pushed.set()
        job.barrier()
        return read_table(table)

    assert train(script, "async", workers=2) == [{1: 4, 2: 1}] * 2


@pytest.mark.parametrize(
    ("ids", "values", "error_type", "message"),
    [
        ([1, 2], [[1, 1]], ValueError, r"shape \(2, 2\)"),
        ([1.0], [[1, 1]], TypeError, "ids must be integers"),
        ([1], np.array([["a", "b"]]), TypeError, "real numbers"),
        (IDS, np.vstack([VALUES[:-1], [[0, 1e39]]]), ValueError, "id 249 has a NaN or infinite"),
        (np.arange(401), np.ones((401, 2)), ValueError, "401 rows, because max_rows is 400"),
    ],
)
def test_invalid_write_changes_nothing(ids, values, error_type, message):
    with Cluster() as cluster, cluster.connect() as job:
        table = job.sparse("t", 2, ADAGRAD, max_rows=400)
        table.assign_rows([7], [[3, 3]])
        for write_rows in (table.assign_rows, table.replace_rows):
            with pytest.raises(error_type, match=f"table 't'.*{message}"):
                write_rows(ids, values)
        assert read_table(table) == {7: 3}
        assert cluster.services[0].shard.row_write_stage.reserved_bytes == 0


def test_write_beyond_memory_limit_changes_nothing(monkeypatch):
    monkeypatch.setattr(row_write, "CHUNK_BYTES", 1 << 20)
    limit_mb = psutil.Process().memory_info().rss // 2**20 * 10 // 9 + 150
    with (
        Cluster(servers=2) as cluster,
        cluster.connect(strategy(server={"memory_limit_mb": limit_mb})) as job,
    ):
        table = job.sparse("t", 256, ps.optim.Adam())
        with pytest.raises(ps.ServerMemoryError, match="table 't'; the write changed nothing"):
            table.assign_rows(np.arange(10**6), np.broadcast_to(1.0, (10**6, 256)))
        assert len(table) == 0
        table.assign_rows([1], np.ones((1, 256)))
        assert read_table(table) == {1: 1}


@pytest.mark.parametrize("mode", MODES)
def test_one_worker_stores_initial_rows_before_any_can_pull(mode):
    calling_ranks = []

    def script(job):
        def load_rows():
            calling_ranks.append(job.rank)
            yield IDS[:120], VALUES[:120]
            yield IDS[120:].tolist(), VALUES[120:].tolist()

        return job.sparse("t", 2, ADAGRAD, admit_after=3, initial_rows=load_rows).pull(IDS)

    assert np.array_equal(train(script, mode, workers=3, servers=2), [VALUES] * 3)
    assert len(calling_ranks) == 1


def test_failed_initial_rows_leave_no_row_behind():
    def load_and_fail():
        yield [1], [[1, 1]]
        raise OSError("unreadable")

    with ps.connect() as job:
        with pytest.raises(OSError, match="unreadable"):
            job.sparse("t", 2, ADAGRAD, initial_rows=load_and_fail)
        with pytest.raises(TypeError, match=r"must yield \(ids, values\) pairs"):
            job.sparse("t", 2, ADAGRAD, initial_rows=lambda: (IDS, VALUES))
        with pytest.raises(TypeError, match="must be a function"):
            job.sparse("t", 2, ADAGRAD, initial_rows=[(IDS, VALUES)])
        table = job.sparse("t", 2, ADAGRAD, initial_rows=lambda: [([2], [[2, 2]])])
        assert read_table(table) == {2: 2}


def test_initial_rows_on_only_some_workers_are_rejected():
    with Cluster(workers=2) as cluster, cluster.connect() as job, cluster.connect(rank=1) as other:
        other.sparse("t", 2, ADAGRAD)
        with pytest.raises(ps.MismatchError, match="pass it on every worker"):
            job.sparse("t", 2, ADAGRAD, initial_rows=lambda: [(IDS, VALUES)])
