"""`job.batches(..., max_batch_size=...)` through real servers."""

import contextlib
import itertools

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.errors import MismatchError
from psstrategy.goodput.batch_choice import BatchSizeOptimizer
from psstrategy.goodput.noise import GradientNoise
from tests.cluster import Cluster, SimulatedCrash, simulate_crash, strategy, train

SAMPLE_COUNT = 3001
GRADIENTS = 0.02 + np.random.default_rng(0).standard_normal((SAMPLE_COUNT, 200))


@pytest.fixture
def cycle_batch_sizes(monkeypatch):
    """Give every lease a different batch size, regardless of the timings."""
    sizes = itertools.cycle([40, 9, 100, 33, 17])
    monkeypatch.setattr(
        BatchSizeOptimizer,
        "choose_config",
        lambda _, current, limits, *__: limits.split_step(next(sizes)),
    )


@pytest.fixture
def force_max_batch_size(monkeypatch):
    monkeypatch.setattr(
        BatchSizeOptimizer, "choose_config", lambda _, current, limits, *__: limits.split_step(1e9)
    )


def train_on_noise(job, epochs=1, on_batch=lambda _: None, **limits):
    """Push gradients that are mostly noise, and return (step, batch) for each batch."""
    weights = job.dense("w", np.zeros(200), ps.optim.SGD(lr=0.01))
    history = []
    for batch in job.batches(SAMPLE_COUNT, 8, epochs, **limits):
        on_batch(len(history))
        history.append((job.step, batch))
        job.push({weights: GRADIENTS[batch].mean(0)})
    return history


@pytest.mark.parametrize("workers", [1, 2])
def test_noisy_gradients_make_the_batch_grow(workers):
    history = train(lambda job: train_on_noise(job, 3, max_batch_size=128), workers=workers)[0]
    sizes = [len(batch) for _, batch in history]
    assert sizes[0] == 8
    assert 32 <= max(sizes) <= 128


@pytest.mark.parametrize(
    ("workers", "servers", "accumulation_steps"), [(3, 2, 1), (1, 1, 1), (2, 1, 2)]
)
def test_each_sample_is_trained_once_an_epoch_within_the_limits(
    cycle_batch_sizes, monkeypatch, workers, servers, accumulation_steps
):
    monkeypatch.setenv("CPU_NUM", str(accumulation_steps))

    def script(job):
        return train_on_noise(job, 2, max_batch_size=64, max_atomic_batch_size=20)

    results = train(script, workers=workers, servers=servers)
    trained_samples = np.concatenate([batch for history in results for _, batch in history])
    assert (np.bincount(trained_samples, minlength=SAMPLE_COUNT) == 2).all()
    for history in results:
        steps, sizes = zip(*((step, len(batch)) for step, batch in history), strict=True)
        assert max(sizes) <= 20 < np.bincount(steps, sizes).max() <= 64 * accumulation_steps


def test_a_killed_worker_loses_no_sample(cycle_batch_sizes):
    def script(job):
        counts = job.dense("counts", np.zeros(SAMPLE_COUNT), ps.optim.SGD(lr=1))
        with contextlib.suppress(SimulatedCrash):
            for index, batch in enumerate(
                job.batches(SAMPLE_COUNT, 8, max_batch_size=64, max_atomic_batch_size=20)
            ):
                if job.rank and index == 30:
                    simulate_crash(job)
                job.push({counts: np.bincount(batch, minlength=SAMPLE_COUNT)})
            return counts.pull()

    assert (train(script, workers=2, servers=2)[0] < 0).all()


def test_resume_restores_batch_size_and_learning_rate(force_max_batch_size, tmp_path, monkeypatch):
    def script(job):
        weights = job.dense("w", np.zeros(200), ps.optim.SGD(lr=1))
        for batch in job.batches(SAMPLE_COUNT, 8, 50, max_batch_size=64):
            before = weights.pull()
            job.push({weights: GRADIENTS[batch].mean(0)})
            if len(batch) == 64:
                return job.step, np.linalg.norm(weights.pull() - before) / np.sqrt(200 / 128)
        return None

    step, _ = train(script, workers=2, checkpoint_dir=str(tmp_path))[0]
    monkeypatch.undo()
    resumed_step, effective_rate = train(
        script, workers=2, servers=2, checkpoint_dir=str(tmp_path)
    )[0]
    assert resumed_step == step + 1
    assert 3 < effective_rate < 10


def test_rollback_keeps_sample_count_and_batch_size(force_max_batch_size, tmp_path):
    def script(job):
        def on_batch(index):
            if job.rank == 0 and index == 20:
                job.save()
            if job.rank == 0 and index == 25:
                cluster.restart(1)

        return train_on_noise(job, 2, on_batch, max_batch_size=64)

    with Cluster(2, 2, checkpoint_dir=str(tmp_path)) as cluster:
        history = cluster.run(script)[0]
        assert cluster.poll()["status"]["samples"] == 2 * SAMPLE_COUNT
    assert [len(batch) for _, batch in history[24:28]].count(64) >= 3


