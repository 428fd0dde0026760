"""From the same rows and TorchRec's own inputs, the collections train as TorchRec's do."""

import pytest
import torch

from psstrategy.torch import EmbeddingBagCollection, EmbeddingCollection
from tests.torch_layer.embedding.reference import assert_same, wrap
from tests.torch_layer.embedding.test_collections import (
    ROW_COUNT,
    compute_loss,
    create_configs,
    create_features,
)

torchrec = pytest.importorskip("torchrec", reason="benchmarks/README.md says how to install it")


def assert_same_training(job, collection, reference, is_weighted, read_outputs):
    collection.load_state_dict(reference.state_dict())
    optimizers = {
        collection: wrap(collection, job).optimizer,
        reference: torch.optim.SGD(reference.parameters(), 0.25),
    }
    for seed in range(3):
        batch, results = create_features(seed, is_weighted), []
        features = torchrec.KeyedJaggedTensor(
            batch.keys(), batch.values(), batch.weights_or_none(), batch.lengths()
        )
        for module, optimizer in optimizers.items():
            optimizer.zero_grad()
            results.append(outputs := read_outputs(module(features)))
            sum(map(compute_loss, outputs.values())).backward()
            optimizer.step()
        assert list(results[0]) == list(results[1])
        assert_same(*results)
    assert_same(collection.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("pooling", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)]
)
def test_pooled_collection_matches_torchrec(shared_job, pooling, is_weighted):
    configs = create_configs(pooling)
    configs[0].name = "products"  # TorchRec rejects "items".
    torchrec_configs = [
        torchrec.EmbeddingBagConfig(
            ROW_COUNT,
            config.embedding_dim,
            config.name,
            feature_names=config.feature_names,
            pooling=torchrec.PoolingType(config.pooling.upper()),
        )
        for config in configs
    ]
    collection = EmbeddingBagCollection(configs, is_weighted)
    reference = torchrec.EmbeddingBagCollection(torchrec_configs, is_weighted)
    assert_same_training(shared_job, collection, reference, is_weighted, lambda out: out.to_dict())


def test_unpooled_collection_matches_torchrec(shared_job):
    configs, torchrec_configs = create_configs(), []
    configs[0].name = "products"
    for config in configs:
        config.embedding_dim = 4  # TorchRec needs equal widths here.
        torchrec_configs.append(
            torchrec.EmbeddingConfig(ROW_COUNT, 4, config.name, feature_names=config.feature_names)
        )
    modules = EmbeddingCollection(configs), torchrec.EmbeddingCollection(torchrec_configs)
    assert_same_training(
        shared_job, *modules, False, lambda out: {key: out[key].values() for key in out}
    )
