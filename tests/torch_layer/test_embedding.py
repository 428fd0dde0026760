import copy
import io

import numpy as np
import pytest
import torch
from torch import nn, optim

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer, Embedding, EmbeddingBag
from tests.torch_layer.models import (
    IDS,
    SmallModel,
    assert_close,
    compute_loss,
    get_rows,
    get_weights,
    train_step,
)


def make_optimizer(model, job, lr=0.5):
    return DistributedOptimizer(optim.SGD(model.parameters(), lr=lr), model, job)


OFFSETS = torch.tensor([0, 4, 4, 9])


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"mode": "mean"}, (IDS[:9],)),
        ({"mode": "max"}, (IDS[:9],)),
        ({"mode": "mean"}, (IDS[:5].flatten(), OFFSETS)),
        ({"mode": "mean"}, (IDS[:5].flatten().int(), OFFSETS.int())),
        ({"mode": "sum", "include_last_offset": True}, (IDS[:3].flatten(), OFFSETS)),
        ({"mode": "sum"}, (IDS[:5].flatten(), OFFSETS, torch.linspace(-1, 2, 15))),
        ({"mode": "sum"}, (IDS[:0].flatten(), OFFSETS[:1])),
        (None, (IDS[:9],)),
        (None, (IDS[0, 0],)),
    ],
)
def test_modules_match_pytorch(job, options, inputs, padding_idx):
    module_class, reference_class = (
        (EmbeddingBag, nn.EmbeddingBag) if options else (Embedding, nn.Embedding)
    )
    options = {"padding_idx": padding_idx, **(options or {})}
    model = module_class(4, init_std=1.0, **options)
    optimizer = make_optimizer(model, job)
    rows = torch.from_numpy(optimizer.tables["embedding"].pull(np.arange(12)))
    if padding_idx:
        rows[padding_idx] = 0
    reference = reference_class.from_pretrained(rows, freeze=False, **options)
    assert_close(model(*inputs), reference(*inputs))
    for module, module_optimizer in (
        (model, optimizer),
        (reference, optim.SGD(reference.parameters(), lr=0.5)),
    ):
        module(*inputs).sin().sum().backward()
        module_optimizer.step()
    assert_close(model(*inputs), reference(*inputs))
    assert len(optimizer.tables["embedding"]) == len(
        set(inputs[0].flatten().tolist()) - {padding_idx}
    )


def test_only_a_gradient_stores_a_row(job):
    model = SmallModel()
    optimizer = make_optimizer(model, job)
    with torch.no_grad():
        model(IDS + 100)
    with torch.inference_mode():
        model(IDS + 200)
    model.eval()(IDS + 300)
    train_step(model.train(), optimizer, [0])
    assert len(optimizer.tables["rows"]) == len(IDS[0].unique())


def test_any_64_bit_id_has_its_own_row_and_the_input_may_be_reused(job):
    model = Embedding(1, init_std=0)
    optimizer = make_optimizer(model, job, lr=1)
    ids = torch.tensor([2**63 - 1, -(2**63), -1, 2**53 + 1, 2**53])
    input_ids = ids.clone()
    output = model(input_ids)
    input_ids.zero_()
    output.mul_(torch.arange(5.0)[:, None]).sum().backward()
    optimizer.step()
    assert model(ids.view(torch.uint64))[:, 0].tolist() == [0, -1, -2, -3, -4]


@pytest.mark.parametrize("clipped", [False, True])
def test_admission_counts_every_occurrence(job, clipped):
    model = Embedding(1, init_std=0, admit_after=100)
    optimizer = make_optimizer(model, job, lr=1)
    model(torch.tensor([7] * 100 + [8] * 99)).sum().backward()
    if clipped:
        nn.utils.clip_grad_norm_(model.parameters(), 1000)
    optimizer.step()
    assert model(torch.tensor([7, 8])).tolist() == [[-100], [0]]


def test_table_optimizer_overrides_param_groups_and_frozen_or_ungrouped_table_is_unchanged(job):
    model = nn.ModuleDict(
        {
            "own": Embedding(1, ps.optim.SGD(lr=3), init_std=0),
            "ungrouped": Embedding(1, init_std=0),
            "frozen": Embedding(1, init_std=0).requires_grad_(False),
        }
    )
    model["tied"] = Embedding(1)
    model["tied"].weight = model["own"].weight
    wrapped = optim.SGD(model["frozen"].parameters(), lr=1)
    optimizer = DistributedOptimizer(wrapped, model, job)
    for _ in range(2):
        wrapped.zero_grad()
        sum(module(torch.tensor(5)) for module in model.values()).backward()
        optimizer.step()
    assert [module(torch.tensor(5)).item() for module in model.values()] == [-12, 0, 0, -12]


