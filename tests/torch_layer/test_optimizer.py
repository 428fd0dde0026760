import copy

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer, Embedding
from tests.cluster import MODES, strategy, train
from tests.torch_layer.models import (
    IDS,
    SAMPLE_COUNT,
    SmallModel,
    assert_close,
    compute_loss,
    get_weights,
    train_step,
)


def make_optimizer(model, job, optimizer_class=optim.SGD, **options):
    return DistributedOptimizer(optimizer_class(model.parameters(), lr=0.05), model, job, **options)


@pytest.mark.parametrize("mode", [*MODES[:3], "geo:3"])
def test_workers_have_server_weights_and_buffers_after_loop(mode):
    def script(job):
        model = SmallModel(nn.BatchNorm1d(4))
        model.frozen = nn.Parameter(torch.full((2,), float(job.rank)), requires_grad=False)
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        optimizer = make_optimizer(model, job, optim.Adagrad)
        for batch in job.batches(48, 8, epochs=15):
            train_step(model, optimizer, batch)
        with torch.no_grad():
            inputs = model.hidden(model.rows(IDS).flatten(1))
        server_values = {
            name: optimizer.tables[name].pull() for name in ("out.bias", "middle.running_var")
        }
        return get_weights(model), server_values, inputs

    (first, server_values, inputs), *others = train(script, mode, workers=3, servers=2)
    for other, _, _ in others:
        assert_close(other, first, 0)
    assert all((first[name].numpy() == values).all() for name, values in server_values.items())
    assert (first["middle.running_mean"] - inputs.mean(0)).abs().max() < 0.6
    assert 0.3 < (first["middle.running_var"] / inputs.var(0)).median() < 3
    assert first["middle.num_batches_tracked"] > 10


def test_in_sync_batch_norm_means_match_one_process():
    data = torch.arange(96.0).view(48, 2).sin()

    def script(job, batch_size):
        model = nn.BatchNorm1d(2)
        optimizer = make_optimizer(model, job)
        for batch in job.batches(48, batch_size):
            model(data[batch]).sum().backward()
            optimizer.step()
        return model.running_mean, model.num_batches_tracked

    single_process_result = train(lambda job: script(job, 12))[0]
    assert_close(train(lambda job: script(job, 4), workers=3)[2], single_process_result)
    assert single_process_result[1] == 4


@pytest.mark.parametrize("server_count", [1, 3])
@pytest.mark.parametrize("mode", [*MODES[:3], "geo:3"])
def test_schedule_reaches_the_servers_in_each_mode(mode, server_count):
    def script(job):
        model = nn.ModuleList([Embedding(1, init_std=0), nn.Linear(1, 1)])
        nn.init.zeros_(model[1].bias)
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=1), model, job)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in job.batches(10, 1):
            optimizer.zero_grad()
            (model[0](range(6)).sum() + model[1].bias).backward()
            optimizer.step()
            scheduler.step()
        return [*model[0](range(6)).flatten().tolist(), model[1].bias.item()]

    merge_flags = {"communicator_max_merge_var_num": 4, "communicator_send_queue_size": 4}
    job_strategy = strategy(mode, trainer=merge_flags if mode == "async" else None)
    assert train(script, job_strategy, servers=server_count) == [[-2 + 0.5**9] * 7]


def test_scheduler_is_not_stepped_twice_around_barrier():
    def script(job):
        model = SmallModel()
        optimizer = make_optimizer(model, job)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
        for batch in job.batches(16, 1):
            if (job.rank, job.step) != (1, 5):  # As when a loss scaler skips a step.
                train_step(model, optimizer, batch)
            if job.step == 4:
                job.barrier()
            scheduler.step()
        return scheduler.last_epoch

    assert train(script, workers=2) == [8, 8]


def test_workers_with_their_own_uneven_loaders_agree_after_a_barrier():
    def script(job):
        model = SmallModel()
        optimizer = make_optimizer(model, job)
        for batch in DataLoader(range([10, 7, 0][job.rank]), batch_size=2):
            train_step(model, optimizer, batch)
        job.barrier()
        return get_weights(model)

    first, *others = train(script, workers=3)
    assert not first["out.bias"].equal(SmallModel().out.bias)
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_works_and_a_lookup_in_it_raises_at_once(job):
    model = SmallModel()
    optimizer = make_optimizer(model, job)
    loader_options = {
        "batch_size": 25,
        "num_workers": 1,
        "multiprocessing_context": "fork",
        "timeout": 60,
    }
    for batch in DataLoader(range(SAMPLE_COUNT), **loader_options):
        train_step(model, optimizer, batch)
    with pytest.raises(ps.JobError, match="forked process"):
        list(DataLoader(range(SAMPLE_COUNT), collate_fn=model.rows, **loader_options))
    train_step(model, optimizer)
    assert job.step == 3


