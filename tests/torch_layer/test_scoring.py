"""`attach_reader`, `convert_to_native` and narrow exports give the trainer's scores."""

import copy
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.serving import ModelReader, connect_reader
from psstrategy.tables import SparseShard, SparseSpec
from psstrategy.torch import (
    DistributedOptimizer,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    KeyedJaggedTensor,
    attach_reader,
    convert_to_native,
    load_export,
    pin_version,
)
from psstrategy.torch.scoring.initializer import InitialRowGenerator
from tests.serving.support import TOKEN, ReaderServers
from tests.support.polling import wait_until

TRAINING_IDS = torch.tensor([[1, 2, 0], [3, 1, 2**40], [5, 0, 0], [-7, 2, 9]])
SCORING_IDS = torch.tensor([[1, 0, 77], [2**63 - 1, -(2**63), 3], [0, 0, 0]])


class ClickModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = Embedding(4, init_std=0.5, padding_idx=0)
        self.history = EmbeddingBag(4, mode="mean", init_std=0.5, padding_idx=0)
        self.hours, self.days = Embedding(24, 4), EmbeddingBag(7, 4, mode="max")
        self.head = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    def forward(self, ids):
        features = self.users(ids).sum(1) + self.history(ids) + self.hours(ids[:, 0] % 24)
        return self.head(features + self.days(ids % 7))


class Trainer:
    def __init__(self, job):
        torch.manual_seed(0)
        self.job, self.model = job, ClickModel()
        adagrad = torch.optim.Adagrad(self.model.parameters(), lr=0.3)
        self._optimizer = DistributedOptimizer(adagrad, self.model, job)

    def train_and_save(self):
        """Return the scores of the saved model."""
        self._optimizer.zero_grad()
        (self.model.train()(TRAINING_IDS) - 1).pow(2).mean().backward()
        self._optimizer.step()
        self.job.save()
        return self.model.eval()(SCORING_IDS).detach()


@pytest.fixture
def trainer(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        yield Trainer(job)


@pytest.mark.parametrize("is_remote", [False, True])
def test_attached_model_follows_the_reader(trainer, tmp_path, is_remote):
    first_scores = trainer.train_and_save()
    with ReaderServers([tmp_path] * 2 if is_remote else []) as servers:
        reader = (
            connect_reader(servers.addresses, token=TOKEN) if is_remote else ModelReader(tmp_path)
        )
        model = attach_reader(ClickModel(), servers.enter_context(reader))
        assert model(SCORING_IDS).equal(first_scores)
        with pin_version(model) as version:
            second_scores = trainer.train_and_save()
            wait_until(reader.refresh)
            assert version.step == 1 and model(SCORING_IDS).equal(first_scores)
        assert model.users(SCORING_IDS).equal(trainer.model.users(SCORING_IDS))
        assert model(SCORING_IDS).equal(second_scores)
        if is_remote:
            with pytest.raises(ps.JobError, match="use a ModelReader or an export"):
                model.state_dict()
            return
        copies = [copy.deepcopy(model), convert_to_native(model)]
        trainer.train_and_save()
        reader.refresh()
        for model_copy in copies:
            torch.testing.assert_close(model_copy(SCORING_IDS), second_scores)


def test_concurrent_calls_each_use_one_version(trainer, tmp_path):
    expected_scores, is_finished, results = [trainer.train_and_save()], threading.Event(), []
    reader = ModelReader(tmp_path)
    model = attach_reader(ClickModel(), reader)

    def score_until_finished():
        while not is_finished.is_set():
            results.append(model(SCORING_IDS))

    threads = [threading.Thread(target=score_until_finished) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(5):
            expected_scores.append(trainer.train_and_save())
            reader.refresh()
        wait_until(lambda: results[-1].equal(expected_scores[-1]))
    finally:
        is_finished.set()
    for thread in threads:
        thread.join()
    assert all(any(map(result.equal, expected_scores)) for result in results)


def test_idle_model_keeps_no_version(trainer, tmp_path):
    trainer.train_and_save()
    reader = ModelReader(tmp_path)
    model, version_reference = (
        attach_reader(ClickModel(), reader),
        weakref.ref(reader.get_version()),
    )
    model(SCORING_IDS)
    scores = trainer.train_and_save()
    reader.refresh()
    assert version_reference() is None
    with pytest.raises(RuntimeError, match="pin_version"):
        model.state_dict()
    torch.testing.assert_close(convert_to_native(model)(SCORING_IDS), scores)


def test_thread_for_which_a_call_waits_uses_that_calls_version(trainer, tmp_path):
    first_scores, reader = trainer.train_and_save(), ModelReader(tmp_path)
    model = attach_reader(ClickModel(), reader)
    with ThreadPoolExecutor(1) as executor, pin_version(model):
        second_scores = trainer.train_and_save()
        reader.refresh()
        assert executor.submit(model, SCORING_IDS).result(60).equal(first_scores)
    assert model(SCORING_IDS).equal(second_scores)


def test_attaching_names_a_mismatch_and_can_ignore_other_tables(trainer, tmp_path):
    trainer.train_and_save()
    reader, tower = ModelReader(tmp_path), ClickModel()
    del tower.head, tower.history
    with pytest.raises(ps.MismatchError, match=r"which this model lacks.*strict=False"):
        attach_reader(tower, reader)
    with pytest.raises(ps.MismatchError, match="is being trained"):
        attach_reader(trainer.model, reader)
    expected = trainer.model.users(SCORING_IDS)
    assert attach_reader(tower, reader, strict=False).users(SCORING_IDS).equal(expected)
    tower = torch.nn.ModuleDict({"users": Embedding(4, padding_idx=0)})
    load_export(tower, export_checkpoint(tmp_path).path, strict=False)
    assert tower.users(SCORING_IDS).equal(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.005), ("int8", 0.05)])
