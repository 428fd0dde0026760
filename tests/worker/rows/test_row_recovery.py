"""Writes of rows through lost connections, workers and servers, and in resumed scripts."""

import contextlib
import errno
import itertools

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.transport.errors import UnreachableError
from psstrategy.worker.rows import redo_log, row_write, scanner
from tests.cluster import MODES, Cluster, Counter, SimulatedCrash, simulate_crash
from tests.worker.rows.tables import ADAGRAD, fill_rows, push_ones, read_table

IDS = np.arange(40)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(row_write, "CHUNK_BYTES", 320)
    monkeypatch.setattr(scanner, "_READ_BYTES", 160)


def inject_fault(job, event_index, fault):
    """Call `fault` at the protocol event with this index. Returns a list that then has an entry."""
    indices, injected = itertools.count(), []

    def run_if_due(event):
        if next(indices) == event_index:
            injected.append(event)
            fault()

    job.probe.add_hook(run_if_due)
    return injected


def break_connection():
    raise UnreachableError("injected")


def test_write_is_all_or_nothing_wherever_its_worker_dies():
    """Two chunks on two shards make 16 events, and the commit makes two."""
    row_counts = []
    for event_index in (4, 7, 15, 16, 17):
        with Cluster(workers=2, servers=2) as cluster, cluster.connect("async") as survivor:
            job = cluster.connect("async", rank=1)
            table = job.sparse("t", 2, ADAGRAD)
            inject_fault(job, event_index, lambda job=job: simulate_crash(job))
            with pytest.raises(SimulatedCrash):
                table.assign_rows(IDS, fill_rows(IDS, 1))
            row_counts.append(len(survivor.sparse("t", 2, ADAGRAD)))
    assert row_counts == [0, 0, 0, 0, 40]


def test_write_whose_response_is_lost_is_not_applied_again():
    with Cluster(workers=2) as cluster, cluster.connect("async") as job:
        other_job = cluster.connect("async", rank=1)
        table, other_table = (each.sparse("t", 2, ADAGRAD) for each in (job, other_job))

        def train_and_break_connection():
            push_ones(other_job, other_table, [1])
            other_job.close()
            break_connection()

        inject_fault(job, 5, train_and_break_connection)
        table.assign_rows([1], [[5, 5]], skip_on_replay=False)
        assert read_table(table) == {1: 4}


@pytest.mark.parametrize("lost_index", [0, 1])
@pytest.mark.parametrize("event_index", [3, 16, 17, 21])
def test_import_survives_server_loss_at_any_point(tmp_path, lost_index, event_index):
    with Cluster(servers=2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        table = job.sparse("t", 2, ADAGRAD, initial_rows=lambda: [([98, 99], [[9, 9]] * 2)])
        injected = inject_fault(job, event_index, lambda: cluster.restart(lost_index))
        table.assign_rows(IDS, fill_rows(IDS, 1))
        table.delete_rows([0, 98])
        table.assign_rows([1], [[2, 2]])
        assert read_table(table) == {**dict.fromkeys(range(2, 40), 1), 1: 2, 99: 9}
        assert injected


@pytest.mark.parametrize("limit", ["size", "disk"])
def test_write_that_log_cannot_hold_is_saved_instead(tmp_path, monkeypatch, limit):
    def fail_to_create(**options):
        raise OSError(errno.ENOSPC, "full")

    if limit == "size":
        monkeypatch.setattr(redo_log, "MAX_LOG_BYTES", 100)
    else:
        monkeypatch.setattr(redo_log.tempfile, "TemporaryFile", fail_to_create)
    with Cluster(checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        table = job.sparse("t", 2, ADAGRAD)
        table.assign_rows([50], [[1, 1]])
        table.assign_rows(IDS, fill_rows(IDS, 1))
        cluster.restart(0)
        assert len(table) == 41


def test_writes_on_both_sides_of_barrier_keep_their_order(tmp_path):
    def script(job):
        table = job.sparse("t", 2, ADAGRAD)
        if job.rank == 0:
            table.assign_rows([1, 2], fill_rows([1, 2], 1))
        job.barrier()
        if job.rank == 1:
            table.assign_rows([1], [[2, 2]])
            cluster.restart(1)
            assert len(table) == 2
        job.barrier()
        return read_table(table)

    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path)) as cluster:
        assert cluster.run(script) == [{1: 2, 2: 1}] * 2


