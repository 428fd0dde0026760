"""The collections equal one PyTorch module per table, which is how TorchRec defines them."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import psstrategy as ps
from psstrategy.torch import (
    DistributedOptimizer,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    KeyedJaggedTensor,
)
from tests.cluster import MODES, train
from tests.support.round_trips import record_round_trips
from tests.torch_layer.embedding.reference import assert_same, wrap

KEYS, ROW_COUNT, SAMPLE_COUNT = ["query", "unused", "clicked", "viewed"], 12, 6
OUTPUT_NAMES = ["viewed", "clicked@items", "query", "clicked@wide"]


def create_configs(pooling="sum", **options):
    create_config = functools.partial(EmbeddingBagConfig, num_embeddings=ROW_COUNT, **options)
    return [
        create_config("items", 3, ["viewed", "clicked"], pooling),
        create_config("query", 16),
        create_config("wide", 37, ["clicked"], pooling),
    ]


def create_features(seed, is_weighted=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(KEYS) * SAMPLE_COUNT,), generator=generator)
    ids = torch.randint(ROW_COUNT, (int(lengths.sum()),), generator=generator)
    weights = torch.randn(len(ids), generator=generator).requires_grad_() if is_weighted else None
    return KeyedJaggedTensor(KEYS, ids, lengths, weights=weights)


class ReferenceBags(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.configs, self.bags = collection.embedding_bag_configs(), nn.ModuleList()
        for config, matrix in zip(self.configs, collection.state_dict().values(), strict=True):
            options = {"mode": config.pooling, "padding_idx": config.padding_idx}
            self.bags.append(nn.EmbeddingBag.from_pretrained(matrix.clone(), False, **options))

    def forward(self, features):
        outputs = []
        for config, bag in zip(self.configs, self.bags, strict=True):
            for feature in map(features.to_dict().get, config.feature_names):
                offsets, weights = feature.offsets()[:-1], feature.weights_or_none()
                outputs.append(bag(feature.values(), offsets, weights))
        return torch.cat(outputs, 1)


def compute_loss(pooled):
    return (pooled.sin() * torch.linspace(-1, 2, pooled.shape[1])).sum()


def assert_same_rows(collection, reference):
    assert_same(*(list(module.state_dict().values()) for module in (collection, reference)))


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(
    ("pooling", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)]
)
@pytest.mark.parametrize("clips_gradient", [False, True])
def test_training_matches_pytorch(shared_job, pooling, is_weighted, padding_idx, clips_gradient):
    collection = EmbeddingBagCollection(
        create_configs(pooling, padding_idx=padding_idx), is_weighted
    )
    optimizer, reference = wrap(collection, shared_job).optimizer, ReferenceBags(collection)
    for module in collection.embedding_bags["query"], reference.bags[1]:
        module.requires_grad_(clips_gradient)
    sides = [
        (collection, optimizer, lambda features: collection(features).values()),
        (reference, torch.optim.SGD(reference.parameters(), 0.25), reference),
    ]
    for seed in range(3):
        results = []
        for module, module_optimizer, pool in sides:
            module_optimizer.zero_grad()
            features = create_features(seed, is_weighted)
            compute_loss(pooled := pool(features)).backward()
            if clips_gradient:
                nn.utils.clip_grad_norm_(module.parameters(), 1)
            module_optimizer.step()
            results.append([pooled, features.weights().grad if is_weighted else None])
        assert_same(*results)
    assert_same_rows(collection, reference)


def test_two_sync_workers_on_two_servers_equal_one_process():
    def script(job):
        collection = EmbeddingBagCollection(create_configs("mean"))
        optimizer = DistributedOptimizer(ps.optim.SGD(lr=0.25), collection, job)
        reference = ReferenceBags(collection)
        reference_optimizer = torch.optim.SGD(reference.parameters(), 0.25)
        job.barrier()
        for seed in 0, 2:
            optimizer.zero_grad()
            reference_optimizer.zero_grad()
            compute_loss(collection(create_features(seed + job.rank)).values()).backward()
            for rank in 0, 1:
                (compute_loss(reference(create_features(seed + rank))) / 2).backward()
            optimizer.step()
            reference_optimizer.step()
        assert_same_rows(collection, reference)

    train(script, workers=2, servers=2)


@pytest.mark.parametrize("mode", MODES)
def test_shared_table_admits_and_evicts_rows_in_each_mode(mode):
    def script(job):
        options = {"init_std": 0, "admit_after": 2, "max_rows": 2}
        collection = EmbeddingBagCollection([EmbeddingBagConfig("t", 1, ["a", "b"], **options)])
        optimizer = DistributedOptimizer(ps.optim.SGD(lr=1), collection, job)
        for ids in [2**64 - 1, 5, 2**64 - 1], [6, 7, 6], [8, 8, 8]:
            optimizer.zero_grad()
            collection(KeyedJaggedTensor(["a", "b"], ids, [2, 1])).values().sum().backward()
            optimizer.step()
            job.barrier()
        state = collection.embedding_bags["t"].state_dict()
        return state["ids"].tolist(), state["rows"].tolist()

    assert train(script, mode) == [([6, 8], [[-2], [-3]])]


def test_output_has_the_names_and_order_of_torchrec(shared_job):
    collection = wrap(EmbeddingBagCollection(create_configs()), shared_job).module
    pooled = collection(create_features(0))
    assert (pooled.keys(), pooled.length_per_key()) == (OUTPUT_NAMES, [3, 3, 16, 37])
    assert_same([pooled["query"], pooled.to_dict()["query"]], [pooled.values()[:, 6:22]] * 2)
    assert next(iter(collection.state_dict())) == "embedding_bags.items.weight"


def test_all_tables_share_one_round_trip_which_a_prefetch_saves(job):
    round_trips = record_round_trips(job)
    collection = EmbeddingBagCollection(create_configs())
    optimizer = wrap(collection, job).optimizer
    round_trips.clear()
    collection(create_features(0)).values().sum().backward()
    optimizer.prefetch(features=(features := create_features(1)))
    optimizer.step()
    pooled = collection(features).values()
    assert round_trips.count("pull rows") == 1
    assert_same(pooled, ReferenceBags(collection)(features))


def test_unpooled_collection_trains_each_features_rows(shared_job):
    collection = EmbeddingCollection(create_configs())
    optimizer, features = wrap(collection, shared_job).optimizer, create_features(1)
    matrix, outputs = collection.state_dict()["embeddings.items.weight"], collection(features)
    assert list(outputs) == OUTPUT_NAMES
    assert_same(outputs["clicked@items"].values(), matrix[features["clicked"].values()])
    assert_same(outputs["clicked@items"].lengths(), features["clicked"].lengths())
    sum(output.values().sum() for output in outputs.values()).backward()
    optimizer.step()
    ids = torch.cat([features[key].values() for key in ("viewed", "clicked")])
    expected = matrix - 0.25 * ids.bincount(minlength=ROW_COUNT)[:, None]
    assert_same(collection.state_dict()["embeddings.items.weight"], expected)


def test_copies_staged_writes_and_tied_tables_are_pooled(shared_job):
    collection = EmbeddingBagCollection(
        [*create_configs(), EmbeddingBagConfig("tied", 16, ["viewed"])]
    )
    collection.embedding_bags["tied"].weight = collection.embedding_bags["query"].weight
    wrap(collection, shared_job)
    collection.embedding_bags["items"].weight.data[[1, 3]] = 5
    features = pickle.loads(pickle.dumps(create_features(2))).to("cpu")
    expected = ReferenceBags(collection)(features)
    for module in collection, copy.deepcopy(collection):
        assert_same(module(features).values(), expected)


def test_inputs_and_gradient_may_be_overwritten_before_the_step(shared_job):
    collection = EmbeddingBagCollection([EmbeddingBagConfig("a", 1, init_std=0)], is_weighted=True)
    optimizer, gradient = wrap(collection, shared_job).optimizer, torch.tensor([[4.0], [8.0]])
    features = KeyedJaggedTensor(["a"], [1, 2], offsets=[0, 1, 2], weights=[1.0, 3.0])
    collection(features).values().backward(gradient)
    for tensor in gradient, features.values(), features.lengths(), features.weights():
        tensor.zero_()
    optimizer.step()
    assert collection.embedding_bags["a"].weight[[1, 2]].tolist() == [[-1], [-6]]


@pytest.mark.parametrize(("lengths", "shape"), [([], (0, 2)), ([0, 0, 0], (3, 2))])
def test_batch_without_ids_gives_zeros(shared_job, lengths, shape):
    collection = EmbeddingBagCollection([EmbeddingBagConfig("a", 2, pooling="mean")])
    optimizer = wrap(collection, shared_job).optimizer
    pooled = collection(KeyedJaggedTensor(["a"], [], lengths)).values()
    pooled.sum().backward()
    optimizer.step()
    assert_same(pooled, torch.zeros(shape))


def test_non_finite_gradient_is_rejected(shared_job):
    collection = EmbeddingBagCollection(create_configs())
    optimizer = wrap(collection, shared_job).optimizer
    (collection(create_features(0))["viewed"].sum() * torch.inf).backward()
    with pytest.raises(ValueError, match=r"items'.*NaN or infinite"):
        optimizer.step()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (torch.ones(2), "must be a KeyedJaggedTensor"),
        (KeyedJaggedTensor(["b"], [1], [1]), "feature 'a' is not among the keys"),
        (KeyedJaggedTensor(["a", "a"], [1], [1, 0]), "keys must be distinct"),
        (KeyedJaggedTensor(["a", "b"], [1], [1]), r"shape \(1,\) and minimum 0 for 2 keys"),
        (KeyedJaggedTensor(["a"], [1], [2, -1]), "minimum -1"),
        (KeyedJaggedTensor(["a"], [1, 2], [1]), r"values has shape \(2,\).* add up to 1"),
        (KeyedJaggedTensor(["a"], [1], [1], weights=[1.0, 2.0]), "weights has shape"),
        (KeyedJaggedTensor(["a"], [1], [1], weights=[1.0]), "is_weighted=True to apply"),
        (KeyedJaggedTensor(["a"], torch.ones(1), [1]), "integer"),
        (KeyedJaggedTensor(["a"], [5], [1]), "out of range for num_embeddings=5"),
    ],
)
def test_invalid_features_are_rejected(shared_job, features, message):
    collection = EmbeddingBagCollection([EmbeddingBagConfig("a", 2, num_embeddings=5)])
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        wrap(collection, shared_job).module(features)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: EmbeddingBagConfig("a.b", 2), "without '.'"),
        (lambda: EmbeddingBagConfig("a", 2, "feature"), "must list distinct names"),
        (lambda: EmbeddingBagConfig("a", 2, pooling="max"), "'sum' or 'mean'"),
        (lambda: EmbeddingBagCollection([]), "non-empty list"),
        (lambda: EmbeddingBagCollection(create_configs() * 2), "two tables are named 'items'"),
        (lambda: EmbeddingBagCollection(create_configs("mean"), True), "needs pooling='sum'"),
        (lambda: EmbeddingBagCollection(create_configs(), True)(create_features(0)), "no weights"),
        (lambda: EmbeddingCollection(create_configs("mean")), "does not pool"),
        (lambda: KeyedJaggedTensor(["a"], [1], offsets=[1, 2]), "must start with 0"),
        (lambda: KeyedJaggedTensor(["a"], [1]), "either lengths or offsets"),
    ],
)
def test_invalid_arguments_are_rejected(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()