def test_narrow_export_scores_like_the_trainer(trainer, tmp_path, dtype, tolerance):
    scores = trainer.train_and_save()
    model = load_export(ClickModel(), export_checkpoint(tmp_path, dtype=dtype).path)
    torch.testing.assert_close(model(SCORING_IDS), scores, atol=tolerance, rtol=0)
    torch.testing.assert_close(convert_to_native(model)(SCORING_IDS), model(SCORING_IDS))


def test_native_model_exports_with_any_batch_size(trainer):
    scores = trainer.train_and_save()
    native = convert_to_native(trainer.model)
    assert not trainer.model(SCORING_IDS).equal(trainer.train_and_save())
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(
        torch.export.export(native, (TRAINING_IDS,), dynamic_shapes=shapes), file := io.BytesIO()
    )
    torch.testing.assert_close(torch.export.load(file).module()(SCORING_IDS), scores)


@pytest.mark.parametrize(
    "initializer",
    [
        ps.Initializer.normal(0, 1),
        ps.Initializer.uniform(-1, 3),
        ps.Initializer.truncated_normal(1, 2, 0, 2),
        ps.Initializer.constant(2),
    ],
)
def test_initial_rows_in_pytorch_equal_the_kernels(initializer):
    spec = SparseSpec("rows", 19, ps.optim.SGD().get_state_layout(), initializer=initializer)
    ids = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 5000)
    SparseShard(spec).lookup(ids, expected := np.empty((len(ids), spec.dim), np.float32))
    rows = InitialRowGenerator(spec.resolve_initializer(), spec.dim)(torch.from_numpy(ids))
    np.testing.assert_allclose(rows, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 0])
def test_native_bag_equals_the_original(mode, padding_idx):
    bag = EmbeddingBag(3, mode=mode, init_std=1, padding_idx=padding_idx)
    arguments = [torch.tensor([4, 0, 9, 0, 5]), torch.tensor([0, 3, 3, 4])]
    arguments += [torch.arange(5.0)] if mode == "sum" else []
    with ps.connect() as job:
        DistributedOptimizer(ps.optim.SGD(), bag, job)
        torch.testing.assert_close(convert_to_native(bag)(*arguments), bag(*arguments))


class CollectionModel(torch.nn.Module):
    def __init__(self, is_weighted):
        super().__init__()
        pooling = "sum" if is_weighted else "mean"
        tables = [
            EmbeddingBagConfig("items", 3, ["a", "b"], pooling, init_std=1, padding_idx=0),
            EmbeddingBagConfig("hours", 2, ["b"], init_std=1, num_embeddings=24),
        ]
        self.bags = EmbeddingBagCollection(tables, is_weighted)
        self.sequences = EmbeddingCollection([EmbeddingBagConfig("a", 2, init_std=1)])

    def forward(self, features):
        return self.bags(features).values(), self.sequences(features)["a"].values()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_collections_attach_and_export(tmp_path, is_weighted):
    def make_features(values, lengths):
        return KeyedJaggedTensor(["b", "a"], values, lengths, weights=torch.arange(6.0))

    first = make_features([1, 0, 2, 2**40, 0, 7], [2, 1, 3, 0])
    second = make_features([3, 0, 2, 5, 7, 7], [0, 1, 2, 3])
    model = CollectionModel(is_weighted)
    with ps.connect(checkpoint_dir=tmp_path) as job:
        optimizer = DistributedOptimizer(ps.optim.SGD(lr=1), model, job)
        sum(output.sum() for output in model(first)).backward()
        optimizer.step()
        job.save()
        expected = model(second)
    attached = attach_reader(CollectionModel(is_weighted), ModelReader(tmp_path))
    torch.testing.assert_close(attached(second), expected)
    program = torch.export.export(convert_to_native(attached), (first,))
    torch.testing.assert_close(program.module()(second), expected)
