"""`job.all_reduce` and `job.all_gather`, with real servers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.consistency.collectives import history
from psstrategy.transport.errors import UnreachableError
from psstrategy.worker import collectives
from psstrategy.worker.protocol_hooks import RequestPhase
from tests.cluster import MODES, Cluster, SimulatedCrash, simulate_crash, strategy, train
from tests.support.polling import wait_until


def call_once_at_collective(job, phase, callback):
    def hook(event):
        wait = getattr(event.request, "wait", None)
        if event.phase is phase and wait and wait.HasField("collective_call"):
            job.probe.remove_hook(hook)
            callback()

    job.probe.add_hook(hook)


def lose_connection():
    raise UnreachableError


@pytest.mark.parametrize("mode", MODES)
def test_every_worker_gets_the_result_and_no_step_is_counted(mode):
    def script(job):
        values = np.array([job.rank, 1.5], np.float32)
        reduced = [job.all_reduce(values, op) for op in ("sum", "mean", "min", "max")]
        assert all(array.dtype == np.float32 for array in reduced) and job.step == 0
        gathered = job.all_gather(np.arange(job.rank))
        return [array.tolist() for array in reduced], [array.tolist() for array in gathered]

    expected = [[3, 4.5], [1, 1.5], [0, 1.5], [2, 1.5]], [[], [0], [0, 1]]
    assert train(script, mode, workers=3, servers=2) == [expected] * 3


def test_numbers_do_not_overflow_and_an_empty_sum_fits_any_shape():
    def script(job):
        histogram = job.all_reduce(np.ones((2, 2), np.float32) if job.rank else sum(()))
        assert (histogram.dtype, histogram.tolist()) == (np.float32, [[1, 1], [1, 1]])
        assert job.all_reduce(np.array([200], np.uint8)).tolist() == [400]
        assert job.all_reduce(2**60 + job.rank) == 2**61 + 1
        assert (job.all_reduce(True), job.all_reduce(0), job.all_reduce(job.rank, "mean")) == (
            2,
            0,
            0.5,
        )
        assert job.all_gather(f"worker {job.rank}") == ["worker 0", "worker 1"]

    train(script, workers=2)


def test_tensors_are_returned_as_tensors_also_to_a_worker_without_a_batch():
    torch = pytest.importorskip("torch")

    def script(job):
        total = job.all_reduce(torch.ones(2, requires_grad=True) if job.rank else 0)
        gathered = job.all_gather(torch.tensor(job.rank, dtype=torch.bfloat16))
        assert torch.equal(total, torch.ones(2))
        assert torch.equal(torch.stack(gathered), torch.tensor([0, 1], dtype=torch.bfloat16))

    train(script, workers=2)


def test_result_may_exceed_the_size_of_a_grpc_message():
    def script(job):
        arrays = job.all_gather(np.full(17 << 20, job.rank, np.uint8))
        return [(len(array), array[-1]) for array in arrays]

    assert train(script, workers=2) == [[(17 << 20, 0), (17 << 20, 1)]] * 2


def test_invalid_arguments_raise_and_leave_the_job_usable(monkeypatch):
    monkeypatch.setattr(collectives, "MAX_ARRAY_BYTES", 64)
    with ps.connect() as job:
        for value in (None, {"loss": 1}, "text", [[1], [1, 2]], np.ma.masked_equal([1, 2], 1)):
            with pytest.raises(TypeError, match=r"job\.all_reduce"):
                job.all_reduce(value)
        with pytest.raises(ValueError, match="op must be one of"):
            job.all_reduce(1, "gather")
        with pytest.raises(ValueError, match="72 bytes, over the limit of 64"):
            job.all_gather(np.zeros(9))
        assert job.all_reduce(3) == 3


def test_calls_that_differ_between_workers_raise_in_all_of_them():
    def script(job):
        with pytest.raises(ps.MismatchError, match=r"shape \(1,\) and worker 1 shape \(2,\)"):
            job.all_reduce(np.ones(job.rank + 1))
        with pytest.raises(ps.MismatchError, match=r"op='sum'\) and worker 1 all_gather"):
            (job.all_gather if job.rank else job.all_reduce)(1)
        if job.rank == 0:
            with pytest.raises(ps.MismatchError, match="worker 1 reached a barrier"):
                job.all_reduce(1)
        job.barrier()
        return job.all_reduce(1)

    assert train(script, workers=2) == [2, 2]


@pytest.mark.parametrize("mode", MODES)
def test_collectives_in_a_loop_and_after_a_break_lose_no_sample(mode):
    def script(job):
        table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        sample_count = 0
        for batch in job.batches(41, 2):
            job.push({table: 1.0})
            sample_count += len(batch)
            assert job.all_reduce(1) in (1, 2)
            if job.rank == 1:
                break
        return job.all_reduce(sample_count)

    assert train(script, mode, workers=2) == [41, 41]


@pytest.mark.parametrize("mode", ["sync", "geo"])
def test_collective_between_accumulated_pushes_changes_no_value(mode, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")

    def script(job, reduces):
        table = job.dense("w", 1.0, ps.optim.Adagrad(lr=0.1))
        for batch in job.batches(8, 1):
            job.push({table: float(table.pull() * batch[0])})
            if reduces:
                job.all_reduce(1)
        return float(table.pull()), job.step

    results = [train(lambda job, r=reduces: script(job, r), strategy(mode)) for reduces in (0, 1)]
    assert results[0] == results[1]


def test_worker_that_is_lost_while_others_wait_is_left_out():
    def script(job):
        if job.rank == 1:
            wait_until(lambda: cluster.poll()["status"]["workers"][0]["state"] == "waiting")
            return job.probe.simulate_crash()
        return job.all_gather(job.rank)

    with Cluster(workers=3) as cluster:
        assert cluster.run(script) == [[0, 2], None, [0, 2]]


@pytest.mark.parametrize("phase", [RequestPhase.BEFORE_SEND, RequestPhase.AFTER_RECEIVE])
@pytest.mark.parametrize("lost_server", [None, 0, 1])
def test_interrupted_call_is_counted_once(phase, lost_server, tmp_path):
    def inject_fault():
        if lost_server is not None:
            # A server of this cluster stops gracefully, which would end a pending call for good.
            assert is_idle.wait(30)
            cluster.restart(lost_server)
        has_fault.set()
        lose_connection()

    def wait_for_fault(job, current_phase):
        if job.rank == 0 and lost_server is not None and current_phase is phase:
            is_idle.set()
            assert has_fault.wait(30)

    def script(job):
        table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        for _ in job.batches(4, 1):
            job.push({table: 1.0})
        if job.rank == 1:
            call_once_at_collective(job, phase, inject_fault)
        wait_for_fault(job, RequestPhase.BEFORE_SEND)
        first_result = job.all_reduce(job.rank + 1)
        wait_for_fault(job, RequestPhase.AFTER_RECEIVE)
        return first_result, job.all_reduce(10)

    is_idle, has_fault = threading.Event(), threading.Event()
    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path)) as cluster:
        assert cluster.run(script) == [(3, 20)] * 2


def run_with_replacement(cluster, script, is_ready):
    """Worker 1 crashes and is replaced. Returns the results of worker 0 and the replacement."""

    def run_worker(rank, is_replacement=False):
        with cluster.connect(rank=rank) as job:
            return script(job, is_replacement)

    with ThreadPoolExecutor(2) as pool:
        survivor = pool.submit(run_worker, 0)
        with pytest.raises(SimulatedCrash):
            run_worker(1)
        assert is_ready.wait(30)
        replacement = pool.submit(run_worker, 1, True)
        replacement_result = replacement.result()
        return survivor.result(), replacement_result


@pytest.mark.parametrize("loses_coordinator", [False, True])
def test_replacement_gets_the_jobs_results_and_neither_logs_nor_tags_them(
    loses_coordinator, tmp_path
):
    def script(job, is_replacement):
        table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        results = [job.all_reduce(10**job.rank)]
        for epoch in range(3):
            sample_count = 0
            for batch in job.batches(8, 1):
                if epoch == 2 and job.rank == 1 and not is_replacement:
                    job.probe.simulate_crash()
                    has_crashed.set()
                    raise SimulatedCrash
                if epoch == 2 and job.rank == 0 and not sample_count and not is_ready.is_set():
                    assert has_crashed.wait(30)
                    if loses_coordinator:
                        cluster.restart(0)
                    is_ready.set()
                elif epoch == 2 and job.rank == 0:
                    assert has_replayed.wait(30)
                job.push({table: 1.0})
                sample_count += len(batch)
            results.append(job.all_reduce(sample_count + epoch))
            job.log(**{f"epoch_{epoch}_rank_{job.rank}": 1})
            if epoch == 0:
                tag_path = job.save(tag="first")
            if epoch == 1 and is_replacement:
                has_replayed.set()
        return results, tag_path

    has_crashed, is_ready, has_replayed = (threading.Event() for _ in range(3))
    with Cluster(workers=2, checkpoint_dir=str(tmp_path)) as cluster:
        survivor, replacement = run_with_replacement(cluster, script, is_ready)
        names = [name for record in cluster.poll()["metrics"] for name in record["values"]]
    assert survivor == replacement and survivor[0][:3] == [11, 8, 10]
    assert names.count("epoch_0_rank_1") <= (not loses_coordinator)
    assert ps.checkpoint.export_checkpoint(survivor[1]).step == 4


def test_replacement_raises_if_a_result_was_evicted(monkeypatch):
    monkeypatch.setattr(history, "MAX_SEGMENT_BYTES", 0)

    def script(job, is_replacement):
        if is_replacement:
            with pytest.raises(ps.MismatchError, match=r"job\.iter_epochs"):
                job.all_reduce(1)
            return has_raised.set()
        totals = [job.all_reduce(1), job.all_reduce(2)]
        if job.rank == 1:
            simulate_crash(job)
        is_ready.set()
        assert has_raised.wait(30)
        return totals

    is_ready, has_raised = threading.Event(), threading.Event()
    with Cluster(workers=2) as cluster:
        assert run_with_replacement(cluster, script, is_ready) == ([2, 4], None)
