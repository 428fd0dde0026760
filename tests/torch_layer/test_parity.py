"""Sync training equals one process of plain PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer
from tests.cluster import train
from tests.torch_layer.models import (
    SAMPLE_COUNT,
    SmallModel,
    assert_close,
    compute_loss,
    get_weights,
    make_reference_model,
    train_step,
)

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05),
    "nesterov": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "dampened": partial(optim.SGD, lr=0.05, momentum=0.5, dampening=0.2),
    "adagrad": partial(
        optim.Adagrad, lr=0.1, lr_decay=0.01, weight_decay=0.01, initial_accumulator_value=0.1
    ),
    "adam": partial(optim.Adam, lr=0.02, weight_decay=0.01),
    "amsgrad": partial(optim.Adam, lr=torch.tensor(0.02), amsgrad=True, foreach=False),
    "adamw": partial(optim.AdamW, lr=0.02, betas=(0.8, 0.9), weight_decay=0.1),
}

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.7),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(
        optimizer, lambda step_index: 1 / (1 + step_index)
    ),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, total_iters=3),
            lr_scheduler.CosineAnnealingLR(optimizer, 9),
        ],
        [3],
    ),
}


def make_param_groups(model):
    first_group = [*model.rows.parameters(), *model.hidden.parameters()]
    return [
        {"params": first_group},
        {"params": model.out.parameters(), "lr": 0.01, "weight_decay": 0.2},
    ]


def assert_matches_reference(build_distributed, build_reference, worker_count, sparse=False):
    """The two builders create the optimizers and schedulers. Some rounds are uneven."""

    def script(job):
        model = SmallModel()
        optimizer, scheduler = build_distributed(model, job)
        reference, rounds = make_reference_model(model, sparse), {}
        job.barrier()
        for batch in job.batches(SAMPLE_COUNT, 24 // worker_count, epochs=3):
            rounds[job.step] = batch
            train_step(model, optimizer, batch, scheduler)
        return reference, rounds, get_weights(model), scheduler.get_last_lr()

    results = train(script, workers=worker_count, servers=2)
    reference, pairs = results[0][0], build_reference(results[0][0])
    for step_index in results[0][1]:
        reference.zero_grad()
        batches = [rounds[step_index] for _, rounds, _, _ in results if step_index in rounds]
        compute_loss(reference, np.concatenate(batches)).backward()
        for optimizer, scheduler in pairs:
            optimizer.step()
            scheduler.step()
    for _, _, actual_weights, rates in results:
        assert_close(actual_weights, get_weights(reference))
        assert rates[0] == pytest.approx(pairs[0][1].get_last_lr()[0])


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_dense_weights_match_with_groups_and_a_scheduler(optimizer_name, worker_count):
    def make_torch_optimizer(model):
        model.rows.requires_grad_(False)
        arguments = {"lr": torch.tensor(0.02)} if optimizer_name == "amsgrad" else {}
        return OPTIMIZERS[optimizer_name](make_param_groups(model), **arguments)

    def build_distributed(model, job):
        optimizer = DistributedOptimizer(make_torch_optimizer(model), model, job)
        return optimizer, SCHEDULERS["step"](optimizer)

    assert_matches_reference(
        build_distributed,
        lambda reference: [
            (optimizer := make_torch_optimizer(reference), SCHEDULERS["step"](optimizer))
        ],
        worker_count,
    )


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.Adagrad, optim.Adam])
def test_rows_follow_the_optimizer_and_its_scheduler(optimizer_class, worker_count):
    """Ids repeat within a batch, and some are missing from the last."""

    def build_distributed(model, job):
        optimizer = DistributedOptimizer(optimizer_class(model.parameters(), lr=0.05), model, job)
        return optimizer, SCHEDULERS["step"](optimizer)

    def build_reference(reference):
        rows, *dense = reference.parameters()
        row_optimizer_class = optim.SparseAdam if optimizer_class is optim.Adam else optimizer_class
        optimizers = optimizer_class(dense, lr=0.05), row_optimizer_class([rows], lr=0.05)
        return [(optimizer, SCHEDULERS["step"](optimizer)) for optimizer in optimizers]

    assert_matches_reference(
        build_distributed, build_reference, worker_count, sparse=optimizer_class is optim.Adam
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attachment", ["before", "wrapped", "wrapper"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_may_be_attached_to_either_optimizer(name, attachment):
    def make_torch_optimizer(model):
        model.rows.requires_grad_(False)
        return optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def build_distributed(model, job):
        wrapped = make_torch_optimizer(model)
        early_scheduler = attachment == "before" and SCHEDULERS[name](wrapped)
        optimizer = DistributedOptimizer(wrapped, model, job)
        return optimizer, early_scheduler or SCHEDULERS[name](
            wrapped if attachment == "wrapped" else optimizer
        )

    assert_matches_reference(
        build_distributed,
        lambda reference: [
            (optimizer := make_torch_optimizer(reference), SCHEDULERS[name](optimizer))
        ],
        1,
    )


@pytest.mark.parametrize(
    "clip",
    [
        partial(nn.utils.clip_grad_norm_, max_norm=0.1),
        partial(nn.utils.clip_grad_norm_, max_norm=0.1, norm_type="inf"),
        partial(nn.utils.clip_grad_value_, clip_value=0.02),
    ],
)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_clipping_and_accumulation_include_the_rows(job, clip, set_to_none):
    model = SmallModel()
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=0.5), model, job)
    reference, norms = make_reference_model(model), []
    for module, module_optimizer in (
        (model, optimizer),
        (reference, optim.SGD(reference.parameters(), lr=0.5)),
    ):
        for start in range(0, 40, 10):
            module.zero_grad(set_to_none)
            (
                compute_loss(module, [start, start + 1]) + compute_loss(module, [start + 2])
            ).backward()
            clip(module.parameters())
            compute_loss(module, [start + 3]).backward()
            norms.append(clip(module.parameters()))
            module_optimizer.step()
    assert_close(get_weights(model), get_weights(reference))
    assert_close(norms[:4], norms[4:])


def test_loss_scaling_reaches_the_rows(job):
    model = SmallModel()
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=0.1), model, job)
    reference, scaler = make_reference_model(model), torch.amp.GradScaler("cpu")
    scaler.scale(compute_loss(model, slice(0, 8))).backward()
    scaler.step(optimizer)
    train_step(reference, optim.SGD(reference.parameters(), lr=0.1))
    assert_close(get_weights(model), get_weights(reference))


def test_frozen_unused_tied_and_late_parameters_match_pytorch(job):
    def make_torch_optimizer(model):
        return optim.AdamW([*model.middle.parameters(), model.hidden.bias, model.unused], lr=0.1)

    shared = nn.Linear(4, 4)
    model = SmallModel(nn.Sequential(shared, nn.Tanh(), shared), optimizer=ps.optim.SGD(lr=0))
    model.unused = nn.Parameter(torch.ones(2))
    model.hidden.bias.requires_grad_(False)
    optimizer = DistributedOptimizer(make_torch_optimizer(model), model, job)
    reference = make_reference_model(model)
    for module, module_optimizer in (
        (model, optimizer),
        (reference, make_torch_optimizer(reference)),
    ):
        train_step(module, module_optimizer)
        module.hidden.bias.requires_grad_(True)
        module_optimizer.add_param_group({"params": module.out.parameters(), "lr": 0.03})
        for _ in range(3):
            train_step(module, module_optimizer)
    assert_close(get_weights(model), get_weights(reference))
    assert model.unused.tolist() == [1, 1]


def test_sparse_gradient_of_native_embedding_matches_pytorch(job):
    model, reference = (
        nn.Embedding.from_pretrained(torch.eye(3), False, sparse=True) for _ in "ab"
    )
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=0.1), model, job)
    for module, module_optimizer in (
        (model, optimizer),
        (reference, optim.SGD(reference.parameters(), lr=0.1)),
    ):
        module(torch.tensor([2, 0, 2])).sum().backward()
        module_optimizer.step()
    assert_close(model.weight, reference.weight)
