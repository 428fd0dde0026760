"""A push covers every batch since the previous one, and nothing covers a batch before that."""

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import Cluster, SimulatedCrash, train
from tests.worker.loops.samples import Once, SampleCounter, run_with_replacements, save_and_crash

TARGETS = np.random.default_rng(0).standard_normal(200)


def accumulate_steps(job, sample_count, before_batch=lambda index: None):
    weight, gradient = job.dense("w", 0.0, ps.optim.SGD(lr=0.1)), 0.0
    for index, batch in enumerate(job.batches(sample_count, 12 // job.num_workers, epochs=4)):
        before_batch(index)
        gradient += (weight.pull() - TARGETS[batch].mean()) / 4
        if index % 4 == 3:
            job.push({weight: gradient})
            gradient = 0.0
    return float(weight.pull()), job.step


@pytest.mark.parametrize(("worker_count", "sample_count"), [(2, 100), (3, 99), (2, 98)])
def test_sync_workers_take_the_steps_of_one_process(worker_count, sample_count):
    [(expected_value, step_count)] = train(lambda job: accumulate_steps(job, sample_count))
    results = train(lambda job: accumulate_steps(job, sample_count), workers=worker_count)
    assert step_count == 9
    assert results == [(pytest.approx(expected_value, abs=1e-6), 9)] * worker_count


def test_worker_without_a_batch_in_the_last_round_adds_no_steps():
    assert train(lambda job: accumulate_steps(job, 97), workers=2)[0][1] == 9


def test_rollback_inside_a_window_is_bitwise_identical(tmp_path):
    def script(job):
        def inject_faults(index):
            save(job, (job.rank, index) == (0, 6))
            restart(job, (job.rank, index) == (0, 13))

        return accumulate_steps(job, 100, inject_faults)

    expected = train(lambda job: accumulate_steps(job, 100), workers=2)
    save, restart = Once(ps.Job.save), Once(lambda _: cluster.restart(0))
    with Cluster(workers=2, checkpoint_dir=str(tmp_path)) as cluster:
        assert cluster.run(script) == expected


def count_windows(job, fault, fault_index):
    """With SGD at a rate of 1 and one worker, a row is the number of gradients that it has had."""
    table, ids = job.sparse("samples", 1, ps.optim.SGD(lr=1), init_std=0), []
    for index, batch in enumerate(job.batches(48, 2)):
        fault(job, index == fault_index)
        table.pull(batch)
        ids += batch.tolist()
        if index % 4 == 3:
            job.push({table: ps.Rows(ids, -np.ones((len(ids), 1)))})
            ids = []
    return set(table.pull(np.arange(48)).ravel())


@pytest.mark.parametrize(
    ("mode", "fault_index"), [("sync", 1), ("sync", 6), ("async", 7), ("geo:2", 6)]
)
def test_gradient_that_is_held_during_a_rollback_is_discarded(mode, fault_index, tmp_path):
    restart = Once(lambda _: cluster.restart(0))
    with Cluster(checkpoint_dir=str(tmp_path)) as cluster:
        assert cluster.run(lambda job: count_windows(job, restart, fault_index), mode) == [{1}]


@pytest.mark.parametrize("mode", ["sync", "half-async"])
def test_batches_of_an_unpushed_gradient_are_trained_after_a_crash_or_a_stop(mode, tmp_path):
    def run_job(fault):
        return train(lambda job: count_windows(job, fault, 6), mode, checkpoint_dir=str(tmp_path))

    with pytest.raises(SimulatedCrash):
        run_job(Once(save_and_crash))
    with pytest.raises(KeyboardInterrupt):
        run_job(Once(lambda job: job.request_stop(KeyboardInterrupt())))
    assert run_job(Once(lambda _: None)) == [{1}]


def push_per_row(job, row_counts, crash, crash_site):
    samples = SampleCounter(job)
    for (index,) in job.batches(len(row_counts), 1, shuffle=False):
        for row in range(row_counts[index]):
            crash(job, (index, row) == crash_site)
            samples.train(sum(row_counts[:index]) + row)
    return samples.get_histogram(sum(row_counts))


@pytest.mark.parametrize(
    ("row_counts", "crash_site", "is_resume"),
    [
        ([3] * 4, (0, 1), False),
        ([3] * 4, (0, 1), True),
        ([3] * 4, (1, 1), True),
        ([3] * 4, (3, 2), False),
        ([2, 2, 3, 4], (2, 2), False),
    ],
)
def test_fault_between_the_pushes_of_a_batch_raises(row_counts, crash_site, is_resume, tmp_path):
    def script(job):
        return push_per_row(job, row_counts, crash, crash_site)

    crash = Once(save_and_crash)
    if is_resume:
        with pytest.raises(SimulatedCrash):
            train(script, checkpoint_dir=str(tmp_path))
    expected_error = pytest.raises(ps.JobError, match=r"several pushes.*job\.allow_repeats")
    with Cluster(checkpoint_dir=str(tmp_path)) as cluster, expected_error:
        run_with_replacements(cluster, script)


def test_fault_between_batches_with_equal_push_counts_is_recovered():
    crash = Once()
    with Cluster() as cluster:
        results = run_with_replacements(
            cluster, lambda job: push_per_row(job, [3] * 4, crash, (2, 0))
        )
    assert results == [{1: 12}]


def test_partial_batch_is_accepted_by_a_script_that_allows_repeats():
    def script(job):
        job.allow_repeats()
        return push_per_row(job, [3] * 4, crash, (1, 1))

    crash = Once()
    with Cluster() as cluster:
        assert run_with_replacements(cluster, script) == [{1: 10, 0: 2}]
