"""Tracked state stays consistent with the tables through interruptions, joins and rollbacks."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import psstrategy as ps
from psstrategy.transport.control import JobControl
from tests.cluster import MODES, Cluster, Counter, SimulatedCrash, simulate_crash, train
from tests.support.polling import wait_until


def count_steps(job, before_push=lambda step: None, after_push=lambda step: None):
    weight = job.dense("w", 0.0, ps.optim.SGD(lr=1))
    job.track("steps", step_counter := Counter())
    for _ in job.batches(60, 1):
        before_push(step_counter.value)
        job.push({weight: -1.0})
        step_counter.value += 1
        after_push(step_counter.value)
    return step_counter.value, float(weight.pull())


def interrupt_at_step_7(step):
    if step == 7:
        raise KeyboardInterrupt


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("hook_name", ["before_push", "after_push"])
def test_interrupted_script_resumes_with_its_state(mode, hook_name, checkpoint_options):
    with pytest.raises(KeyboardInterrupt):
        train(
            lambda job: count_steps(job, **{hook_name: interrupt_at_step_7}),
            mode,
            **checkpoint_options,
        )
    assert train(count_steps, mode, **checkpoint_options) == [(60, 60)]


@pytest.mark.parametrize(("mode", "accumulation_steps"), [("geo", "1"), ("half-async", "4")])
def test_save_during_a_step_stores_the_current_state(
    mode, accumulation_steps, checkpoint_options, monkeypatch
):
    def script(job):
        with contextlib.suppress(SimulatedCrash):
            count_steps(job, lambda step: step == 6 and (job.save(), simulate_crash(job)))

    monkeypatch.setenv("CPU_NUM", accumulation_steps)
    train(script, mode, **checkpoint_options)
    assert train(count_steps, mode, **checkpoint_options)[0][0] == 60


@pytest.mark.parametrize("rolls_back", [False, True])
def test_late_joiner_loads_the_exact_state_and_rolls_back_with_the_job(
    rolls_back, checkpoint_options
):
    has_begun, has_joined, has_restarted = threading.Event(), threading.Event(), threading.Event()

    def run_first_worker(job):
        def before_push(step):
            if step == 3 and not has_joined.is_set():
                has_begun.set()
                has_joined.wait(30)
                wait_until(lambda: cluster.poll()["status"]["workers"][1]["state"] == "running")

        return count_steps(job, before_push), job.step

    def run_joiner():
        def before_push(step):
            assert step == job.step
            if rolls_back and not has_restarted.is_set():
                has_restarted.set()
                cluster.restart(1)

        has_begun.wait(30)
        with cluster.connect(rank=1) as job:
            has_joined.set()
            return count_steps(job, before_push)

    with Cluster(servers=2, **checkpoint_options) as cluster, ThreadPoolExecutor() as pool:
        joiner_result = pool.submit(run_joiner)
        (step_count, value), job_step = cluster.run(run_first_worker)[0]
        assert joiner_result.result()[1] == value == job_step
        assert step_count <= job_step


def test_shutdown_checkpoint_does_not_wait_for_a_long_batch(checkpoint_options):
    def save_and_crash(step):
        if step == 5:
            with contextlib.closing(
                JobControl(cluster.addresses[0], cluster.connection_config)
            ) as control:
                control.save()
            simulate_crash(job)

    with Cluster(**checkpoint_options) as cluster, contextlib.suppress(SimulatedCrash):
        count_steps(job := cluster.connect(), after_push=save_and_crash)
    assert train(count_steps, **checkpoint_options) == [(60, 60)]


def test_break_directly_after_a_rollback_raises(checkpoint_options):
    expected_error = pytest.raises(ps.ServerLostError, match="left its loop")
    with Cluster(**checkpoint_options) as cluster, expected_error, cluster.connect() as job:
        for step, _ in enumerate(job.batches(60, 1)):
            if step == 5:
                cluster.restart(0)
            job.push({})
            if step == 5:
                break


def test_push_after_a_save_and_a_server_restart_is_applied(checkpoint_options):
    with Cluster(**checkpoint_options) as cluster, cluster.connect() as job:
        job.push({(weight := job.dense("w", 0.0, ps.optim.SGD(lr=1))): 1.0})
        job.save()
        cluster.restart(0)
        job.push({weight: 10.0})
        assert weight.pull() == -11


def test_resume_does_not_repeat_a_push_before_a_loop(checkpoint_options):
    def script(job):
        weight = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        job.push({weight: 100.0})
        job.barrier()
        for _ in job.batches(10, 1):
            job.push({weight: 1.0})
        job.push({weight: 1000.0})
        return weight.pull()

    assert (train(script, **checkpoint_options), train(script, **checkpoint_options)) == (
        [-1110],
        [-2110],
    )


def test_changed_finished_loop_is_rejected(checkpoint_options):
    def script(job):
        for epoch_count in (first_epoch_count, 1):
            for _ in job.batches(5, 1, epoch_count):
                job.push({})

    first_epoch_count = 1
    train(script, **checkpoint_options)
    first_epoch_count = 2
    with pytest.raises(ps.MismatchError, match="epochs=2 does not match epochs=1 of the job's"):
        train(script, **checkpoint_options)
