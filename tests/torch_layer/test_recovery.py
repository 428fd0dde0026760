"""Weights, buffers and schedulers are restored after a fault without any code in the script."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.torch import DistributedOptimizer, Embedding, load_export
from tests.cluster import MODES, Cluster, SimulatedCrash, simulate_crash, train
from tests.torch_layer.models import IDS, SmallModel, assert_close, get_weights, train_step
from tests.torch_layer.test_parity import SCHEDULERS


class ManualSchedule:
    def __init__(self, optimizer):
        self.groups = optimizer.param_groups

    def step(self):
        self.groups[0]["lr"] *= 0.9


class ConstantMetricPlateau(lr_scheduler.ReduceLROnPlateau):
    def __init__(self, optimizer):
        super().__init__(optimizer, factor=0.7, patience=2)
        self.metric = lambda: 1.0

    def step(self):
        super().step(self.metric())


ALL_SCHEDULERS = SCHEDULERS | {"plateau": ConstantMetricPlateau, "manual": ManualSchedule}


def build_model(job, name="sequence", before_wrapping=False):
    model = SmallModel(nn.BatchNorm1d(4))
    wrapped = optim.Adam(model.parameters(), lr=0.05)
    scheduler = before_wrapping and ALL_SCHEDULERS[name](wrapped)
    optimizer = DistributedOptimizer(wrapped, model, job)
    return model, optimizer, scheduler or ALL_SCHEDULERS[name](optimizer)


def script(job, faults=(), **options):
    """`faults` maps a step to a function that is called once, during that step."""
    model, optimizer, scheduler = build_model(job, **options)
    faults = dict(faults)
    for batch in job.batches(48, 8 // job.num_workers, epochs=2):
        faults.pop(job.step, lambda: None)()
        train_step(model, optimizer, batch, scheduler)
    assert not faults
    return get_weights(model), optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("name", "before_wrapping", "has_checkpoint"),
    [
        ("one cycle", False, True),
        ("plateau", False, True),
        ("sequence", True, True),
        ("sequence", False, False),
        ("manual", False, False),
    ],
)
def test_result_after_rollback_is_bit_identical(tmp_path, name, before_wrapping, has_checkpoint):
    [expected] = train(lambda job: script(job, name=name), servers=2)
    with Cluster(1, 2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        faults = {7: lambda: cluster.restart(1)} | ({4: job.save} if has_checkpoint else {})
        assert_close(script(job, faults, name=name, before_wrapping=before_wrapping), expected, 0)


@pytest.mark.parametrize(
    ("name", "before_wrapping"), [*((name, False) for name in ALL_SCHEDULERS), ("plateau", True)]
)
def test_custom_loop_resumes_with_its_scheduler(tmp_path, name, before_wrapping):
    def run_job(directory_name, step_count):
        with ps.connect(checkpoint_dir=tmp_path / directory_name) as job:
            model, optimizer, scheduler = build_model(
                job, name, before_wrapping and step_count == 10
            )
            while job.step < step_count:
                train_step(model, optimizer, slice(job.step, job.step + 8), scheduler)
            return get_weights(model)

    run_job("twice", 5)
    assert_close(run_job("twice", 10), run_job("once", 10), 0)


@pytest.mark.parametrize("mode", [*MODES[:3], "geo:2"])
def test_schedule_stepped_between_loops_resumes_in_each_mode(tmp_path, mode):
    def run_job(crash_epoch):
        with ps.connect(ps.strategy.parse_strategy(mode), checkpoint_dir=tmp_path) as job:
            model = Embedding(1, init_std=0)
            optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=1), model, job)
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
            for epoch in range(4):
                for batch in job.batches(4, 1, shuffle=False):
                    if (epoch, batch[0]) == (crash_epoch, 2):
                        job.save()
                        raise SimulatedCrash
                    optimizer.zero_grad()
                    model([0]).backward()
                    optimizer.step()
                scheduler.step()
            return model([0]).item()

    with pytest.raises(SimulatedCrash):
        run_job(crash_epoch=2)
    assert run_job(crash_epoch=None) == -4 * (1 + 0.5 + 0.25 + 0.125)


def test_script_may_resume_with_another_constant_rate(tmp_path):
    for lr in 1, 10:
        with ps.connect(checkpoint_dir=tmp_path) as job:
            model = Embedding(1, init_std=0)
            optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=lr), model, job)
            model([0]).backward()
            optimizer.step()
            final_value = model([0]).item()
    assert final_value == -11


def test_replacement_worker_restores_scheduler():
    [expected] = train(script)
    with Cluster() as cluster:
        with contextlib.suppress(SimulatedCrash), cluster.connect() as job:
            script(job, {7: lambda: simulate_crash(job)})
        with cluster.connect() as job:
            assert_close(script(job), expected, 0)


def test_replacement_worker_uses_same_learning_rate_as_other_workers():
    def run_worker(rank, crash_step=None):
        with contextlib.suppress(SimulatedCrash), cluster.connect(rank=rank) as job:
            model, optimizer, scheduler = build_model(job, "lambda")
            for batch in job.batches(48, 4, epochs=10_000):
                rates.append((job.step, rank, optimizer.param_groups[0]["lr"]))
                if job.step == crash_step:
                    simulate_crash(job)
                if rank and not crash_step:
                    steps_after_rejoin.append(job.step)
                if len(steps_after_rejoin) > 3:
                    break
                train_step(model, optimizer, batch, scheduler)

    steps_after_rejoin, rates = [], []
    with Cluster(2) as cluster, ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_worker, 0)
        run_worker(1, crash_step=5)
        run_worker(1)
        first.result()
    assert steps_after_rejoin[0] >= 5
    assert [entry for entry in rates if entry[2] != pytest.approx(0.05 / (1 + entry[0]))] == []


def test_restored_scheduler_replays_empty_round_after_its_first_step(tmp_path):
    def run_worker(job):
        model, optimizer, scheduler = build_model(job, "lambda")
        for batch in job.batches(24, 4, epochs=2):
            assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05 / (1 + job.step))
            if job.num_workers == 1 and job.step == 3:  # Three batches are left for two workers.
                job.save()
                raise SimulatedCrash
            train_step(model, optimizer, batch, scheduler)
        return job.step

    with pytest.raises(SimulatedCrash):
        train(run_worker, checkpoint_dir=str(tmp_path))
    assert train(run_worker, workers=2, checkpoint_dir=str(tmp_path)) == [8, 8]


def test_export_loads_into_the_same_class_with_no_server(tmp_path):
    ids = torch.cat([IDS, IDS + 1000])
    with ps.connect(checkpoint_dir=tmp_path) as job:
        model, optimizer, _ = build_model(job)
        for batch in job.batches(48, 8):
            train_step(model, optimizer, batch)
        expected = model.eval()(ids).detach()
    path = export_checkpoint(tmp_path).path
    assert_close(load_export(SmallModel(nn.BatchNorm1d(4)), path)(ids), expected, 0)
    for other_model, message in [
        (SmallModel(), "has 'middle.*which this model lacks"),
        (SmallModel(nn.BatchNorm1d(5)), r"'middle.weight' has shape \(5,\) in the model"),
        (nn.Linear(1, 1), "has no 'weight'"),
    ]:
        with pytest.raises(ps.MismatchError, match=message):
            load_export(other_model, path)


SERVER_KILL_SCRIPT = """
import json, os, signal, subprocess, sys, torch, psstrategy as ps
from tests.torch_layer.test_recovery import script

