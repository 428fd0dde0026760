"""A script that runs again on a checkpoint trains what is left, or raises."""

import subprocess
import sys

import pytest

import psstrategy as ps
from tests.cluster import Cluster, SimulatedCrash, train
from tests.worker.loops.samples import Once, SampleCounter, run_with_replacements, save_and_crash


def run_loops(directory, calls, crash_step=None):
    """`calls` has "b" for a barrier, "l" for a loop, and "e" for a loop in `iter_epochs`."""
    with ps.connect(checkpoint_dir=directory) as job:
        samples = SampleCounter(job)
        for call in calls:
            if call == "b":
                job.barrier()
                continue
            for _ in job.iter_epochs(1) if call == "e" else [0]:
                for batch in job.batches(8, 4):
                    if job.step == crash_step:
                        raise KeyboardInterrupt
                    samples.train(batch)
        return samples.get_histogram(8)


@pytest.mark.parametrize(
    ("old_calls", "new_calls"),
    [
        ("ll", "bll"),
        ("bll", "ll"),
        ("lbl", "ll"),
        ("ll", "lbl"),
        ("lbl", "blbl"),
        ("ll", "ee"),
        ("ee", "bee"),
        ("bee", "ee"),
    ],
)
def test_edited_order_of_barriers_and_loops_is_rejected(old_calls, new_calls, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_loops(tmp_path, old_calls, crash_step=3)
    with pytest.raises(ps.MismatchError, match="in the same order as before"):
        run_loops(tmp_path, new_calls)
    assert run_loops(tmp_path, old_calls + "bl") == {3: 8}


@pytest.mark.parametrize("calls", ["l", "e"])
def test_relaunch_of_a_finished_job_raises_unless_it_trains_or_has_no_loop(calls, tmp_path):
    run_loops(tmp_path, calls)
    for _ in range(2):
        with pytest.raises(ps.MismatchError, match=r"trained nothing.*--init-from"):
            run_loops(tmp_path, calls)
    assert run_loops(tmp_path, "") == {1: 8}
    assert run_loops(tmp_path, calls * 2) == {2: 8}


def test_relaunch_with_another_sample_count_names_init_from(tmp_path):
    run_loops(tmp_path, "l")
    expected_error = pytest.raises(ps.MismatchError, match=r"n=9 does not match n=8.*--init-from")
    with expected_error, ps.connect(checkpoint_dir=tmp_path) as job:
        SampleCounter(job)
        list(job.batches(9, 4))


def test_job_that_was_interrupted_after_its_last_loop_finishes(tmp_path):
    def script(job):
        for _ in job.batches(2, 1):
            job.push({})
        crash(job, True)
        return job.step

    crash = Once(save_and_crash)
    with pytest.raises(SimulatedCrash):
        train(script, checkpoint_dir=str(tmp_path))
    assert train(script, checkpoint_dir=str(tmp_path)) == [2]


def test_script_that_never_closes_its_job_exits_with_the_error(tmp_path):
    run_loops(tmp_path, "l")
    script = (
        "import psstrategy as ps, sys; from tests.worker.loops.samples import SampleCounter\n"
        "job = ps.connect(checkpoint_dir=sys.argv[1]); SampleCounter(job); list(job.batches(8, 4))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 1 and "trained nothing" in result.stderr


def train_with_early_stopping(job, crash, epochs):
    weight, best_value = job.dense("w", 0.0, ps.optim.SGD(lr=1)), 1.0
    for _ in epochs:
        for _ in job.batches(2, 1):
            crash(job, job.step == 7)
            job.push({weight: 1.0})
        if weight.pull() >= best_value:
            break
        best_value = weight.pull()
    return job.step


def test_early_stop_on_replayed_epochs_raises_in_a_resume_but_not_with_iter_epochs(tmp_path):
    def run_job(name, crash):
        def script(job):
            epochs = job.iter_epochs(6) if name == "iter_epochs" else range(6)
            return train_with_early_stopping(job, crash, epochs)

        return train(script, checkpoint_dir=str(tmp_path / name))

    for name in ("range", "iter_epochs"):
        with pytest.raises(SimulatedCrash):
            run_job(name, crash := Once(save_and_crash))
    with pytest.raises(ps.MismatchError, match=r"ended its script before .*job\.iter_epochs"):
        run_job("range", crash)
    assert run_job("iter_epochs", crash) == [12]


def test_early_stop_on_replayed_epochs_raises_in_a_replacement():
    crash = Once()
    with Cluster() as cluster, pytest.raises(ps.MismatchError, match="ended its script before"):
        run_with_replacements(cluster, lambda job: train_with_early_stopping(job, crash, range(6)))


def test_error_after_a_replayed_loop_names_iter_epochs():
    def script(job):
        for epoch in range(2):
            losses = [job.push({}) or 1.0 for _ in job.batches(2, 1)]
            job.log(loss=sum(losses) / len(losses))
            crash(job, epoch == 1)

    crash = Once()
    with Cluster() as cluster, pytest.raises(ZeroDivisionError) as error:
        run_with_replacements(cluster, script)
    assert "yielded no batches" in error.value.__notes__[0]
    assert "job.iter_epochs" in error.value.__notes__[0]
