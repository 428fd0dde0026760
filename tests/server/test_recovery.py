import contextlib
import gc
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import psstrategy as ps
from tests.cluster import MODES, Cluster, Counter, SimulatedCrash, simulate_crash, strategy
from tests.support.polling import wait_until
from tests.support.round_trips import is_commit

# Each push changes a row by exactly 1, for any scale of its gradient.
COUNTING_OPTIMIZER = ps.optim.Adam(lr=1, betas=(0, 0), eps=1e-30)


def count_samples(job, before_step=lambda step: None):
    rows = job.sparse("rows", 1, COUNTING_OPTIMIZER, init_std=0)
    for step, batch in enumerate(job.batches(240, 4)):
        before_step(step)
        job.push({rows: ps.Rows(batch, -np.ones((len(batch), 1)))})
    return set(rows.pull(np.arange(240)).ravel().round(3))


def assert_exact(cluster, update_counts):
    status = cluster.poll()["status"]
    assert status["samples"] == status["done_samples"] == 240
    assert update_counts == {1}


@pytest.mark.parametrize("mode", ["sync", "async", "half-async:1", "geo:2"])
def test_batches_of_a_crashed_worker_are_reassigned(mode):
    has_crashed, has_joined = threading.Event(), threading.Event()

    def run_survivor(job):
        return count_samples(job, lambda step: step == 4 and has_joined.wait(30))

    def run_crashing_worker(job):
        with contextlib.suppress(SimulatedCrash):
            count_samples(job, lambda step: step == 3 and simulate_crash(job))
        has_crashed.set()

    def run_joiner():
        has_crashed.wait(30)
        with cluster.connect(mode, rank=5) as job:
            has_joined.set()
            return count_samples(job)

    with Cluster(workers=2, servers=2) as cluster, ThreadPoolExecutor() as pool:
        joiner_result = pool.submit(run_joiner)
        update_counts = cluster.run(
            lambda job: (run_survivor, run_crashing_worker)[job.rank](job), mode
        )[0]
        assert joiner_result.result() == update_counts
        assert_exact(cluster, update_counts)


@pytest.mark.parametrize("lost_index", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_loop_continues_after_a_server_is_lost(mode, lost_index, tmp_path):
    def script(job):
        def inject_fault(step):
            if job.rank == 0 and step == 0:
                cluster.restart(lost_index)
            if job.rank == 0 and step == 1:
                job.save()

        return count_samples(job, inject_fault)

    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path)) as cluster:
        assert_exact(cluster, cluster.run(script, mode)[0])


