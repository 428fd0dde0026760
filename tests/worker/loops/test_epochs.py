"""`job.iter_epochs` skips finished epochs in a resumed script and in a replacement worker."""

import threading

import pytest

import psstrategy as ps
from tests.cluster import MODES, Cluster, Counter, SimulatedCrash, train
from tests.support.polling import wait_until
from tests.worker.loops.samples import Once, SampleCounter, run_with_replacements, save_and_crash


def test_epochs_have_the_order_and_progress_of_one_loop():
    with ps.connect() as job:
        expected = [(batch.tolist(), job.progress) for batch in job.batches(8, 4, epochs=3)]
        batches = [
            (batch.tolist(), pytest.approx(job.progress))
            for _ in job.iter_epochs(3)
            for batch in job.batches(8, 4)
        ]
        assert batches == expected and batches[0][0] != batches[2][0]
        assert list(job.iter_epochs(0)) == []


@pytest.mark.parametrize("count", [-1, 1.5, "3"])
def test_invalid_count_is_rejected(count):
    with ps.connect() as job, pytest.raises((ValueError, TypeError), match="iter_epochs: count"):
        job.iter_epochs(count)


def test_nested_calls_are_rejected():
    with ps.connect() as job, pytest.raises(ValueError, match="cannot be nested"):
        for _ in job.iter_epochs(2):
            list(job.iter_epochs(2))


@pytest.mark.parametrize(
    ("crash_site", "expected_epochs"),
    [("start", [2, 3]), ("batch", [2, 3]), ("validation", [2, 3]), ("end", [])],
)
def test_resume_starts_at_the_unfinished_epoch(crash_site, expected_epochs, tmp_path):
    def script(job):
        samples, epochs = SampleCounter(job), []
        job.track("validations", validations := Counter())
        for epoch in job.iter_epochs(4):
            crash(job, (crash_site, epoch) == ("start", 2))
            job.barrier()
            for index, batch in enumerate(job.batches(12, 4)):
                crash(job, (crash_site, epoch, index) == ("batch", 2, 1))
                samples.train(batch)
            validations.value += 1
            crash(job, (crash_site, epoch) == ("validation", 2))
            epochs.append(epoch)
        crash(job, crash_site == "end")
        return epochs, validations.value, samples.get_histogram(12), job.step

    crash = Once(save_and_crash)
    with pytest.raises(SimulatedCrash):
        train(script, checkpoint_dir=str(tmp_path))
    assert train(script, checkpoint_dir=str(tmp_path)) == [(expected_epochs, 4, {4: 12}, 12)]


def test_checkpoint_at_an_epoch_start_has_every_rank_after_its_validation(tmp_path):
    def script(job):
        samples = SampleCounter(job)
        job.track("validations", validations := Counter())
        for epoch in job.iter_epochs(2):
            crashes[job.rank](job, epoch == 1)
            batches = [samples.train(batch) for batch in job.batches(8, 2)]
            validations.value += 2 // len(batches)
        return validations.value

    crashes = [Once(), Once()]
    with pytest.raises(SimulatedCrash):
        train(script, workers=2, checkpoint_dir=str(tmp_path))
    assert train(script, workers=2, checkpoint_dir=str(tmp_path)) == [2, 2]


@pytest.mark.parametrize("mode", MODES)
def test_replacement_waits_for_the_next_epoch_instead_of_replaying_a_validation(mode):
    def is_replacement_waiting():
        return cluster.poll()["status"]["workers"][1]["waiting_at"] == "an epoch's start"

    def script(job):
        samples, batch_counts = SampleCounter(job), {}
        job.track("validations", validations := Counter())
        for epoch in job.iter_epochs(4):
            batch_counts[epoch] = len([samples.train(batch) for batch in job.batches(24, 4)])
            crash(job, (job.rank, epoch) == (1, 1))
            if (job.rank, epoch) == (0, 1):
                wait_until(is_replacement_waiting)
            job.barrier()
            validations.value += 1
        assert all(batch_counts.values())
        return list(batch_counts), validations.value

    crash = Once()
    with Cluster(workers=2) as cluster:
        assert run_with_replacements(cluster, script, mode) == [([0, 1, 2, 3], 4), ([2, 3], 4)]
        assert cluster.poll()["status"]["samples"] == 4 * 24


def test_replacement_joins_a_running_epoch():
    def script(job):
        samples, epochs = SampleCounter(job), []
        for epoch in job.iter_epochs(3):
            epochs.append(epoch)
            for batch in job.batches(400, 4):
                crash(job, (job.rank, epoch) == (1, 1))
                if (job.rank, epoch) == (0, 1):
                    wait_until(lambda: crash.has_occurred and has_joined.is_set())
                elif crash.has_occurred:
                    has_joined.set()
                samples.train(batch)
        return epochs, samples.get_histogram(400)

    crash, has_joined = Once(), threading.Event()
    with Cluster(workers=2) as cluster:
        results = run_with_replacements(cluster, script, "async")
    assert results == [([0, 1, 2], {3: 400}), ([1, 2], {3: 400})]


@pytest.mark.parametrize("has_later_loop", [False, True])
def test_replacement_does_not_continue_after_an_early_stop(has_later_loop):
    def script(job):
        samples, epochs = SampleCounter(job), []
        for epoch in job.iter_epochs(5):
            epochs.append(epoch)
            for batch in job.batches(8, 2):
                samples.train(batch)
            crash(job, (job.rank, epoch) == (1, 1))
            if len(epochs) == 2:
                break
        for _ in job.iter_epochs(int(has_later_loop)):
            for batch in job.batches(8, 2):
                samples.train(batch)
        return samples.get_histogram(8)

    crash = Once()
    with Cluster(workers=2) as cluster:
        assert run_with_replacements(cluster, script) == [{2 + has_later_loop: 8}] * 2


def test_epochs_continue_after_a_rollback(tmp_path):
    def script(job):
        samples = SampleCounter(job)
        for epoch in job.iter_epochs(3):
            for batch in job.batches(16, 4):
                in_loop(job, (job.rank, epoch) == (0, 0))
                samples.train(batch)
            after_loop(job, (job.rank, epoch) == (0, 1))
        return samples.get_histogram(16)

    in_loop, after_loop = (Once(lambda _: cluster.restart(1)) for _ in range(2))
    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path)) as cluster:
        assert cluster.run(script) == [{3: 16}] * 2


def test_count_may_grow_but_not_fall_below_the_finished_epochs(tmp_path):
    def run_job(count):
        with ps.connect(checkpoint_dir=tmp_path) as job:
            samples, epochs = SampleCounter(job), []
            for epoch in job.iter_epochs(count):
                epochs += [samples.train(batch) or epoch for batch in job.batches(4, 4)]
            job.barrier()
            return epochs

    assert (run_job(2), run_job(4)) == ([0, 1], [2, 3])
    with pytest.raises(ps.MismatchError, match="count=3, but the job has finished 4 epochs"):
        run_job(3)


def test_status_has_the_fraction_of_all_epochs():
    with Cluster() as cluster, cluster.connect() as job:
        fractions = [
            job.push({}) or cluster.poll()["status"]["fraction_done"]
            for _ in job.iter_epochs(2)
            for _ in job.batches(2, 1)
        ]
    assert fractions == [0.25, 0.5, 0.75, 1.0]