def test_iteration_continues_after_server_loss(tmp_path):
    with Cluster(servers=2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        table = job.sparse("t", 2, ADAGRAD, initial_rows=lambda: [(IDS, fill_rows(IDS, 1))])
        injected = inject_fault(job, 20, lambda: cluster.restart(1))
        assert read_table(table) == dict.fromkeys(IDS, 1)
        assert injected


@pytest.mark.parametrize(
    ("mode", "accumulation_steps"), [*((mode, 1) for mode in MODES), ("sync", 2)]
)
def test_write_in_loop_survives_rollback(tmp_path, monkeypatch, mode, accumulation_steps):
    monkeypatch.setenv("CPU_NUM", str(accumulation_steps))
    with Cluster(servers=2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect(mode) as job:
        table, repeated_table = (job.sparse(name, 2, ADAGRAD, init_std=0) for name in "tr")
        job.track("counter", counter := Counter())
        for index, batch in enumerate(job.batches(8, 1, shuffle=False)):
            if index == 3:
                table.delete_rows([0])
                table.assign_rows([9], [[9, 9]])
            if index == 6:
                cluster.restart(1)
            repeated_table.assign_rows(batch, [[1, 1]], durable=False)
            push_ones(job, table, batch)
            counter.value += 1
        expected_ids = range(1, 8)
        if accumulation_steps == 1:
            assert read_table(table) == {**dict.fromkeys(expected_ids, -1), 9: 9}
        assert (read_table(table).keys(), counter.value) == ({*expected_ids, 9}, 8)
        assert read_table(repeated_table) == dict.fromkeys(range(8), 1)


def import_and_train(job, ids, value, epochs):
    table = job.sparse("t", 2, ps.optim.SGD(lr=1), init_std=0)
    table.assign_rows(ids, fill_rows(ids, value))
    table.delete_rows([0])
    for _ in job.batches(1, 1, epochs):
        push_ones(job, table, [0, 1])
    return table


@pytest.mark.parametrize("mode", MODES)
def test_resumed_script_does_not_overwrite_trained_rows(tmp_path, mode, caplog):
    with ps.connect(ps.strategy.parse_strategy(mode), checkpoint_dir=tmp_path) as job:
        import_and_train(job, [0, 1, 2], 10, epochs=1).delete_rows([2])
    with ps.connect(ps.strategy.parse_strategy(mode), checkpoint_dir=tmp_path) as job:
        assert read_table(import_and_train(job, [0, 1, 2], 20, epochs=2)) == {0: -2, 1: 8}
    assert "assign_rows was skipped" in caplog.text


def test_resumed_script_with_more_ids_adds_only_missing_rows(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        import_and_train(job, [1], 10, epochs=1)
    with ps.connect(checkpoint_dir=tmp_path) as job:
        assert read_table(import_and_train(job, [1, 2], 10, epochs=2)) == {0: -2, 1: 8, 2: 10}


def test_new_writes_of_later_scripts_are_applied(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        import_and_train(job, [1, 2, 3], 10, epochs=1)
    for value in (5, 6):
        with ps.connect(checkpoint_dir=tmp_path) as job:
            table = job.sparse("t", 2, ps.optim.SGD(lr=1), init_std=0)
            table.delete_rows([3])
            table.assign_rows([1, 2], fill_rows([1, 2], value), skip_on_replay=False)
            job.barrier()
            table.assign_rows([0], [[value, value]])
            assert read_table(table) == dict.fromkeys([0, 1, 2], value)


@pytest.mark.parametrize("interrupted_loop_index", [0, 1, None])
def test_resume_without_later_step_does_not_repeat_computed_write(tmp_path, interrupted_loop_index):
    def double_and_train(job, interrupted_loop_index):
        sgd = ps.optim.SGD(lr=1)
        table = job.sparse("t", 2, sgd, initial_rows=lambda: [([0], [[10, 10]])])
        for loop_index in range(2):
            table.assign_rows([0], 2 * table.pull([0]))
            for _ in job.batches(1, 1):
                if loop_index == interrupted_loop_index:
                    raise KeyboardInterrupt
                push_ones(job, table, [0])
        job.barrier()
        table.assign_rows([0], 2 * table.pull([0]))
        return read_table(table)

    with contextlib.suppress(KeyboardInterrupt), ps.connect(checkpoint_dir=tmp_path) as job:
        double_and_train(job, interrupted_loop_index)
    with ps.connect(checkpoint_dir=tmp_path) as job:
        assert double_and_train(job, None) == {0: 74}
        push_ones(job, job.sparse("other", 2, ADAGRAD), [0])


def test_replacement_skips_predecessors_writes_and_makes_remaining_ones():
    def double_rows(job):
        table = job.sparse("t", 2, ADAGRAD, initial_rows=lambda: [([1, 2], [[1, 1]] * 2)])
        for row_id in (1, 2):
            table.assign_rows([row_id], 2 * table.pull([row_id]))
            yield read_table(table)

    with Cluster() as cluster:
        job = cluster.connect()
        next(double_rows(job))
        with contextlib.suppress(SimulatedCrash):
            simulate_crash(job)
        with cluster.connect() as replacement:
            assert list(double_rows(replacement))[-1] == {1: 2, 2: 2}


def test_initial_rows_are_not_loaded_into_restored_table(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        push_ones(job, job.sparse("t", 2, ADAGRAD, initial_rows=lambda: [([1], [[5, 5]])]), [1])
    with ps.connect(checkpoint_dir=tmp_path) as job:
        assert read_table(job.sparse("t", 2, ADAGRAD, initial_rows=pytest.fail)) == {1: 4}


def test_another_worker_completes_initial_rows_of_lost_worker():
    with Cluster(workers=2) as cluster, cluster.connect("async") as survivor:
        job = cluster.connect("async", rank=1)

        def load_and_crash():
            yield [7], [[7, 7]]
            simulate_crash(job)

        with pytest.raises(SimulatedCrash):
            job.sparse("t", 2, ADAGRAD, initial_rows=load_and_crash)
        table = survivor.sparse("t", 2, ADAGRAD, initial_rows=lambda: [([1], [[1, 1]])])
        assert read_table(table) == {1: 1}