@pytest.mark.parametrize("lost_index", [1, 2])
@pytest.mark.parametrize("restarts", [False, True])
def test_server_lost_event_has_the_server_index(lost_index, restarts, tmp_path):
    def find_lost_servers():
        return [
            event["server"] for event in cluster.poll()["events"] if event["kind"] == "server_lost"
        ]

    with Cluster(servers=3, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect():
        (cluster.restart if restarts else cluster.stop)(lost_index)
        assert wait_until(find_lost_servers) == [lost_index]
        if not restarts:
            cluster.start(lost_index)


def test_geo_rolls_back_to_a_loop_that_ended_on_a_complete_window(tmp_path):
    def script(job):
        weight = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        for _ in job.batches(4, 1):
            job.push({weight: 1.0})
        for batch in job.batches(4, 1, shuffle=False):
            if batch[0] == 0 and not has_restarted.is_set():
                has_restarted.set()
                cluster.restart(0)
            job.push({weight: 1.0})

    has_restarted = threading.Event()
    with Cluster(workers=2, checkpoint_dir=str(tmp_path)) as cluster:
        cluster.run(script, "geo:1")
        assert cluster.poll()["status"]["samples"] == 8


@pytest.mark.parametrize("saved_batch_index", [None, 5])
def test_sync_job_is_bitwise_identical_after_a_rollback(saved_batch_index, tmp_path):
    def script(job):
        weight = job.dense("w", np.random.default_rng(job.rank).random(20_000), ps.optim.Adam())
        job.track("steps", step_counter := Counter())
        for batch_index, batch in enumerate(job.batches(100, 4)):
            weight.optimizer.lr = 0.1 / (1 + step_counter.value)
            job.push({weight: np.sin(weight.pull() * batch.sum())})
            step_counter.value += 1
            if job.rank == 0 and injects_fault and batch_index == saved_batch_index:
                job.save()
            if job.rank == 0 and injects_fault and batch_index == 8:
                cluster.restart(0)
        return weight.pull()

    results = []
    for injects_fault in (False, True):
        with Cluster(2, 2, checkpoint_dir=str(tmp_path / str(injects_fault))) as cluster:
            results.append(cluster.run(script)[0])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("lost_index", [0, 1])
@pytest.mark.parametrize("restarts", [False, True])
def test_lost_server_fails_a_job_without_checkpoints(lost_index, restarts):
    with Cluster(servers=2) as cluster, cluster.connect() as job:
        weight = job.dense("w", np.ones(20_000), ps.optim.SGD())
        (cluster.restart if restarts else cluster.stop)(lost_index)
        with pytest.raises(
            ps.ServerLostError, match=f"server {lost_index} at {cluster.addresses[lost_index]}"
        ):
            weight.pull()


def test_rollback_that_loses_pushes_outside_a_loop_raises(tmp_path):
    with Cluster(checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        weight = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        job.push({weight: 1.0})
        job.save()
        cluster.restart(0)
        assert weight.pull() == -1
        job.push({weight: 1.0})
        job.flush()
        cluster.restart(0)
        with pytest.raises(ps.ServerLostError, match="resumes from the last checkpoint"):
            weight.pull()


def test_late_joiner_loads_the_tracked_state_and_step_of_the_job():
    with Cluster() as cluster, cluster.connect("half-async:none") as job:
        job.track("steps", step_counter := Counter())
        for _ in range(3):
            job.push({})
            step_counter.value += 1
        job.barrier()
        with cluster.connect("half-async:none", rank=1) as late_job:
            late_job.track("steps", late_counter := Counter())
            late_job.barrier()
            assert (late_counter.value, late_job.step, late_job.num_workers) == (3, 3, 2)


def test_job_without_launcher_saves_when_its_last_worker_is_lost(tmp_path):
    with Cluster(supervised=False, checkpoint_dir=str(tmp_path)) as cluster:
        with contextlib.suppress(SimulatedCrash), cluster.connect() as job:
            job.push({job.dense("w", 0.0, ps.optim.SGD(lr=1)): 1.0})
            simulate_crash(job)
        assert wait_until(lambda: cluster.poll()["status"]["checkpoint"], 20)["step"] == 1


def test_duplicate_rank_is_rejected():
    expected_error = pytest.raises(ps.RefusedError, match="rank 0 is taken")
    with Cluster(supervised=False) as cluster, cluster.connect(), expected_error:
        cluster.connect()


def test_server_that_never_starts_is_reported():
    with Cluster(servers=2) as cluster:
        cluster.stop(1)
        with pytest.raises(ps.JobTimeoutError, match=f"server 1 at {cluster.addresses[1]}"):
            cluster.connect(strategy(rpc_timeout_seconds=1))


def test_barrier_survives_ten_keepalive_intervals():
    def script(job):
        time.sleep(3 * job.rank)  # The idle time is what is tested.
        job.barrier()

    with Cluster(workers=2, servers=2, heartbeat_timeout=2.0) as cluster:
        cluster.run(script)
        kinds = [event["kind"] for event in cluster.poll()["events"]]
    assert kinds == ["joined", "joined", "left", "left"]


def test_server_that_restarts_with_an_empty_checkpoint_directory_fails_the_job(tmp_path):
    with Cluster(checkpoint_dir=str(tmp_path / "saved")) as cluster, cluster.connect() as job:
        weight = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        with pytest.raises(ps.ServerLostError, match=r"checkpoints are not in .*saved"):
            for _ in job.batches(4, 1):
                job.push({weight: 1.0})
                job.save()
                wait_until(lambda: job.probe.has_seen_checkpoint)
                cluster.stop(0)
                shutil.rmtree(tmp_path / "saved")
                cluster.start(0)


def test_push_interrupted_between_its_commits_is_applied_on_every_shard():
    def interrupt_second_commit(event):
        if is_commit(event) and event.shard_index == 1:
            job.probe.remove_hook(interrupt_second_commit)
            wait_until(lambda: cluster.poll()["status"]["step"] == 1)
            raise KeyboardInterrupt

    with Cluster(servers=2) as cluster, cluster.connect("half-async") as job:
        weight = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
        job.probe.add_hook(interrupt_second_commit)
        with pytest.raises(KeyboardInterrupt):
            job.push({weight: np.ones(20_000)})
        job.push({weight: np.full(20_000, 10)})
        assert set(weight.pull()) == {-11}


def test_resource_usage_is_bounded_over_20_000_steps_with_reconnects():
    def measure_usage():
        gc.collect()
        return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()

    process, ids, usages = psutil.Process(), np.arange(600), []
    with ps.connect(strategy("half-async")) as job:
        rows = job.sparse("rows", 8, ps.optim.SGD(lr=1), init_std=0)
        for step in range(1, 20_001):
            job.push({rows: ps.Rows(ids, np.ones((600, 8), np.float32))})
            if step % 200 == 0:
                job.probe.connections[0].cancel()
            if step % 5000 == 100:
                usages.append(measure_usage())
        assert set(rows.pull(ids).ravel()) == {-20_000}
    assert (np.subtract(usages[-1], usages[1]) < (20, 8, 8)).all(), usages


@pytest.mark.parametrize("blocking_call", [lambda job: job.push({}), lambda job: job.barrier()])
def test_server_with_a_blocked_event_loop_is_reported_after_rpc_deadline(blocking_call):
    with Cluster() as cluster:
        is_unblocked = threading.Event()
        cluster.callback(is_unblocked.set)
        expected_error = pytest.raises(ps.ServerLostError, match=r"server 0 at .* within 1 s")
        with expected_error, cluster.connect(strategy(rpc_timeout_seconds=1)) as job:
            job.push({})
            cluster.event_loop.call_soon_threadsafe(is_unblocked.wait)
            blocking_call(job)
