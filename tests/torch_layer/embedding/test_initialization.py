"""Initializers give the distribution that they give on `nn.Embedding`, or raise."""

import math

import pytest
import torch
from torch import nn

import psstrategy as ps
from psstrategy.torch import Embedding, EmbeddingBag
from tests.torch_layer.embedding.reference import assert_same, get_table, wrap

LARGE_ROW_COUNT, WIDE_DIM = 4000, 8
IDS = torch.arange(LARGE_ROW_COUNT)


def sample_truncated_normal_by_inversion(weight, std=0.5, bound=0.6):
    limit = math.erf(bound / std / math.sqrt(2))
    weight.data.uniform_(-limit, limit).erfinv_().mul_(std * math.sqrt(2)).add_(0.0)
    weight.data.clamp_(min=-bound, max=bound)


INITIALIZERS = {
    "normal_": lambda weight: nn.init.normal_(weight, std=3),
    "shifted normal_": lambda weight: weight.data.normal_(2, 0.5),
    "scaled normal_": lambda weight: weight.data.normal_().mul_(0.1),
    "uniform_": lambda weight: nn.init.uniform_(weight, 2, 3),
    "data.uniform_": lambda weight: weight.data.uniform_(-0.1, to=0.1),
    "constant_": lambda weight: nn.init.constant_(weight, 0.5),
    "zeros_": nn.init.zeros_,
    "ones_": nn.init.ones_,
    "trunc_normal_": nn.init.trunc_normal_,
    "wide trunc_normal_": lambda weight: nn.init.trunc_normal_(weight, std=0.02),
    "shifted trunc_normal_": lambda weight: nn.init.trunc_normal_(weight, 1, 2, 0, 5),
    "inversion": sample_truncated_normal_by_inversion,
    "kaiming_uniform_": lambda weight: nn.init.kaiming_uniform_(weight, a=math.sqrt(5)),
    "kaiming_normal_": nn.init.kaiming_normal_,
    "randn_like": lambda weight: setattr(weight, "data", torch.randn_like(weight) * 0.2),
}
INITIALIZERS_WITH_ROW_COUNT = {
    "xavier_uniform_": nn.init.xavier_uniform_,
    "xavier_normal_": nn.init.xavier_normal_,
    "kaiming_uniform_ by fan_out": lambda weight: nn.init.kaiming_uniform_(weight, mode="fan_out"),
    "kaiming_normal_ by fan_out": lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"),
    "orthogonal_": nn.init.orthogonal_,
    "sparse_": lambda weight: nn.init.sparse_(weight, 0.5),
    "narrow trunc_normal_": lambda weight: nn.init.trunc_normal_(weight, a=1, b=2),
    "by shape": lambda weight: weight.data.normal_(0, 1 / math.sqrt(weight.shape[0])),
    "matrix of its shape": lambda weight: weight.data.copy_(torch.randn(weight.shape)),
}


def assert_same_distribution(actual, expected):
    probabilities = torch.tensor([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    quantiles = [values.detach().quantile(probabilities) for values in (actual, expected)]
    torch.testing.assert_close(*quantiles, rtol=0, atol=0.12 * expected.std().item())


@pytest.mark.parametrize("name", INITIALIZERS | INITIALIZERS_WITH_ROW_COUNT)
def test_initializer_gives_the_distribution_of_pytorch(shared_job, form, name):
    torch.manual_seed(0)
    initialize = (INITIALIZERS | INITIALIZERS_WITH_ROW_COUNT)[name]
    module = Embedding(WIDE_DIM) if form == "unbounded" else Embedding(LARGE_ROW_COUNT, WIDE_DIM)
    if form == "unbounded" and name in INITIALIZERS_WITH_ROW_COUNT:
        with pytest.raises(RuntimeError, match="init_std"):
            initialize(module.weight)
        return
    reference = nn.Embedding(LARGE_ROW_COUNT, WIDE_DIM)
    initialize(module.weight)
    initialize(reference.weight)
    trainee = wrap(module, shared_job)
    assert_same_distribution(module(IDS), reference.weight)
    assert form == "bounded" or not len(get_table(trainee))


def test_pytorch_form_is_standard_normal_and_stores_no_rows(shared_job):
    module = Embedding(10**12, WIDE_DIM)
    trainee = wrap(module, shared_job, torch.optim.Adagrad)
    assert 0.97 < module(IDS).std() < 1.03
    nn.init.xavier_uniform_(Embedding(10**12, WIDE_DIM).weight)
    assert not len(get_table(trainee))


def test_initializer_keyword_is_also_used_by_reset_parameters(shared_job):
    module = Embedding(WIDE_DIM, initializer=ps.Initializer.uniform(2, 3), padding_idx=0)
    module.weight.data.fill_(9)
    module.reset_parameters()
    wrap(module, shared_job)
    assert not module(IDS[0]).any()
    assert_same_distribution(module(IDS[1:]), 2 + torch.rand(len(IDS), WIDE_DIM))


@pytest.mark.parametrize("zeroes_padding", [False, True])
def test_apply_finds_the_module_and_treats_padding_as_pytorch_does(
    shared_job, form, zeroes_padding
):
    def initialize(module):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.weight.data.uniform_(2, 3)
            if zeroes_padding:
                module.weight[module.padding_idx].data.zero_()

    sizes = (WIDE_DIM,) if form == "unbounded" else (LARGE_ROW_COUNT, WIDE_DIM)
    model = nn.ModuleList([Embedding(*sizes, padding_idx=1), EmbeddingBag(*sizes, padding_idx=1)])
    trainee = wrap(model.apply(initialize), shared_job)
    rows = model[0](IDS[:3])
    assert (rows >= 2).all(dim=1).tolist() == [True, not zeroes_padding, True]
    assert model[1](IDS[None, :3]).min() >= 2
    rows.sum().backward()
    trainee.optimizer.step()
    assert_same(model[0](IDS[:3]) - rows, torch.tensor([[-0.25], [0], [-0.25]]).expand_as(rows))


def test_random_initializer_after_wrapping_is_rejected_unless_bounded(shared_job, form):
    module = Embedding(WIDE_DIM) if form == "unbounded" else Embedding(LARGE_ROW_COUNT, WIDE_DIM)
    trainee = wrap(module, shared_job)
    trainee.optimizer.step()
    if form == "unbounded":
        for initialize in module.reset_parameters, module.weight.data.uniform_:
            with pytest.raises(RuntimeError, match="before creating the DistributedOptimizer"):
                initialize()
    else:
        nn.init.uniform_(module.weight, 2, 3)
        trainee.optimizer.step()
        assert get_table(trainee).pull(IDS).min() >= 2
