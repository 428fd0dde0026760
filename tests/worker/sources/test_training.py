import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import MODES, Cluster, Counter, SimulatedCrash, simulate_crash, train
from tests.data.support import RangeSource, write_parquet, write_parquet_files
from tests.worker.sources.counting import RowCounter


@pytest.fixture
def directory(tmp_path):
    """Has 240 rows."""
    write_parquet_files(tmp_path / "data", [100, 0, 7, 33, 100], row_group_size=16)
    return tmp_path / "data"


def count_rows(job, directory, row_count=240, **options):
    return RowCounter(job).train(ps.data.ParquetSource(directory), **options).pull_counts(row_count)


def assert_exact(cluster, mode, counts):
    assert cluster.poll()["status"]["samples"] == 240
    assert mode == "geo" or set(counts) == {1}


@pytest.mark.parametrize("mode", MODES)
def test_each_row_is_trained_once_per_epoch(mode, directory):
    def script(job):
        return RowCounter(job).train(ps.data.ParquetSource(directory), epochs=2).batches

    with Cluster(workers=3, servers=2) as cluster:
        ids = [i for batches in cluster.run(script, mode) for batch in batches for i in batch]
        assert sorted(ids) == sorted(2 * list(range(240)))
        assert cluster.poll()["status"]["samples"] == 480


@pytest.mark.parametrize(
    ("row_counts", "busy_worker_count"), [([90], 3), ([0, 0], 0), ([1], 1), ([3] * 200, 3)]
)
def test_any_file_layout_is_shared_and_ends(row_counts, busy_worker_count, tmp_path):
    row_count = write_parquet_files(tmp_path, row_counts)
    counters = train(lambda job: RowCounter(job).train(ps.data.ParquetSource(tmp_path)), workers=3)
    ids = [value for counter in counters for batch in counter.batches for value in batch]
    assert sorted(ids) == list(range(row_count))
    assert sum(bool(counter.batches) for counter in counters) == busy_worker_count


def test_user_source_with_fewer_splits_than_workers_is_read_once():
    sources = [RangeSource([30, 9]) for _ in range(3)]
    counts = train(lambda job: RowCounter(job).train(sources[job.rank]).pull_counts(39), workers=3)
    assert set(counts[0]) == {1}
    assert sorted(call for source in sources for call in source.calls) == [(0, 0), (1, 0)]


@pytest.mark.parametrize("mode", MODES)
def test_rows_of_a_crashed_worker_are_reassigned(mode, directory):
    has_crashed, has_joined = threading.Event(), threading.Event()

    def script(job):
        if job.rank == 0:
            return count_rows(job, directory, before_step=lambda s: s == 4 and has_joined.wait(30))
        with contextlib.suppress(SimulatedCrash):
            count_rows(job, directory, before_step=lambda step: step == 3 and simulate_crash(job))
        return has_crashed.set()

    def run_replacement():
        has_crashed.wait(30)
        with cluster.connect(mode, rank=5) as job:
            has_joined.set()
            return count_rows(job, directory)

    with Cluster(workers=2, servers=2) as cluster, ThreadPoolExecutor() as pool:
        replacement = pool.submit(run_replacement)
        counts = cluster.run(script, mode)[0]
        assert replacement.result() == counts
        assert_exact(cluster, mode, counts)


@pytest.mark.parametrize("mode", MODES)
def test_loop_continues_after_a_server_is_lost(mode, directory, tmp_path):
    def script(job):
        def inject_fault(step):
            if job.rank == 0 and step == 3:
                job.save()
            if job.rank == 0 and step == 9:
                cluster.restart(1)

        return count_rows(job, directory, before_step=inject_fault)

    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path / "saved")) as cluster:
        assert_exact(cluster, mode, cluster.run(script, mode)[0])


def test_sync_equals_one_process_on_the_same_rounds_and_a_rollback_changes_no_bit(
    directory, tmp_path
):
    def run_job(name, has_fault):
        def script(job):
            weight, batches = job.dense("w", 0.0, ps.optim.SGD(lr=0.1)), []
            for batch in job.read_batches(ps.data.ParquetSource(directory), 7, epochs=2, seed=5):
                batches.append(ids := batch["id"].to_numpy())
                if has_fault and job.rank == 0 and len(batches) in (4, 15):
                    job.save() if len(batches) == 4 else cluster.restart(1)
                job.push({weight: np.mean(weight.pull() - ids)})
            return float(weight.pull()), batches

        with Cluster(workers=3, servers=2, checkpoint_dir=str(tmp_path / name)) as cluster:
            return cluster.run(script)

    results, expected = run_job("plain", False), 0.0
    for index in range(max(len(batches) for _, batches in results)):
        ids = np.concatenate([b[index] for _, b in results if index < len(b)])
        expected -= 0.1 * np.mean(expected - ids)
    assert results[0][0] == pytest.approx(expected, rel=1e-5)
    assert run_job("fault", True)[0][0] == results[0][0]