def test_torch_optimizer_interface_is_supported(job):
    model, calls = SmallModel(), []
    wrapped = optim.Adam(model.named_parameters(), lr=0.1)
    wrapped.register_step_pre_hook(lambda *_: calls.append("wrapped"))
    optimizer = DistributedOptimizer(wrapped, model, job)
    optimizer.register_step_post_hook(lambda *_: calls.append("wrapper"))
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0

    def closure():
        (loss := compute_loss(model, slice(0, 8))).backward()
        return loss

    assert optimizer.step(closure) == optimizer.step(closure=closure)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups is wrapped.param_groups
    assert optimizer.step(closure) != optimizer.step(closure)
    assert isinstance(optimizer, optim.Optimizer) and calls == ["wrapped", "wrapper"] * 4


def test_psstrategy_optimizer_trains_whole_model(job):
    model = SmallModel()
    optimizer = DistributedOptimizer(ps.optim.Ftrl(l1=100), model, job)
    train_step(model, optimizer, slice(None))
    assert not any(tensor.any() for tensor in get_weights(model).values())


def test_two_models_share_a_job_under_prefixes(job):
    make_optimizer(SmallModel(), job)
    with pytest.raises(ValueError, match="prefix"):
        make_optimizer(SmallModel(), job)
    assert "second.rows" in make_optimizer(SmallModel(), job, prefix="second").tables


def test_modified_weight_is_kept_for_evaluation_and_rejected_for_training(job):
    model = SmallModel()
    optimizer = make_optimizer(model, job)
    best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    train_step(model, optimizer)
    trained = get_weights(model)
    model.load_state_dict(best)
    job.barrier()
    assert model.out.bias == best["out.bias"]
    with pytest.raises(ValueError, match=r"'hidden\.weight' was changed outside"):
        train_step(model, optimizer)
    optimizer.pull()
    assert_close(get_weights(model), trained, 0)


def test_clamping_through_data_attribute_is_rejected(job):
    model = SmallModel()
    optimizer = make_optimizer(model, job)
    train_step(model, optimizer)
    model.out.weight.data.clamp_(-0.01, 0.01)
    with pytest.raises(ValueError, match=r"'out\.weight' was changed outside"):
        train_step(model, optimizer)


def test_write_through_data_attribute_between_full_comparisons_is_rejected(job):
    model = SmallModel()
    optimizer = make_optimizer(model, job)
    for _ in range(5):
        train_step(model, optimizer)
    for parameter in model.parameters():
        if parameter is not model.rows.weight:
            parameter.data.mul_(0.5)
    with pytest.raises(ValueError, match="was changed outside"):
        train_step(model, optimizer)


def test_nan_gradient_changes_nothing(job):
    model = SmallModel()
    optimizer = make_optimizer(model, job)
    initial_weights = get_weights(model)
    (model.out.bias.sum() + model.rows(IDS).sum() * torch.nan).backward()
    with pytest.raises(ValueError, match=r"'rows'.*NaN"):
        optimizer.step()
    optimizer.pull()
    assert_close(get_weights(model), initial_weights, 0)


def make_stepped_optimizer(parameters):
    optimizer = optim.Adam(parameters := list(parameters))
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("model", "make_torch_optimizer", "message"),
    [
        (nn.Linear(1, 1), lambda p: optim.Adam(p, differentiable=True), "differentiable"),
        (nn.Linear(1, 1), make_stepped_optimizer, "state from earlier steps"),
        (nn.Linear(1, 1), lambda p: optim.SGD([torch.ones(3)]), r"\(3,\) that is not a param"),
        (nn.Linear(1, 1).double(), optim.SGD, "'weight' is torch.float64"),
        (nn.LazyLinear(1), optim.SGD, "'weight' is uninitialised"),
    ],
)
def test_unsupported_optimizer_or_model_is_rejected_with_cause(
    job, model, make_torch_optimizer, message
):
    with pytest.raises((TypeError, ValueError), match=message):
        DistributedOptimizer(make_torch_optimizer(model.parameters()), model, job)


def test_unsupported_operations_after_wrapping_are_rejected(job):
    model = SmallModel()
    wrapped = optim.SGD(model.out.parameters())
    optimizer = DistributedOptimizer(wrapped, model, job)
    with pytest.raises(RuntimeError, match="on its DistributedOptimizer"):
        wrapped.step()
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match="add this group before wrapping"):
        optimizer.add_param_group({"params": model.hidden.parameters(), "momentum": 0.9})
    optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        optimizer.step()