def test_next_adaptive_loop_keeps_the_size_and_fixed_loop_is_unscaled(force_max_batch_size):
    def script(job):
        train_on_noise(job, max_batch_size=64, max_atomic_batch_size=32)
        next_sizes = [
            len(batch) for batch in job.batches(64, 8, max_batch_size=64, max_atomic_batch_size=32)
        ]
        plain, step = job.dense("plain", 0, ps.optim.SGD(lr=1)), job.step
        for _ in job.batches(48, 8):
            job.push({plain: 1})
        return next_sizes, job.step - step, plain.pull()

    assert train(script, workers=2)[0] == ([32], 3, -3)


@pytest.mark.parametrize(
    "optimizer",
    [
        ps.optim.SGD(lr=0.01, momentum=0.5),
        ps.optim.Adagrad(lr=0.1, weight_decay=0.05),
        ps.optim.RowWiseAdagrad(lr=0.1, maximize=True),
        ps.optim.Ftrl(lr=0.1, l2=2),
        ps.optim.AdamW(lr=0.01, betas=(0.5, 0.999), weight_decay=0.2),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_large_batches_make_equal_progress_per_sample(force_max_batch_size, monkeypatch, optimizer):
    monkeypatch.setattr(GradientNoise, "scale", 1e9)

    def train_row(**limits):
        def script(job):
            table = job.sparse("rows", 200, optimizer, init_std=0)
            for batch in job.batches(SAMPLE_COUNT, 8, **limits):
                job.push({table: ps.Rows([7], GRADIENTS[batch].mean(0, keepdims=True))})
            return table.pull([7])[0]

        return train(script, workers=2)[0]

    small_batch_result, large_batch_result = train_row(), train_row(max_batch_size=32)
    assert large_batch_result @ small_batch_result / (
        small_batch_result @ small_batch_result
    ) == pytest.approx(1, abs=0.15)


def test_learning_rate_near_stability_limit_does_not_diverge(force_max_batch_size):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((SAMPLE_COUNT, 100)) * np.r_[3, np.full(99, 0.5)]
    y = x @ rng.standard_normal(100) + rng.standard_normal(SAMPLE_COUNT)

    def script(job):
        weights, losses = job.dense("w", np.zeros(100), ps.optim.SGD(lr=0.05)), []
        for batch in job.batches(SAMPLE_COUNT, 8, 60, max_batch_size=512):
            error = x[batch] @ weights.pull() - y[batch]
            losses.append(np.mean(error**2))
            job.push({weights: x[batch].T @ error / len(batch)})
        return losses

    assert max(train(script, workers=2)[0][-100:]) < 3


def test_non_sync_mode_keeps_the_size_and_warns():
    with pytest.warns(UserWarning, match="efficiency is unknown in async"):
        history = train(lambda job: list(job.batches(64, 8, max_batch_size=64)), "async")[0]
    assert {len(batch) for batch in history} == {8}


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_batch_size": 4}, "max_batch_size is 4, below batch_size=8"),
        ({"max_batch_size": "64"}, "max_batch_size"),
        ({"max_batch_size": 64, "max_atomic_batch_size": 4}, "max_atomic_batch_size is 4"),
        ({"max_atomic_batch_size": 16}, "needs a max_batch_size"),
    ],
)
def test_invalid_limit_is_named_in_the_error(limits, message):
    with ps.connect() as job, pytest.raises((ValueError, TypeError), match=message):
        job.batches(64, 8, **limits)


def test_workers_with_different_limits_are_rejected():
    def script(job):
        try:
            list(job.batches(64, 8, max_batch_size=16 + job.rank))
        except MismatchError as error:
            return str(error)

    assert any("same batch_size" in str(error) for error in train(script, strategy(), workers=2))


def test_a_torch_model_gets_the_scaled_rate(force_max_batch_size):
    torch = pytest.importorskip("torch")
    from psstrategy.torch import DistributedOptimizer

    def script(job, **limits):
        model = torch.nn.Linear(200, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = DistributedOptimizer(torch.optim.Adagrad(model.parameters(), 0.1), model, job)
        for batch in job.batches(SAMPLE_COUNT, 8, **limits):
            optimizer.zero_grad()
            model(torch.tensor(GRADIENTS[batch]).float()).mean().backward()
            optimizer.step()
        return model.weight.detach().numpy()[0], job.step

    small_batch_result, steps = train(script)[0]
    large_batch_result, adaptive_steps = train(lambda job: script(job, max_batch_size=64))[0]
    assert adaptive_steps < steps / 4
    assert large_batch_result @ small_batch_result / (
        small_batch_result @ small_batch_result
    ) == pytest.approx(1, abs=0.15)
