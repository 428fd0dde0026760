"""The constructor's forms, `from_pretrained`, assignment and tying."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import psstrategy as ps
from psstrategy.torch import Embedding, EmbeddingBag
from tests.torch_layer.embedding.reference import (
    ALL_IDS,
    DIM,
    MATRIX,
    ROW_COUNT,
    Trainee,
    assert_same,
    create_module,
    get_table,
    read_matrix,
    wrap,
)


def assert_trains_like(job, module, reference, ids=(0, 1, 1, 9)):
    trainee = wrap(module, job)
    for member in trainee, Trainee(reference, torch.optim.SGD(reference.parameters(), lr=0.25)):
        member.train_step(ids)
    assert_same(module(ALL_IDS[:, None]), reference(ALL_IDS[:, None]))


@pytest.mark.parametrize(
    ("class_name", "args", "kwargs"),
    [
        ("Embedding", (ROW_COUNT, DIM), {}),
        ("Embedding", (ROW_COUNT, DIM, -1, None, 2.0, True), {}),
        ("Embedding", (np.int64(ROW_COUNT),), {"embedding_dim": DIM, "sparse": True}),
        ("Embedding", (), {"num_embeddings": ROW_COUNT, "embedding_dim": DIM, "padding_idx": 0}),
        ("Embedding", (ROW_COUNT, DIM), {"_weight": MATRIX, "padding_idx": 1, "device": "cpu"}),
        ("EmbeddingBag", (ROW_COUNT, DIM), {"padding_idx": 1, "dtype": torch.float32}),
        ("EmbeddingBag", (ROW_COUNT, DIM, None, 2.0, False, "sum"), {}),
    ],
)
def test_pytorch_constructor_forms_train_as_in_pytorch(shared_job, class_name, args, kwargs):
    module = getattr(ps.torch, class_name)(*args, **kwargs)
    reference = getattr(nn, class_name)(*args, **copy.deepcopy(kwargs))
    assert_same(read_matrix(module) == 0, read_matrix(reference) == 0)
    reference.load_state_dict(module.state_dict())
    assert (module.padding_idx, module.weight.shape) == (reference.padding_idx, (ROW_COUNT, DIM))
    assert_trains_like(shared_job, module, reference)


def test_unbounded_constructor_forms_agree():
    optimizer = ps.optim.SGD()
    for module in (
        Embedding(DIM, optimizer, 0.5, 7),
        Embedding(dim=DIM, optimizer=optimizer, init_std=0.5, seed=7),
        EmbeddingBag(embedding_dim=DIM, optimizer=optimizer, init_std=0.5, seed=7),
    ):
        assert (module.num_embeddings, module.embedding_dim) == (None, DIM)
        assert (module.optimizer, module.initializer.scale) == (optimizer, 0.5)
        assert module.table_options["seed"] == 7


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Embedding(), "call Embedding"),
        (lambda: Embedding(4, dim=4), "multiple values for embedding_dim"),
        (lambda: Embedding(10, 0.1), "dim must be an integer"),
        (lambda: Embedding(0, 4), "num_embeddings"),
        (lambda: Embedding(4, torch.optim.SGD), "come from psstrategy.optim"),
        (lambda: Embedding(4, size=3), "unexpected keyword argument 'size'"),
        (lambda: Embedding(10, 4, padding_idx=10), "within num_embeddings=10"),
        (lambda: Embedding(10, 4, max_norm=1), "renorm"),
        (lambda: setattr(Embedding(4), "max_norm", 1), "renorm"),
        (lambda: EmbeddingBag(4, scale_grad_by_freq=True), "pool its output"),
        (lambda: Embedding(4, init_std=1, initializer=ps.Initializer.uniform()), "not both"),
        (lambda: Embedding.from_pretrained(MATRIX[0]), "must be a matrix"),
        (lambda: Embedding.from_pretrained(MATRIX / 0), "NaN or infinite"),
        (lambda: Embedding.from_pretrained(MATRIX, [1, 2]), "values has 10 rows"),
        (lambda: Embedding.from_pretrained(MATRIX[:3], [5, 1, 5]), "id 5 occurs more than once"),
        (lambda: Embedding.from_pretrained(MATRIX, False, 0), "as keywords"),
    ],
)
def test_invalid_arguments_are_rejected(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()


@pytest.mark.parametrize("invalid_id", [-1, ROW_COUNT])
def test_bounded_table_rejects_an_id_out_of_range(invalid_id):
    with pytest.raises(IndexError, match=f"id {invalid_id} is out of range for num_embeddings=10"):
        create_module("bounded")(torch.tensor([0, invalid_id]))


@pytest.mark.parametrize("class_name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("padding_idx", [None, 1, -1])
def test_from_pretrained_trains_as_in_pytorch(shared_job, class_name, padding_idx):
    module, reference = (
        getattr(package, class_name).from_pretrained(MATRIX.clone(), False, padding_idx=padding_idx)
        for package in (ps.torch, nn)
    )
    assert_same(module(ALL_IDS[None]), reference(ALL_IDS[None]))
    assert_trains_like(shared_job, module, reference)


def test_from_pretrained_is_frozen_and_takes_any_ids(shared_job):
    values, ids = MATRIX[:3].double().numpy(), np.array([2**64 - 1, 5, 2**53 + 1], np.uint64)
    module = Embedding.from_pretrained(values, ids, init_std=0)
    values[...] = 0
    trainee = wrap(module, shared_job)
    assert not module(ids).requires_grad
    assert_same(module(np.append(ids, np.uint64(6))), torch.cat([MATRIX[:3], torch.zeros(1, DIM)]))
    assert len(get_table(trainee)) == 3


def test_assigned_parameter_sets_the_rows_and_requires_grad(shared_job, form):
    module, reference = create_module(form), nn.Embedding(ROW_COUNT, DIM)
    module.weight = nn.Parameter(MATRIX.clone(), requires_grad=False)
    assert not module.weight.requires_grad
    module.weight, reference.weight = nn.Parameter(MATRIX * 2), nn.Parameter(MATRIX * 2)
    assert_trains_like(shared_job, module, reference)
    with pytest.raises(RuntimeError, match="assign it before"):
        module.weight = nn.Parameter(MATRIX.clone())


@pytest.mark.parametrize("is_output_first", [False, True])
def test_output_layer_tied_to_a_bounded_table_trains_as_in_pytorch(shared_job, is_output_first):
    class LanguageModel(nn.Module):
        def __init__(self, embedding):
            super().__init__()
            modules = [("embedding", embedding), ("output", nn.Linear(DIM, ROW_COUNT, bias=False))]
            for name, module in reversed(modules) if is_output_first else modules:
                self.add_module(name, module)
            self.output.weight = embedding.weight

        def forward(self, ids):
            return self.output(self.embedding(ids)).softmax(-1)[..., :DIM]

    model = LanguageModel(create_module("bounded", padding_idx=0)).to("cpu").float()
    reference = LanguageModel(nn.Embedding(ROW_COUNT, DIM, padding_idx=0))
    reference.load_state_dict(model.state_dict())
    assert_trains_like(shared_job, model, reference)
    assert read_matrix(model.embedding)[0].all()


def test_ties_that_would_be_copies_are_rejected(shared_job, form):
    first, second, linear = create_module(form), create_module(form), nn.Linear(DIM, ROW_COUNT)
    with pytest.raises(RuntimeError, match=r"second\.weight = first\.weight"):
        second.weight.data = first.weight.data
    first.weight = linear.weight
    with pytest.raises(ValueError, match=r"other\.weight = embedding\.weight"):
        wrap(nn.ModuleList([first, linear]), shared_job)
    with pytest.raises(RuntimeError, match=r"second\.weight = first\.weight"):
        nn.Parameter(second.weight)
    linear.weight = nn.Parameter(second.weight.data, requires_grad=False)
    with pytest.raises(TypeError, match=r"'.*1\.weight' aliases or copies"):
        wrap(nn.ModuleList([second, linear]), shared_job)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda module: parametrize.register_parametrization(module, "weight", nn.Identity()),
        lambda module: parametrize.register_parametrization(module, "weight", nn.Tanh()),
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
        lambda module: prune.identity(module, "weight"),
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_reparametrization_is_rejected(form, reparametrize):
    with pytest.raises(RuntimeError, match=r"Embedding's output|iter_rows"):
        reparametrize(create_module(form))


def test_subclass_keeps_its_own_initializer_and_parameters(shared_job):
    class ScaledEmbedding(Embedding):
        def __init__(self):
            super().__init__(DIM)
            self.scale = nn.Parameter(torch.tensor(2.0))

        def reset_parameters(self):
            nn.init.ones_(self.weight)

        def forward(self, ids):
            return super().forward(ids) * self.scale

    saved, module = ScaledEmbedding(), ScaledEmbedding().half().float()
    saved.scale.data.fill_(3)
    module.load_state_dict(saved.state_dict())
    wrap(module, shared_job)
    assert module([5]).tolist() == [[3] * DIM]
