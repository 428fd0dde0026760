import threading

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import MODES, Cluster, strategy, train
from tests.support.round_trips import record_round_trips


def push_constant_gradients(job):
    table = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
    rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
    gradient = (1.0, 100.0)[job.rank]
    for _ in range(20):
        ids = np.arange(50)
        job.push({table: np.full(20_000, gradient), rows: ps.Rows(ids, np.full((50, 1), gradient))})
    job.barrier()
    return {*table.pull(), *rows.pull(np.arange(50)).ravel()}


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("sync", -1010), ("async", -2020), ("half-async", -2020), ("geo:20", -1010)],
)
@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_constant_gradients_give_each_modes_expected_value(mode, expected, transport, monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", transport)
    assert train(push_constant_gradients, mode, workers=2, servers=2) == [{expected}] * 2


@pytest.mark.parametrize("server_count", [1, 3])
@pytest.mark.parametrize("mode", ["sync", "async", "half-async", "geo:3"])
def test_learning_rate_schedule_continues_after_a_resume(mode, server_count, tmp_path):
    def script(job):
        optimizer = ps.optim.SGD(lr=lambda step: 0.5**step)
        table, rows = job.dense("w", np.zeros(30_000), optimizer), job.sparse("r", 1, optimizer, 0)
        for _ in range(5):
            job.push({table: np.ones(30_000), rows: ps.Rows(np.arange(9), np.ones((9, 1)))})
        job.flush()
        return {*table.pull(), *rows.pull(np.arange(9)).ravel()}

    for step_count in (5, 10):
        result = train(script, mode, servers=server_count, checkpoint_dir=str(tmp_path))
        assert result == [{-2 + 2 * 0.5**step_count}]


@pytest.mark.parametrize("mode", ["async", "half-async:none"])
def test_eight_workers_lose_no_update_and_see_no_torn_value(mode):
    def script(job):
        table = job.dense("w", np.zeros(600_000), ps.optim.SGD(lr=1))
        for _ in range(10):
            job.push({table: np.ones(600_000, np.float32)})
            assert np.ptp(table.pull()) == 0
        job.barrier()
        return table.pull()[0]

    assert train(script, mode, workers=8) == [-80] * 8


@pytest.mark.parametrize("table_count", [1, 9])
@pytest.mark.parametrize("mode", MODES)
def test_overwriting_a_pulled_array_changes_no_later_pull(mode, table_count):
    def script(job):
        sizes = [8] * (table_count - 1) + [300_000]
        tables = [
            job.dense(f"w{i}", np.zeros(size), ps.optim.SGD(lr=1)) for i, size in enumerate(sizes)
        ]
        gradients, max_value = {table: np.ones(table.shape, np.float32) for table in tables}, 0
        for _ in range(60):
            job.push(gradients)
            for table in tables:
                values = table.pull()
                max_value = max(max_value, values[0])
                values[0] = 1
        job.flush()
        return max_value, tables[-1].pull()[0]

    assert train(script, mode) == [(0, -60)]


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
def test_half_async_reads_its_own_pushes_and_bounds_the_staleness(max_staleness):
    def script(job):
        step_counts, staleness_values = (
            job.dense("step_counts", np.zeros(2), ps.optim.SGD(lr=1)),
            [],
        )
        for step in range(1, 21):
            job.push({step_counts: -np.eye(2)[job.rank]})
            pulled_counts = step_counts.pull()
            assert pulled_counts[job.rank] == step
            staleness_values.append(step - pulled_counts.min())
            while (
                job.rank
                and step <= 20 - max_staleness
                and step_counts.pull()[0] < step + max_staleness
            ):
                pass  # The slow worker lets the other reach the staleness bound.
        job.barrier()
        return max(staleness_values)

    assert max(train(script, f"half-async:{max_staleness}", workers=2, servers=2)) == max_staleness


def test_half_async_without_a_bound_never_waits():
    finished_event = threading.Event()

    def script(job):
        if job.rank:
            return finished_event.wait(30)
        for _ in range(50):
            job.push({})
        return finished_event.set() or True

    assert train(script, "half-async:none", workers=2) == [True, True]


@pytest.mark.parametrize("mode", MODES)
def test_admission_counts_every_occurrence_and_gradients_are_summed(mode):
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0, admit_after=100)
        job.push({rows: ps.Rows([7] * 100 + [8] * 99, np.ones((199, 1)))})
        job.barrier()
        return rows.pull([7, 8]).ravel().tolist(), len(rows)

    assert train(script, mode, servers=2) == [([-100, 0], 1)]


@pytest.mark.parametrize("mode", MODES)
def test_prefetched_rows_save_a_round_trip_and_keep_the_modes_guarantee(mode):
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        rows.pull([1, 2])
        job.prefetch({rows: [2, 1]})
        job.push({rows: ps.Rows([1], [[1.0]])})
        round_trips = record_round_trips(job, shard_indices=(0, 1))
        return rows.pull([2, 1]).ravel().tolist(), round_trips.count("pull rows")

    ((values, pull_count),) = train(script, mode, servers=2)
    assert values == [0, -1] or (mode == "async" and values == [0, 0])
    assert pull_count == 0


def test_mismatched_strategy_or_table_is_rejected():
    with Cluster(workers=2) as cluster, cluster.connect("async") as job:
        with pytest.raises(ps.MismatchError, match="mode"):
            cluster.connect("sync", rank=1)
        job.sparse("rows", 4, ps.optim.SGD())
        with (
            cluster.connect(strategy("async"), rank=1) as other_job,
            pytest.raises(ps.MismatchError, match=r"'rows'.*dim is 8, not 4"),
        ):
            other_job.sparse("rows", 8, ps.optim.SGD())
