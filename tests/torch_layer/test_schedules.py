"""Schedules end at their last rate, and follow the learning rate that a resume gives."""

import contextlib
from functools import partial

import pytest
from torch import nn, optim
from torch.optim import lr_scheduler

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer
from tests.cluster import SimulatedCrash, simulate_crash, train
from tests.torch_layer.test_recovery import ALL_SCHEDULERS


def record_rates(job, make_scheduler, lr=1.0, epoch_count=1, crash_step=None, sample_count=6):
    model, rates = nn.Linear(1, 1), []
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr, momentum=0.9), model, job)
    scheduler = make_scheduler(optimizer)
    for _ in job.batches(sample_count, 1, epochs=epoch_count):
        if job.step == crash_step:
            simulate_crash(job)
        optimizer.step()
        rates.append(optimizer.tables["bias"].optimizer.lr)
        scheduler.step()
    return rates


def make_warm_up_and_cosine(optimizer):
    phases = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 4),
        lr_scheduler.CosineAnnealingLR(optimizer, 16),
    ]
    return lr_scheduler.SequentialLR(optimizer, phases, [4])


@pytest.mark.parametrize(
    "make_scheduler", [partial(lr_scheduler.CosineAnnealingLR, T_max=20), make_warm_up_and_cosine]
)
def test_cosine_schedule_keeps_its_last_rate_after_a_worker_is_lost(make_scheduler):
    def script(job):
        crash_step = 5 if job.rank else None
        return record_rates(job, make_scheduler, crash_step=crash_step, sample_count=40)

    def run_until_crash(job):
        with contextlib.suppress(SimulatedCrash):
            return script(job)

    rates, _ = train(run_until_crash, workers=2)
    assert rates[19] > 0 and rates[20:] == [pytest.approx(0)] * 15


def test_cosine_schedule_rises_again_without_extra_steps():
    make_scheduler = partial(lr_scheduler.CosineAnnealingLR, T_max=2)
    results = train(lambda job: record_rates(job, make_scheduler, epoch_count=2), workers=2)
    assert results == [pytest.approx([1, 0.5, 0, 0.5, 1, 0.5])] * 2


@pytest.mark.parametrize("name", ALL_SCHEDULERS)
def test_resume_scales_the_schedule_to_a_new_rate(tmp_path, name):
    def run_job(lr, epoch_count, directory):
        make_scheduler = ALL_SCHEDULERS[name]
        if name == "one cycle":  # It ignores the optimizer's rate.
            make_scheduler = partial(lr_scheduler.OneCycleLR, max_lr=lr, total_steps=20)
        with ps.connect(checkpoint_dir=tmp_path / directory) as job:
            return record_rates(job, make_scheduler, lr, epoch_count)

    run_job(1.0, 1, "resumed")
    rates = [*run_job(0.01, 2, "resumed"), *run_job(0.01, 3, "resumed")]
    assert rates == pytest.approx(run_job(0.01, 3, "reference")[6:])


def test_rate_assigned_after_wrapping_applies_at_a_resume(tmp_path):
    class AssignedRate:
        def __init__(self, optimizer, lr):
            optimizer.param_groups[0]["lr"] = lr

        def step(self):
            pass

    for epoch_count, lr in (1, 0.5), (2, 0.25):
        with ps.connect(checkpoint_dir=tmp_path) as job:
            assert record_rates(job, partial(AssignedRate, lr=lr), 1, epoch_count) == [lr] * 6


def test_registered_scheduler_is_restored(tmp_path):
    class InverseDecay:
        def __init__(self, optimizer):
            self.group, self.count = optimizer.param_groups[0], 1

        def step(self):
            self.count += 1
            self.group["lr"] = 1 / self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def register_scheduler(optimizer):
        with pytest.raises(TypeError, match="state_dict"):
            optimizer.register_scheduler(object())
        return optimizer.register_scheduler(InverseDecay(optimizer))

    for epoch_count in 1, 2:
        with ps.connect(checkpoint_dir=tmp_path) as job:
            rates = record_rates(job, register_scheduler, 1, epoch_count)
    assert rates == [1 / count for count in range(7, 13)]
