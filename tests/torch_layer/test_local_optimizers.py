"""Optimizers that the servers cannot run give the result of one process."""

import copy

import pytest
import torch
from torch import nn, optim

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.torch import DistributedOptimizer, Embedding, load_export
from tests.cluster import strategy, train
from tests.torch_layer.models import (
    IDS,
    SAMPLE_COUNT,
    SmallModel,
    assert_close,
    compute_loss,
    get_weights,
    make_reference_model,
    train_step,
)
from tests.torch_layer.optimizers import (
    LOCAL_OPTIMIZERS,
    create_model,
    create_reference,
    list_dense_parameters,
    train_reference,
)


@pytest.mark.parametrize("name", LOCAL_OPTIMIZERS)
def test_sync_equals_one_process_with_uneven_rounds(name):
    def script(job):
        model, rounds = create_model(), {}
        wrapped = LOCAL_OPTIMIZERS[name](list_dense_parameters(model))
        optimizer = DistributedOptimizer(wrapped, model, job)
        reference = create_reference(model, job)
        for batch in job.batches(SAMPLE_COUNT, 8, epochs=3):
            rounds[job.step] = batch
            train_step(model, optimizer, batch)
        return reference, rounds, get_weights(model)

    results = train(script, workers=3, servers=2)
    reference = train_reference(
        results[0][0], LOCAL_OPTIMIZERS[name], [item[1] for item in results]
    )
    for _, _, weights in results:
        assert_close(weights, get_weights(reference))


def test_sliced_sparse_and_partly_unused_gradients_match_one_process():
    def run_steps(ranks, wrap):
        large = nn.Embedding.from_pretrained(torch.ones(20_000, 1), freeze=False, sparse=True)
        model = nn.ModuleList([large, nn.ParameterList(torch.ones(1) for _ in range(2))])
        wrapped = [optim.SparseAdam(large.parameters()), optim.NAdam(model[1], weight_decay=1)]
        optimizers = wrap(wrapped, model)
        for _ in range(2):
            model.zero_grad()
            for rank in ranks:
                loss = large(torch.tensor([rank, 19_999])).square().sum()
                ((loss + model[1][0].sum() if rank else loss) / len(ranks)).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.state_dict()

    def script(job):
        return run_steps([job.rank], lambda *pair: [DistributedOptimizer(*pair, job)])

    expected = run_steps([0, 1], lambda wrapped, _: wrapped)
    assert_close(train(script, workers=2, servers=2), [expected] * 2)


def test_line_search_sees_the_mean_loss_and_gradient():
    inputs, targets = torch.arange(24.0).view(8, 3).sin(), torch.arange(8.0).view(8, 1).cos()

    def run_steps(wrap, batch):
        model = nn.Linear(3, 1)
        model.load_state_dict({"weight": torch.ones(1, 3), "bias": torch.ones(1)})
        wrapped = optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")
        optimizer = wrap(wrapped, model)

        def closure():
            optimizer.zero_grad()
            (loss := (model(inputs[batch]) - targets[batch]).pow(4).mean()).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
        return model.state_dict()

    def script(job):
        return run_steps(lambda *pair: DistributedOptimizer(*pair, job), slice(job.rank, 8, 2))

    for weights in train(script, workers=2):
        assert_close(weights, run_steps(lambda wrapped, _: wrapped, slice(8)))


def test_optional_closure_is_called_once_per_step(job):
    model, losses = create_model(), []
    optimizer = DistributedOptimizer(optim.RMSprop(model.parameters()), model, job)

    def closure():
        losses.append(compute_loss(model, slice(8)))
        losses[-1].backward()
        return losses[-1]

    assert [optimizer.step(closure)] == losses


@pytest.mark.parametrize("mode", ["async", "half-async", "geo:3"])
def test_other_modes_apply_each_workers_change_and_resume_the_state(mode, tmp_path):
    def script(job, epoch_count):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        wrapped = optim.Rprop(model.parameters(), lr=1, etas=(0.5, 2), step_sizes=(1, 2**20))
        optimizer, step_count = DistributedOptimizer(wrapped, model, job), 0
        for _ in job.batches(6, 1, epochs=epoch_count):
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
            step_count += 1
        return model.weight.item(), step_count

    options = {"checkpoint_dir": str(tmp_path)}
    assert train(lambda job: script(job, 1), mode, **options) == [(1 - 2**6, 6)]
    assert train(lambda job: script(job, 2), mode, **options) == [(1 - 2**12, 6)]
    (weight, first_count), (other_weight, second_count) = train(lambda job: script(job, 1), mode, 2)
    assert weight == other_weight < 0
    if "geo" not in mode:  # Geo sends only a part of each change.
        assert weight == 2 - 2**first_count - 2**second_count