def kill_server():
    status = [sys.executable, "-m", "psstrategy", "status", f"{sys.argv[1]}/run", "--json"]
    os.kill(json.loads(subprocess.check_output(status))["servers"][0]["pid"], signal.SIGKILL)

with ps.connect() as job:
    faults = {3: job.save, 7: kill_server} if job.rank == 0 else {}
    torch.save(script(job, faults), f"{sys.argv[1]}/{job.rank}.pt")
"""


def test_launched_job_is_bit_identical_after_server_kill(tmp_path):
    (tmp_path / "train.py").write_text(SERVER_KILL_SCRIPT)
    command = [sys.executable, "-m", "psstrategy", "run", "--workers", "2"]
    command += ["--run-dir", tmp_path / "run", "--checkpoint-dir", tmp_path / "saved"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([*command, tmp_path / "train.py", tmp_path], env=env, check=True, timeout=150)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert_close(results, train(script, workers=2), 0)


def test_one_cycle_keeps_its_final_rate_when_a_loop_takes_extra_steps(job):
    model, rates = SmallModel(), []
    optimizer = DistributedOptimizer(optim.Adam(model.parameters()), model, job)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8, anneal_strategy="linear")
    for batch in job.batches(48, 4):
        train_step(model, optimizer, batch, scheduler)
        rates.append(optimizer.tables["out.bias"].optimizer.lr)
    assert rates[7:] == [pytest.approx(0.1 / 25 / 1e4)] * 5


def test_async_counts_every_batch_of_a_batch_norm():
    assert train(script, "async", workers=2)[0][0]["middle.num_batches_tracked"] == 24
