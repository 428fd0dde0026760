import contextlib
import threading

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import Cluster, SimulatedCrash, simulate_crash, train
from tests.data.support import write_parquet_files
from tests.worker.sources.counting import RowCounter


@pytest.fixture
def directory(tmp_path):
    write_parquet_files(tmp_path / "data", [24, 16])
    return tmp_path / "data"


@pytest.fixture
def options(tmp_path):
    return {"workers": 2, "checkpoint_dir": str(tmp_path / "saved")}


def train_epochs(job, directory, epoch_count=3, before_step=lambda epoch, step: None):
    """Return the evaluated row count by epoch, and the update counts of all rows."""
    counter, source, row_count_per_epoch = RowCounter(job), ps.data.ParquetSource(directory), {}
    for epoch in job.iter_epochs(epoch_count):
        counter.train(source, before_step=lambda step, epoch=epoch: before_step(epoch, step))
        batches = job.read_batches(source, 16, training=False)
        row_count_per_epoch[epoch] = int(job.all_reduce(sum(map(len, batches))))
    return row_count_per_epoch, set(counter.pull_counts(max(row_count_per_epoch.values())))


def interrupt_in_epoch_1(epoch, step):
    if (epoch, step) == (1, 1):
        raise KeyboardInterrupt


def test_each_epoch_has_another_order(directory):
    def script(job):
        counter = RowCounter(job)
        for _ in job.iter_epochs(2):
            counter.train(ps.data.ParquetSource(directory))
        return counter.batches

    first, second = np.reshape(train(script), (2, 40))
    assert sorted(first) == sorted(second) == list(range(40))
    assert first.tolist() != second.tolist()


def test_new_files_get_every_epoch_also_if_that_launch_is_interrupted(directory, options):
    def script(job):
        return train_epochs(job, directory)

    assert train(script, **options)[0] == ({0: 40, 1: 40, 2: 40}, {3})
    write_parquet_files(directory, [24], first_id=40)
    with pytest.raises(KeyboardInterrupt):
        train(lambda job: train_epochs(job, directory, 3, interrupt_in_epoch_1), **options)
    assert train(script, **options)[0] == ({1: 64, 2: 64}, {3})
    with pytest.raises(ps.MismatchError, match="trained nothing"):
        train(script, **options)
    assert train(lambda job: train_epochs(job, directory, 4), **options)[0] == ({3: 64}, {4})


def test_rollback_to_the_previous_launch_keeps_every_epoch_of_new_files(directory, options):
    has_restarted = threading.Event()

    def script(job):
        def restart_once(epoch, step):
            if job.rank == 0 and step == 1 and not has_restarted.is_set():
                has_restarted.set()
                cluster.restart(1)

        return train_epochs(job, directory, 2, restart_once)

    train(lambda job: train_epochs(job, directory, 2), **options)
    write_parquet_files(directory, [24], first_id=40)
    with Cluster(servers=2, **options) as cluster:
        assert cluster.run(script)[0] == ({0: 64, 1: 64}, {2})


def test_replacement_continues_in_the_unfinished_epoch(directory):
    def crash_in_epoch_1(epoch, step):
        if (epoch, step) == (1, 3):
            simulate_crash(job)

    with Cluster() as cluster:
        with contextlib.suppress(SimulatedCrash), cluster.connect() as job:
            train_epochs(job, directory, 3, crash_in_epoch_1)
        assert cluster.run(lambda job: train_epochs(job, directory)) == [({1: 40, 2: 40}, {3})]


def test_resumed_script_that_stops_at_a_finished_loop_fails(directory, options):
    def script(job):
        counter = RowCounter(job)
        for epoch in range(3):
            counter.train(
                ps.data.ParquetSource(directory),
                before_step=lambda step, epoch=epoch: interrupt_in_epoch_1(epoch, step),
            )
            if not counter.batches:
                break

    with pytest.raises(KeyboardInterrupt):
        train(script, **options)
    with pytest.raises(ps.MismatchError, match=r"job\.iter_epochs"):
        train(script, **options)