def test_16_bit_wire_dtype_does_not_round_the_parameters():
    def script(job):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        optimizer = DistributedOptimizer(
            optim.Rprop(model.parameters(), 2**-16, (0.5, 2)), model, job
        )
        for _ in range(3):
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        return model.weight.item()

    assert train(script, strategy(build={"wire_dtype": "bfloat16"}), 2) == [1 - 7 * 2**-16] * 2


def test_random_optimizer_leaves_all_workers_with_the_same_parameters():
    class NoisySGD(optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data += torch.randn(())

    def script(job):
        model = nn.Linear(1, 1)
        optimizer = DistributedOptimizer(NoisySGD(model.parameters()), model, job)
        optimizer.step()
        return model.weight.item()

    assert len(set(train(script, workers=2))) == 1


def test_export_has_the_trained_values_and_no_optimizer_state(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        model = create_model()
        optimizer = DistributedOptimizer(optim.RMSprop(model.parameters()), model, job)
        for batch in job.batches(48, 8):
            train_step(model, optimizer, batch)
        expected = model(IDS).detach()
    assert_close(load_export(create_model(), export_checkpoint(tmp_path).path)(IDS), expected, 0)


def test_list_shares_groups_schedulers_and_state_dict(job):
    def make_optimizers(model):
        return [optim.RMSprop(model.hidden.parameters()), optim.SparseAdam(model.rows.parameters())]

    model = SmallModel()
    optimizer = DistributedOptimizer(make_optimizers(model), model, job)
    reference = make_reference_model(model, sparse=True)
    reference_optimizers = make_optimizers(reference)
    schedulers = [
        optim.lr_scheduler.StepLR(item, 1, 0.5) for item in (optimizer, *reference_optimizers)
    ]
    for step in range(4):
        if step == 2:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.optimizers[0].add_param_group({"params": model.out.bias})
            reference_optimizers[0].add_param_group({"params": reference.out.bias})
        model.zero_grad()
        train_step(model, optimizer)
        reference.zero_grad()
        compute_loss(reference, slice(8)).backward()
        for item in (*reference_optimizers, *schedulers):
            item.step()
    assert_close(get_weights(model), get_weights(reference))
    assert optimizer.state[model.out.bias]["step"] == 2


def test_failed_step_changes_neither_parameters_nor_state(job):
    model = create_model()
    optimizer = DistributedOptimizer(optim.RMSprop(model.parameters()), model, job)
    reference = make_reference_model(model)
    train_step(model, optimizer)
    optimizer.param_groups[0]["lr"] = torch.inf
    with pytest.raises(ValueError, match=r"'hidden\.weight'.*NaN"):
        train_step(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.01
    train_step(model, optimizer)
    train_reference(reference, optim.RMSprop, [{0: range(8), 1: range(8)}])
    assert_close(get_weights(model), get_weights(reference))


def test_second_optimizer_outside_the_list_is_rejected_at_the_first_step(job):
    model = SmallModel()
    optimizer = DistributedOptimizer(optim.Adagrad(model.rows.parameters()), model, job)
    train_step(model, optim.RMSprop(model.out.parameters()))
    with pytest.raises(ValueError, match=r"'out\.weight'.*as a list"):
        optimizer.step()


@pytest.mark.parametrize("mode", ["sync", "async", "geo:2"])
def test_frozen_parameter_that_the_script_updates_is_stored(mode):
    def script(job):
        model = nn.Linear(1, 1)
        model.average = nn.Parameter(torch.zeros(1), requires_grad=False)
        optimizer = DistributedOptimizer(optim.Adam([model.weight]), model, job)
        for _ in job.batches(7, 1):
            model.average.data += 1
            optimizer.step()
        return model.average.item(), optimizer.tables["average"].pull().item()

    assert train(script, mode) == [(7, 7)]


@pytest.mark.parametrize(
    ("make_optimizers", "message"),
    [
        (lambda model: optim.RMSprop(model.parameters()), "cannot run RMSprop: give the Embedding"),
        (lambda model: [optim.SGD(model.parameters())] * 2, "more than one optimizer"),
        (lambda model: [], "empty"),
        (lambda model: model.parameters(), "must be a torch.optim.Optimizer"),
    ],
)
def test_invalid_optimizers_are_rejected_with_cause(job, make_optimizers, message):
    model = nn.Sequential(Embedding(1), nn.Linear(1, 1))
    with pytest.raises((TypeError, ValueError), match=message):
        DistributedOptimizer(make_optimizers(model), model, job)


@pytest.mark.parametrize(
    ("job_strategy", "message"),
    [
        (strategy(), "CPU_NUM"),
        (strategy("async", program={"enable_dc_asgd": True}), "enable_dc_asgd"),
    ],
)
def test_settings_that_need_a_server_optimizer_are_rejected(job_strategy, message, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    model = create_model()
    with pytest.raises(ValueError, match=message), ps.connect(job_strategy) as job:
        train_step(model, DistributedOptimizer(optim.RMSprop(model.parameters()), model, job))