def test_resume_on_other_counts_trains_the_remaining_rows(directory, tmp_path):
    def interrupt(step):
        if step == 9:
            raise KeyboardInterrupt

    def first_script(job):
        count_rows(job, directory, before_step=interrupt)

    options = {"checkpoint_dir": str(tmp_path / "saved")}
    with pytest.raises(KeyboardInterrupt):
        train(first_script, workers=2, servers=2, **options)
    counts = train(lambda job: count_rows(job, directory, batch_size=9), workers=3, **options)
    assert set(counts[0]) == {1}


def test_relaunch_on_a_grown_directory_trains_only_the_new_files(directory, tmp_path):
    def script(job):
        counter, loop_counter = RowCounter(job), Counter()
        job.track("loops", loop_counter)
        for _ in job.batches(4, 2):
            job.push({})
        for seed in range(2):
            counter.train(ps.data.ParquetSource(directory), seed=seed)
        return sum(map(len, counter.batches)), set(counter.pull_counts(row_count))

    options, row_count = {"workers": 2, "checkpoint_dir": str(tmp_path / "saved")}, 240
    assert [counts for _, counts in train(script, **options)] == [{2}, {2}]
    (directory / "part-0-0.parquet").unlink()
    row_count = write_parquet_files(directory, [20, 5], first_id=240)
    results = train(script, **options)
    assert sum(trained_count for trained_count, _ in results) == 2 * 25
    assert results[0][1] == {2}


def test_changed_file_is_named_on_a_relaunch(directory, tmp_path):
    options = {"checkpoint_dir": str(tmp_path / "saved")}
    train(lambda job: count_rows(job, directory), **options)
    write_parquet(directory / "part-100-2.parquet", range(8))
    with pytest.raises(ps.MismatchError, match=r"part-100-2\.parquet has changed"):
        train(lambda job: count_rows(job, directory), **options)


def test_corrupt_file_is_named_and_trained_after_its_repair(directory, tmp_path):
    path, options = directory / "part-107-3.parquet", {"checkpoint_dir": str(tmp_path / "saved")}
    content = path.read_bytes()
    path.write_bytes(content[:-20])
    with pytest.raises(ps.data.DataError, match=r"part-107-3\.parquet"):
        train(lambda job: count_rows(job, directory, shuffle=False), **options)
    path.write_bytes(content)
    assert set(train(lambda job: count_rows(job, directory, shuffle=False), **options)[0]) == {1}


def test_loop_that_was_left_by_break_is_not_resumed_after_a_later_one(directory, tmp_path):
    def script(job):
        counter = RowCounter(job)
        for batch in job.read_batches(ps.data.ParquetSource(directory), 4):
            counter.push_batch(batch)
            break
        counter.train(RangeSource([5]))
        return len(counter.batches)

    options = {"checkpoint_dir": str(tmp_path / "saved")}
    assert train(script, **options) == [3]
    with pytest.raises(ps.MismatchError, match="trained nothing"):
        train(script, **options)


def test_idle_worker_takes_over_rows_of_a_slow_one(directory):
    has_taken_over = threading.Event()

    def script(job):
        def before_step(step):
            if job.rank == 0:
                has_taken_over.wait(0.3)
            elif step == 35:
                has_taken_over.set()

        return count_rows(job, directory, before_step=before_step)

    assert set(train(script, "async", workers=2)[0]) == {1}
    assert has_taken_over.is_set()


def test_transform_runs_in_loader_processes_and_may_refer_to_the_job(directory):
    def script(job):
        def transform(batch):
            return job.rank, batch["id"].to_pylist()

        source, progress = ps.data.ParquetSource(directory), []
        for rank, ids in job.read_batches(source, 50, transform=transform, loader_workers=1):
            progress.append((rank, len(ids), round(job.progress, 1)))
        return progress

    (progress,) = train(script)
    assert [row_count for _, row_count, _ in progress] == [50, 50, 50, 50, 40]
    assert progress[-1] == (0, 40, 1)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda job: job.read_batches(RangeSource([9]), 2, seed=job.rank), "seed=. does not"),
        (
            lambda job: job.read_batches(RangeSource([9]), 2) if job.rank else job.batches(9, 2),
            "where",
        ),
    ],
)
def test_workers_with_different_loops_are_rejected(read, message):
    with pytest.raises(ps.MismatchError, match=message):
        train(lambda job: [None for _ in read(job)], workers=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("source", "data/"),
        ("batch_size", 0),
        ("epochs", -1),
        ("transform", 3),
        ("loader_workers", 1.5),
    ],
)
def test_invalid_argument_is_named(name, value):
    arguments = {"source": RangeSource([9]), "batch_size": 2, name: value}
    with pytest.raises((TypeError, ValueError), match=f"job.read_batches: {name}"):
        train(lambda job: job.read_batches(**arguments))
