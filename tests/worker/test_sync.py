import threading

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import strategy, train

SAMPLE_COUNT = 103
RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((SAMPLE_COUNT, 20_000), dtype="float32") / 150
IDS = RNG.integers(0, 12, (SAMPLE_COUNT, 3)) * 2**60
LABELS = RNG.standard_normal(SAMPLE_COUNT)


def make_training_script(batch_size):
    def script(job):
        adam = ps.optim.Adam(lr=ps.optim.StepDecay(0.02, 4, 0.5), eps=1e-3)
        dense = job.dense("w", np.full(20_000, job.rank), ps.optim.SGD(lr=0.1, momentum=0.9))
        rows = job.sparse("rows", 2, adam)
        for batch in job.batches(SAMPLE_COUNT, batch_size, epochs=3):
            error = (
                FEATURES[batch] @ dense.pull() + rows.pull(IDS[batch]).sum((1, 2)) - LABELS[batch]
            )
            output_gradient = error / len(batch)
            row_gradients = np.broadcast_to(output_gradient[:, None, None], (len(batch), 3, 2))
            job.push(
                {
                    dense: FEATURES[batch].T @ output_gradient,
                    rows: ps.Rows(IDS[batch], row_gradients),
                }
            )
        return np.concatenate([dense.pull(), rows.pull(np.unique(IDS)).ravel()])

    return script


@pytest.mark.parametrize(("worker_count", "server_count"), [(2, 1), (3, 2), (4, 3)])
def test_result_matches_one_worker_and_is_bitwise_independent_of_server_count(
    worker_count, server_count
):
    (expected_values,) = train(make_training_script(24))
    results = train(
        make_training_script(24 // worker_count), workers=worker_count, servers=server_count
    )
    np.testing.assert_allclose(results[0], expected_values, atol=1e-5)
    for result in results + train(
        make_training_script(24 // worker_count), workers=worker_count, servers=1
    ):
        np.testing.assert_array_equal(result, results[0])


def test_cpu_num_accumulates_batches_into_one_step(monkeypatch):
    def script(job):
        dense = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=0.1))
        for batch in job.batches(96, batch_size, epochs=2):
            job.push(
                {
                    dense: FEATURES[batch].T
                    @ (FEATURES[batch] @ dense.pull() - LABELS[batch])
                    / len(batch)
                }
            )
        return dense.pull(), job.step

    batch_size = 24
    ((expected_values, expected_step_count),) = train(script)
    monkeypatch.setenv("CPU_NUM", "3")
    batch_size = 4
    for values, step_count in train(script, workers=2, servers=2):
        np.testing.assert_allclose(values, expected_values, atol=1e-6)
        assert step_count == expected_step_count == 8


def test_workers_with_10_7_and_0_batches_all_finish():
    def script(job):
        dense = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        for _ in range((10, 7, 0)[job.rank]):
            job.push({dense: (1.0, 101.0)[job.rank]})
        return dense.pull()

    assert train(script, workers=3, servers=2)[0] == -(7 * 51 + 3)


def test_round_is_weighted_and_an_omitted_table_counts_as_zero():
    def script(job):
        first, second = (job.dense(name, np.zeros(2), ps.optim.SGD(lr=1)) for name in "ab")
        gradients = {first: [4.0, 4.0]} if job.rank else {second: [8.0, 8.0], first: [8.0, 8.0]}
        job.push(gradients, weight=(1, 3)[job.rank])
        return first.pull().tolist(), second.pull().tolist()

    assert train(script, workers=2) == [([-5, -5], [-2, -2])] * 2


def test_table_that_only_a_higher_rank_declares_blocks_no_worker():
    def script(job):
        table = job.dense("own", [5.0], ps.optim.SGD(lr=1)) if job.rank else None
        job.push({table: [2.0]} if table else {})
        return table and table.pull()[0]

    assert train(script, workers=2) == [None, 4]


@pytest.mark.parametrize("blocking_call", ["push", "barrier"])
def test_timeout_names_the_missing_worker(blocking_call):
    timed_out = threading.Event()

    def script(job):
        if job.rank == 1:
            timed_out.wait(30)
            return None
        with pytest.raises(ps.JobTimeoutError, match="worker 1") as error:
            job.push({}) if blocking_call == "push" else job.barrier()
        timed_out.set()
        return str(error.value)

    assert "rpc_deadline" in train(script, strategy(rpc_timeout_seconds=1), workers=2)[0]


def test_two_pushes_per_batch_stay_aligned_when_a_worker_has_no_batch():
    def script(job):
        dense = job.dense("w", 1.0, ps.optim.SGD(lr=0.01))
        for batch in job.batches(9, 4 // job.num_workers, epochs=3):
            job.push({dense: batch.mean()})
            job.push({dense: dense.pull() * batch.mean()})
        return dense.pull()

    assert train(script, workers=2)[0] == pytest.approx(train(script)[0], abs=1e-6)
