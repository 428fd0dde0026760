import contextlib
import threading

import pytest

import psstrategy as ps
from tests.cluster import MODES, Cluster, SimulatedCrash, simulate_crash, train
from tests.data.support import RangeSource, write_parquet_files
from tests.worker.sources.counting import RowCounter

ALL_IDS = list(range(90))


@pytest.fixture
def directory(tmp_path):
    write_parquet_files(tmp_path / "data", [60, 0, 30], row_group_size=16)
    return tmp_path / "data"


def evaluate(job, directory, after_batch=lambda: None):
    ids = []
    for batch in job.read_batches(ps.data.ParquetSource(directory), 8, training=False):
        ids += batch["id"].to_pylist()
        after_batch()
    return ids


def merge_ids(ids_per_worker):
    return sorted(value for ids in ids_per_worker for value in ids or ())


@pytest.mark.parametrize("mode", MODES)
def test_each_pass_gives_each_row_to_one_worker(mode, directory):
    def script(job):
        passes = [evaluate(job, directory)]
        RowCounter(job).train(ps.data.ParquetSource(directory), 30)
        return [*passes, evaluate(job, directory), evaluate(job, directory)]

    for ids_per_worker in zip(*train(script, mode, workers=3), strict=True):
        assert merge_ids(ids_per_worker) == ALL_IDS
        assert all(ids_per_worker)


def test_one_worker_may_evaluate_alone(directory):
    def script(job):
        ids = evaluate(job, directory) if job.rank == 0 else []
        return sorted(ids), job.all_reduce(len(ids))

    assert train(script, workers=3) == [(ALL_IDS, 90), ([], 90), ([], 90)]


def test_workers_with_different_sources_each_read_their_own():
    def script(job):
        source = RangeSource([5 + job.rank] * 2)
        return sum(map(len, job.read_batches(source, 3, training=False)))

    assert train(script, workers=2) == [10, 12]


def test_pass_inside_a_training_loop_does_not_end_it(directory):
    def script(job):
        passes = []

        def before_step(step):
            if step in (1, 3):
                passes.append(evaluate(job, directory))

        counter = RowCounter(job).train(RangeSource([20, 20]), before_step=before_step)
        assert set(counter.pull_counts(40)) == {1}
        return passes

    assert list(map(merge_ids, zip(*train(script, workers=2), strict=True))) == [ALL_IDS] * 2


def test_pass_after_one_that_a_worker_left_by_break_is_complete(directory):
    def script(job):
        for _ in job.read_batches(ps.data.ParquetSource(directory), 8, training=False):
            if job.rank == 0:
                break
        return evaluate(job, directory)

    ids_per_worker = train(script, workers=2)
    assert merge_ids(ids_per_worker) == ALL_IDS
    assert all(ids_per_worker)


def test_survivors_read_the_share_of_a_lost_worker_and_its_replacement_gets_none(directory):

    def script(job):
        if job.rank < 2:
            ids = evaluate(job, directory)
            job.barrier()
            return ids
        with contextlib.suppress(SimulatedCrash):
            evaluate(job, directory, lambda: simulate_crash(job))
        with cluster.connect(rank=2) as replacement:
            ids = evaluate(replacement, directory)
            replacement.barrier()
            assert ids == []
        return None

    with Cluster(workers=3) as cluster:
        assert merge_ids(cluster.run(script)) == ALL_IDS


def test_replacement_of_the_only_worker_reads_all_rows(directory):
    with Cluster() as cluster:
        with contextlib.suppress(SimulatedCrash), cluster.connect() as job:
            evaluate(job, directory, lambda: simulate_crash(job))
        assert merge_ids(cluster.run(lambda job: evaluate(job, directory))) == ALL_IDS


def test_rollback_in_a_pass_repeats_no_row(directory, tmp_path):
    has_restarted = threading.Event()

    def script(job):
        def restart_once():
            if job.rank == 0 and not has_restarted.is_set():
                cluster.restart(1)
                has_restarted.set()

        return evaluate(job, directory, restart_once)

    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path / "saved")) as cluster:
        assert merge_ids(cluster.run(script)) == ALL_IDS
