"""`max_grad_norm` clips as one process does, and clipping on each sync worker is rejected."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from psstrategy.torch import DistributedOptimizer, Embedding
from tests.cluster import train
from tests.torch_layer.models import (
    SAMPLE_COUNT,
    assert_close,
    compute_loss,
    get_weights,
    train_step,
)
from tests.torch_layer.optimizers import (
    LOCAL_OPTIMIZERS,
    create_model,
    create_reference,
    list_dense_parameters,
    train_reference,
)

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.1),
    "stateful": LOCAL_OPTIMIZERS["stateful"],
    "list": LOCAL_OPTIMIZERS["list"],
}


@pytest.mark.parametrize(
    ("name", "mode", "worker_count"),
    [
        *((name, "sync", 3) for name in OPTIMIZERS),
        ("sgd", "geo:2", 1),
        ("list", "half-async", 1),
    ],
)
def test_max_grad_norm_equals_clipping_in_one_process(name, mode, worker_count):
    def script(job):
        model, rounds = create_model(), {}
        wrapped = OPTIMIZERS[name](list_dense_parameters(model))
        optimizer = DistributedOptimizer(wrapped, model, job, max_grad_norm=1)
        reference = create_reference(model, job)
        for batch in job.batches(SAMPLE_COUNT, 8, epochs=2):
            rounds[job.step] = batch
            train_step(model, optimizer, batch)
        return reference, rounds, get_weights(model)

    results = train(script, mode, worker_count, servers=2)
    reference = train_reference(results[0][0], OPTIMIZERS[name], [item[1] for item in results], 1)
    for _, _, weights in results:
        assert_close(weights, get_weights(reference))


def test_accumulated_step_is_clipped_once_and_buffers_are_not(monkeypatch):
    def script(job):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        model.register_buffer("total", torch.zeros(1))
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=1), model, job, 1)
        for gradient in [9.0, -1.0] if job.rank else [0.5, -0.5]:
            model.weight.grad = torch.tensor([[gradient]])
            model.total += 100
            optimizer.step()
        return model.weight.item(), model.total.item()

    monkeypatch.setenv("CPU_NUM", "2")
    assert train(script, workers=2) == [(pytest.approx(-1), 100)] * 2


def clip_manually(parameters):
    gradients = [parameter.grad.data for parameter in parameters]
    norm = sum(gradient.norm().item() ** 2 for gradient in gradients) ** 0.5
    for gradient in gradients:
        gradient.mul_(min(1, 0.1 / norm))


@pytest.mark.parametrize("has_dense_parameters", [True, False])
@pytest.mark.parametrize(
    "clip",
    [
        partial(nn.utils.clip_grad_norm_, max_norm=1e9),
        partial(nn.utils.clip_grad_norm_, max_norm=1, foreach=True),
        partial(nn.utils.clip_grad_value_, clip_value=1),
        clip_manually,
    ],
)
def test_clipping_on_each_sync_worker_must_be_allowed(clip, has_dense_parameters):
    def script(job):
        model = nn.Sequential(Embedding(2), *[nn.Linear(2, 1)] * has_dense_parameters)
        optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)

        def run_step():
            optimizer.zero_grad()
            model([1, 2]).sum().backward()
            clip(list(model.parameters()))
            optimizer.step()

        with pytest.raises(ValueError, match="max_grad_norm"):
            run_step()
        optimizer.allow_per_worker_clipping = True
        run_step()
        return job.step

    assert train(script, workers=2) == [1, 1]


def test_scaling_and_reading_gradients_is_not_clipping():
    def script(job):
        model, scaler = create_model(), torch.amp.GradScaler("cpu")
        optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)
        for _ in range(2):
            scaler.scale(compute_loss(model, slice(8))).backward()
        scaler.unscale_(optimizer)
        for parameter in model.parameters():
            parameter.grad /= 2
        norms = [parameter.grad.norm() for parameter in model.parameters()]
        scaler.step(optimizer)
        return job.step, {type(tensor) for tensor in (*norms, model.out.bias.grad)}

    assert train(script, workers=2) == [(1, {torch.Tensor})] * 2


@pytest.mark.parametrize("max_grad_norm", [0, -1, float("nan"), "1"])
def test_invalid_max_grad_norm_is_rejected(job, max_grad_norm):
    model = nn.Linear(1, 1)
    with pytest.raises((TypeError, ValueError), match="max_grad_norm"):
        DistributedOptimizer(optim.SGD(model.parameters()), model, job, max_grad_norm)
