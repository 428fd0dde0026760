import itertools

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

import psstrategy as ps
from psstrategy.consistency.leases import LoopSpec
from psstrategy.worker.loops.sample_order import SampleOrder
from tests.cluster import MODES, Cluster, train
from tests.support.polling import wait_until


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("push_interval", [1, 3, 1000])
def test_each_sample_is_yielded_once_per_epoch_and_final_values_agree(mode, push_interval):
    def script(job):
        table, indices = job.dense("w", 0.0, ps.optim.SGD(lr=1)), []
        for batch_count, batch in enumerate(job.batches(101, 4, epochs=2), 1):
            assert 0 < len(batch) <= 4
            indices += batch.tolist()
            if batch_count % push_interval == 0:
                job.push({table: 1.0})
        return indices, float(table.pull())

    indices, final_values = zip(*train(script, mode, workers=3, servers=2), strict=True)
    assert sorted(itertools.chain(*indices)) == sorted([*range(101)] * 2)
    assert all(indices) and len(set(final_values)) == 1


@pytest.mark.parametrize("mode", MODES)
def test_consecutive_loops_allow_breaks_and_barriers(mode):
    def script(job):
        indices = []
        for batch_count, _ in enumerate(job.batches(1000, 2)):
            job.push({})
            job.barrier()
            if batch_count == 2:
                break
        if job.rank == 0:
            indices += [i for batch in job.batches(5, 2, shuffle=False) for i in batch]
        job.barrier()
        return indices, [i for batch in job.batches(1, 2) for i in batch], list(job.batches(0, 2))

    assert train(script, mode, workers=2) == [([0, 1, 2, 3, 4], [0], []), ([], [], [])]


@pytest.mark.parametrize("mode", MODES)
def test_batches_of_a_worker_that_breaks_are_reassigned(mode):
    def script(job):
        trained_indices = []
        for batch in job.batches(60, 2):
            if job.rank and trained_indices:
                break
            job.push({})
            trained_indices += batch.tolist()
        return trained_indices

    assert sorted(itertools.chain(*train(script, mode, workers=2))) == list(range(60))


def test_upcoming_batch_is_the_next_batch():
    with ps.connect() as job:
        pairs = [(batch, job.upcoming_batch) for batch in job.batches(100, 3)]
    assert all(upcoming is batch for (_, upcoming), (batch, _) in itertools.pairwise(pairs))
    assert pairs[-1][1] is None


@pytest.mark.parametrize("stop_index", [0, 2])
def test_requested_stop_is_raised_after_the_current_batch_even_if_it_is_the_last(stop_index):
    with ps.connect() as job:
        with pytest.raises(KeyboardInterrupt):
            for batch_index, _ in enumerate(job.batches(3, 1)):
                if batch_index == stop_index:
                    assert job.request_stop(KeyboardInterrupt())
                job.push({})
        assert job.step == stop_index + 1
        assert len(list(job.batches(3, 1))) == 3


def test_loops_that_differ_between_workers_are_rejected():
    def script(job):
        try:
            return len(list(job.batches(10 + job.rank, 1)))
        except ps.MismatchError as error:
            return str(error)

    assert any("of another worker" in str(result) for result in train(script, workers=2))


def test_health_check_succeeds_while_64_workers_wait_at_a_barrier():
    def count_waiting_workers():
        return sum(bool(worker["waiting_at"]) for worker in cluster.poll()["status"]["workers"])

    def script(job):
        if job.rank == 0:
            wait_until(lambda: count_waiting_workers() == 63)
            with grpc.insecure_channel(
                cluster.addresses[0], [("grpc.enable_http_proxy", 0)]
            ) as channel:
                health = HealthStub(channel).Check(HealthCheckRequest(), timeout=30)
            assert health.status == health.SERVING
        job.barrier()
        return job.num_workers

    with Cluster(workers=64) as cluster:
        assert cluster.run(script, "async") == [64] * 64


def test_steps_losses_timings_and_metrics_reach_the_coordinator():
    def script(job):
        table = job.dense("w", np.zeros(1000), ps.optim.SGD())
        for _ in job.batches(13, 2):
            job.push({table: table.pull()}, loss=1 + 2 * job.rank)
        job.log(auc=np.float32(0.5))

    with Cluster(workers=2) as cluster:
        cluster.run(script)
        report = cluster.poll()
    assert [row[:3] for row in report["steps"]] == [[1, 2, 4], [2, 2, 8], [3, 2, 12], [4, 1, 13]]
    assert [metric["values"] for metric in report["metrics"]] == [{"auc": 0.5}] * 2
    assert sum(timing["steps"] for timing in report["timings"]) == 5
    assert sum(timing["bytes"] for timing in report["timings"]) == 5 * 8000


@pytest.mark.parametrize("sample_count", [1, 2, 1000, 65_537, 200_000])
def test_each_epoch_is_an_uncorrelated_permutation(sample_count):
    order = SampleOrder(LoopSpec(sample_count, 2, True, 5))
    first, second = order.compute_batches([(0, sample_count), (sample_count, 2 * sample_count)])
    assert np.array_equal(np.sort(first), np.arange(sample_count))
    if sample_count > 2:
        for other in (second, np.arange(sample_count), np.roll(first, 1)):
            assert abs(np.corrcoef(first, other)[0, 1]) < 4 / sample_count**0.5


def test_sample_order_is_stable_because_checkpoints_store_positions():
    orders = [
        SampleOrder(LoopSpec(n, 1, True, 0)).compute_batches([(0, 4)])[0] for n in (100, 10**9)
    ]
    assert [order.tolist() for order in orders] == [
        [66, 58, 14, 19],
        [999538242, 421347661, 153955924, 132898342],
    ]


def test_progress_and_the_reported_batch_size_ignore_a_short_last_batch():
    with Cluster() as cluster:
        progress = cluster.run(
            lambda job: [job.push({}) or job.progress for _ in job.batches(10, 4)]
        )
        assert progress == [[0.4, 0.8, 1.0]]
        assert cluster.poll()["status"]["batch_size"] == 4
