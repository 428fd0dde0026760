import numpy as np
import pytest

from psstrategy import optim
from psstrategy.tables import DensePartitioner, DenseSpec, compute_shard_indices

SGD_LAYOUT = optim.SGD().get_state_layout()


@pytest.mark.parametrize("split_method", ["RoundRobin", "HashName"])
@pytest.mark.parametrize(
    "shapes", [[(2**30 + 1,), *[(7,)] * 200], [(), (0, 3), *[(1000,), (10,)] * 400]]
)
def test_slices_cover_each_tensor_and_balance_the_shards(split_method, shapes):
    partitioner, shard_loads = (
        DensePartitioner(4, slice_up=True, split_method=split_method, min_block_size=8192),
        np.zeros(4),
    )
    for i, shape in enumerate(shapes):
        spec = DenseSpec(f"layer{i}.weight", shape, SGD_LAYOUT)
        shard_indices, starts, stops = zip(*partitioner.partition_table(spec), strict=True)
        assert (*starts, spec.size) == (0, *stops)
        assert len(set(shard_indices)) == len(shard_indices)
        shard_loads[list(shard_indices)] += np.subtract(stops, starts)
    assert abs(shard_loads / shard_loads.mean() - 1).max() < 0.2


def test_each_partitioner_option_has_an_effect():
    def partition_table(name="w", **options):
        return DensePartitioner(4, **options).partition_table(DenseSpec(name, (100,), SGD_LAYOUT))

    assert [len(partition_table(min_block_size=size)) for size in (1, 50, 51)] == [4, 2, 1]
    assert len(partition_table(min_block_size=1, slice_up=False)) == 1
    assert {partition_table(name)[0].shard for name in "abcdefgh"} == {0}
    assert len({partition_table(name, split_method="HashName")[0].shard for name in "abcdefgh"}) > 1
    with pytest.raises(ValueError, match="split_method"):
        partition_table(split_method="Random")


@pytest.mark.parametrize("stride", [1, 4, 2**32])
def test_strided_ids_are_distributed_evenly(stride):
    counts = np.bincount(compute_shard_indices(np.arange(20_000) * stride, 4))
    assert abs(counts / 5000 - 1).max() < 0.05
