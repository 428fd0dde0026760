"""A script's own loader gives each sample once if its position is tracked, or the job fails."""

import contextlib

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import Cluster, Counter, SimulatedCrash, simulate_crash, train
from tests.support.polling import wait_until
from tests.worker.loops.samples import Once, SampleCounter, run_with_replacements, save_and_crash

SAMPLE_COUNT = 20


class ShardedLoader:
    """Its position advances before it yields, or after, and returns to 0 at the end of a pass."""

    def __init__(self, job, advances_first=True):
        self.indices, self.position = range(job.rank, SAMPLE_COUNT, job.num_workers), 0
        self.advances_first = advances_first

    def __iter__(self):
        while self.position < len(self.indices):
            index = self.indices[self.position]
            self.position += self.advances_first
            yield index
            self.position += not self.advances_first
        self.position = 0

    def state_dict(self):
        return self.position

    def load_state_dict(self, position):
        self.position = position


def train_loader(job, crash, crash_site, epochs=(0,), is_tracked=True, advances_first=True):
    samples, loader = SampleCounter(job), ShardedLoader(job, advances_first)
    job.track("steps", step_counter := Counter())
    if is_tracked:
        job.track("loader", loader)
    for epoch in epochs:
        for index in loader:
            crash(job, (epoch, index) == crash_site)
            samples.train(index)
            step_counter.value += 1
    job.barrier()
    return samples.get_histogram(SAMPLE_COUNT)


@pytest.mark.parametrize("advances_first", [True, False])
@pytest.mark.parametrize(
    ("mode", "crash_site"),
    [("async", (0, 1)), ("sync", (0, 7)), ("sync", (1, 1)), ("async", (1, 19))],
)
def test_replacement_continues_its_ranks_loader(mode, advances_first, crash_site):
    def script(job):
        epochs = job.iter_epochs(2)
        return train_loader(job, crash, crash_site, epochs, advances_first=advances_first)

    crash = Once()
    with Cluster(workers=2) as cluster:
        assert run_with_replacements(cluster, script, mode) == [{2: SAMPLE_COUNT}] * 2


def test_replacement_restores_the_position_after_the_barriers_before_it():
    def script(job):
        samples = SampleCounter(job)
        job.track("loader", loader := ShardedLoader(job))
        for epoch in range(3):
            for index in loader:
                crash(job, (epoch, index) == (1, 7))
                samples.train(index)
            job.barrier()
        return samples.get_histogram(SAMPLE_COUNT)

    crash = Once()
    with Cluster(workers=2) as cluster:
        assert run_with_replacements(cluster, script) == [{3: SAMPLE_COUNT}] * 2


@pytest.mark.parametrize("worker_count", [0, 2])
def test_stateful_data_loader_resumes_in_each_epoch(worker_count, tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def run_job(stop_site):
        with ps.connect(checkpoint_dir=tmp_path) as job:
            samples = SampleCounter(job)
            loader = stateful.StatefulDataLoader(
                np.arange(SAMPLE_COUNT), 4, shuffle=True, num_workers=worker_count
            )
            job.track("loader", loader)
            for _ in job.iter_epochs(3):
                for batch in loader:
                    if job.step == stop_site:
                        raise KeyboardInterrupt
                    samples.train(batch)
            return samples.get_histogram(SAMPLE_COUNT)

    for stop_step in (2, 5, 8):
        with pytest.raises(KeyboardInterrupt):
            run_job(stop_step)
    assert run_job(None) == {3: SAMPLE_COUNT}


def test_any_object_may_be_declared_as_the_position():
    def script(job):
        samples = SampleCounter(job)
        job.track("cursor", cursor := Counter(), is_position=True)
        while cursor.value < SAMPLE_COUNT:
            crash(job, cursor.value == 7)
            samples.train(cursor.value)
            cursor.value += 1
        return samples.get_histogram(SAMPLE_COUNT)

    crash = Once()
    with Cluster() as cluster:
        assert run_with_replacements(cluster, script) == [{1: SAMPLE_COUNT}]


def test_untracked_loader_fails_a_replacement_and_a_resume_unless_repeats_are_allowed(tmp_path):
    def script(job):
        return train_loader(job, crash, (0, 7), is_tracked=False)

    crash, options = Once(save_and_crash), {"checkpoint_dir": str(tmp_path)}
    pattern = r"job\.track.*job\.batches.*job\.allow_repeats"
    with Cluster(**options) as cluster, pytest.raises(ps.JobError, match=pattern):
        run_with_replacements(cluster, script)
    assert train(lambda job: SampleCounter(job).get_histogram(7), **options) == [{1: 7}]
    with pytest.raises(ps.JobError, match=pattern):
        train(script, **options)
    assert train(lambda job: job.allow_repeats() or script(job), **options) == [{2: 7, 1: 13}]


def test_tracked_loader_in_untracked_epochs_fails_a_replacement():
    crash = Once()
    with Cluster() as cluster, pytest.raises(ps.JobError, match=r"job\.iter_epochs"):
        run_with_replacements(cluster, lambda job: train_loader(job, crash, (1, 7), range(3)))


def test_fault_between_the_pushes_of_a_tracked_position_fails_a_replacement():
    def script(job):
        job.track("loader", loader := ShardedLoader(job))
        for index in loader:
            for row in range(3):
                crash(job, (index, row) == (4, 1))
                job.push({})

    crash = Once()
    with Cluster() as cluster, pytest.raises(ps.JobError, match="1 to 3 pushes for each position"):
        run_with_replacements(cluster, script)


def test_resume_with_another_worker_count_is_rejected(tmp_path):
    def script(job):
        return train_loader(job, crash, (0, 7))

    crash = Once(save_and_crash)
    with pytest.raises(SimulatedCrash):
        train(script, checkpoint_dir=str(tmp_path))
    with pytest.raises(ps.JobError, match="num_workers has changed from 1 to 2"):
        train(script, workers=2, checkpoint_dir=str(tmp_path))
    assert train(script, checkpoint_dir=str(tmp_path)) == [{1: SAMPLE_COUNT}]


@pytest.mark.parametrize("allows_repeats", [False, True])
def test_worker_that_is_not_replaced_fails_the_job(allows_repeats):
    def script(job):
        if allows_repeats:
            job.allow_repeats()
        with contextlib.suppress(SimulatedCrash):
            for index in ShardedLoader(job):
                if index == 7:
                    simulate_crash(job)
                job.push({})

    with Cluster(workers=2) as cluster:
        cluster.run(script)
        status = cluster.poll(absent=[0, 1])["status"]
    assert status["state"] == ("running" if allows_repeats else "failed")
    assert allows_repeats or "worker 1 will not be replaced" in status["error"]


def test_scale_down_fails_the_drained_worker():
    expected_error = pytest.raises(ps.JobError, match="scale-down would drop")
    with Cluster() as cluster, expected_error, cluster.connect() as job:
        job.push({})
        cluster.poll(draining=[0])
        wait_until(lambda: job.push({}))