@pytest.mark.parametrize("table_optimizer", [None, ps.optim.SGD(lr=2)])
def test_ungrouped_embedding_may_join_a_later_group(job, table_optimizer):
    model = nn.ModuleList([Embedding(1, table_optimizer, init_std=0), nn.Linear(1, 1)])
    optimizer = DistributedOptimizer(optim.SGD(model[1].parameters(), lr=1), model, job)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 2})
    model[0]([3]).backward()
    optimizer.step()
    assert model[0]([3]).item() == -2


@pytest.mark.parametrize("unscales_explicitly", [False, True])
def test_loss_scaling_reaches_an_ungrouped_embedding_with_its_own_optimizer(
    job, unscales_explicitly
):
    model = nn.ModuleList([Embedding(1, ps.optim.SGD(lr=1), init_std=0), nn.Linear(1, 1)])
    optimizer = DistributedOptimizer(optim.SGD(model[1].named_parameters(), lr=5), model, job)
    scaler = torch.amp.GradScaler("cpu")
    for factor in 1, torch.inf, 2:
        optimizer.zero_grad()
        scaler.scale(model[0]([3]).sum() * factor + model[1].bias.sum()).backward()
        if unscales_explicitly:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert model[0]([3]).item() == -3


def test_gradient_tensor_may_be_reused_between_backward_passes(job):
    model, gradient = Embedding(1, init_std=0), torch.empty(1, 1)
    optimizer = make_optimizer(model, job, lr=1)
    model([0]).backward(gradient.fill_(1))
    model([1]).backward(gradient.fill_(2))
    optimizer.step()
    assert model([0, 1]).tolist() == [[-1], [-2]]


def test_table_is_named_after_its_embedding_even_if_another_module_has_the_weight(job):
    model = nn.ModuleDict({"output": nn.Linear(1, 1, bias=False), "words": Embedding(1)})
    model["output"].weight = model["words"].weight
    assert list(make_optimizer(model, job).tables) == ["words"]


def test_copied_and_pickled_models_keep_their_rows_and_train_nothing(job):
    model = copy.deepcopy(SmallModel())
    model.load_state_dict(SmallModel().state_dict(), assign=True)
    optimizer = make_optimizer(model, job)
    train_step(model, optimizer)
    model_copy, initial_weights = copy.deepcopy(model), get_weights(model)
    torch.save(model, file := io.BytesIO())
    optimizer.zero_grad()
    compute_loss(model_copy, slice(None)).backward()
    optimizer.step()
    assert_close(get_weights(model), initial_weights, 0)
    train_step(model, optimizer)
    for other in model_copy, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_close(get_weights(other), initial_weights, 0)


def test_low_precision_models_keep_float32_weights_on_the_servers(job):
    model = SmallModel().bfloat16()
    optimizer = make_optimizer(model, job, lr=1e-5)
    initial_weights = optimizer.tables["out.bias"].pull()
    train_step(model, optimizer)
    assert get_rows(model.rows).dtype == model.out.bias.dtype == torch.bfloat16
    assert 0 < abs(optimizer.tables["out.bias"].pull() - initial_weights) < 1e-4


def test_compiled_model_matches_eager_model():
    results = []
    for use_compile in False, True:
        with ps.connect() as job:
            model = SmallModel()
            called_model = torch.compile(model, backend="eager") if use_compile else model
            optimizer = make_optimizer(called_model, job)
            for start in range(3):
                train_step(called_model, optimizer, slice(start, start + 8))
            results.append(get_weights(model))
    assert_close(*results)


def test_invalid_arguments_raise_descriptive_errors(job):
    with pytest.raises(ValueError, match="dim"):
        Embedding(0)
    with pytest.raises(ValueError, match="mode"):
        EmbeddingBag(4, mode="median")
    model = Embedding(2)
    with pytest.raises(RuntimeError, match="DistributedOptimizer"):
        model(IDS)
    make_optimizer(model, job)
    with pytest.raises(TypeError, match="ids must be integers"):
        model(IDS.float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_the_cpu():
    results = []
    for device in "cpu", "cuda":
        with ps.connect() as job:
            model = SmallModel(nn.BatchNorm1d(4)).to(device)
            optimizer = make_optimizer(model, job, lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(IDS.to(device)).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            results.append({name: tensor.cpu() for name, tensor in get_weights(model).items()})
    assert_close(*results, 1e-4)
