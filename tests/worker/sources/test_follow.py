from concurrent.futures import ThreadPoolExecutor

import pytest

import psstrategy as ps
from tests.cluster import Cluster, strategy
from tests.data.support import write_parquet, write_parquet_files
from tests.support.polling import wait_until
from tests.worker.sources.counting import RowCounter


class StopRequested(Exception):
    pass


def get_sample_count(cluster):
    return cluster.poll()["status"]["samples"]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_files_are_trained_as_they_appear_across_idle_time_and_a_rollback(mode, tmp_path):
    directory, jobs = tmp_path / "data", []
    directory.mkdir()

    def script(job):
        counter = RowCounter(job)
        jobs.append(job)
        with pytest.raises(StopRequested):
            counter.train(ps.data.ParquetSource(directory, follow=True))
        return counter.pull_counts(70)

    with (
        Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path / "saved")) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        results = pool.submit(cluster.run, script, strategy(mode, rpc_timeout_seconds=2))
        try:
            write_parquet_files(directory, [30, 10])
            wait_until(lambda: results.done() or get_sample_count(cluster) == 40)
            # A half-written file is skipped, and the job is idle for longer than rpc_deadline.
            content = write_parquet(tmp_path / "complete", range(40, 70)).read_bytes()
            (directory / "late.parquet").write_bytes(content[:100])
            with pytest.raises(TimeoutError):
                results.result(timeout=2.5 if mode == "sync" else 0)
            cluster.restart(1)
            (directory / "late.parquet").write_bytes(content)
            wait_until(lambda: results.done() or get_sample_count(cluster) == 70)
        finally:
            for job in jobs:
                job.request_stop(StopRequested())
        assert set(results.result()[0]) == {1}


def test_break_in_one_worker_ends_the_loop_of_idle_workers(tmp_path):
    write_parquet(tmp_path / "a.parquet", range(40))

    def script(job):
        counter = RowCounter(job)
        for batch in job.read_batches(ps.data.ParquetSource(tmp_path, follow=True), 4):
            counter.push_batch(batch)
            if job.rank == 0:
                break
        job.barrier()
        return counter.pull_counts(40)

    with Cluster(workers=2) as cluster:
        assert set(cluster.run(script)[0]) == {1}
