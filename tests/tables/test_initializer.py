import json
import statistics
import zlib

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.tables import (
    Initializer,
    SparseShard,
    SparseSpec,
    derive_stream_key,
    spec_from_record,
)

LAYOUT = ps.optim.SGD().get_state_layout()
IDS = np.arange(-50_000, 50_000)
NORMAL = statistics.NormalDist()


def make_spec(name="items", dim=19, **options):
    return SparseSpec(name, dim, LAYOUT, **options)


def read_rows(shard, ids=IDS):
    rows = np.empty((len(ids), shard.spec.dim), np.float32)
    shard.lookup(ids, rows)
    return rows


def make_truncated_quantile(mean, std, low, high):
    start, stop = NORMAL.cdf((low - mean) / std), NORMAL.cdf((high - mean) / std)
    return lambda p: mean + std * NORMAL.inv_cdf(start + p * (stop - start))


@pytest.mark.parametrize(
    ("init_std", "checksum"), [(0.01, 2906553270), (3.0, 3607250120), (0.0, 3958179832)]
)
def test_init_std_gives_the_bits_of_release_0_1_0(init_std, checksum):
    spec = make_spec(f"t{init_std}", init_std=init_std, seed=7)
    assert zlib.crc32(read_rows(SparseShard(spec)).tobytes()) == checksum


@pytest.mark.parametrize(
    ("initializer", "quantile", "bounds"),
    [
        (Initializer.normal(5, 2), lambda p: 5 + 2 * NORMAL.inv_cdf(p), (-7, 17)),
        (Initializer.uniform(2, 3), lambda p: 2 + p, (2, 3)),
        (Initializer.constant(-1.5), lambda p: -1.5, (-1.5, -1.5)),
        *(
            (Initializer.truncated_normal(*args), make_truncated_quantile(*args), args[2:])
            for args in [(0, 1, -2, 2), (1, 2, 4, 5), (0, 1, 3, np.inf), (0, 1, -np.inf, 0)]
        ),
    ],
)
def test_rows_have_the_distribution_before_and_after_they_are_stored(initializer, quantile, bounds):
    shard = SparseShard(make_spec(initializer=initializer))
    rows, probabilities = read_rows(shard), [0.001, 0.1, 0.3, 0.5, 0.7, 0.9, 0.999]
    expected = [quantile(probability) for probability in probabilities]
    np.testing.assert_allclose(np.quantile(rows, probabilities), expected, rtol=0.004, atol=0.03)
    assert bounds[0] <= rows.min() and rows.max() <= bounds[1]
    shard.add_deltas(IDS, np.zeros_like(rows))
    assert np.array_equal(read_rows(shard), rows)


def test_stream_key_reproduces_the_rows_of_another_table():
    initializer = make_spec("items", seed=3).resolve_initializer()
    copy = SparseShard(make_spec("copy", initializer=initializer))
    assert np.array_equal(read_rows(copy), read_rows(SparseShard(make_spec("items", seed=3))))


@pytest.mark.parametrize(
    ("initializer", "init_std"),
    [
        (Initializer.normal(std=2), 2),
        (Initializer.uniform(0, 0), 0),
        (Initializer.truncated_normal(0, 0.02, -2, 2), 0.02),
        (Initializer("normal", 0, 2, stream_key=derive_stream_key(0, "items")), 2),
    ],
)
def test_zero_mean_normal_keeps_the_record_of_format_version_1(initializer, init_std):
    spec = make_spec(initializer=initializer)
    assert spec == make_spec(init_std=init_std)
    assert "initializer" not in spec.to_record()


def test_other_initializers_survive_a_record_and_are_compared():
    spec = make_spec(initializer=Initializer.truncated_normal(0.1, 0.3, -np.inf, 0.5))
    assert len(spec.to_record()) == 1 + len(vars(spec)), "a field has no record key"
    assert spec_from_record(json.loads(json.dumps(spec.to_record()))) == spec
    assert spec.list_differences(make_spec())[0].startswith("initializer is ")


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Initializer.normal(std=-1), "std must not be negative"),
        (lambda: Initializer.constant(np.nan), "value must be finite"),
        (lambda: Initializer.uniform(1, 0), "low=1.0 exceeds high=0.0"),
        (lambda: Initializer.uniform("0"), "low must be a number"),
        (lambda: Initializer.truncated_normal(0, 1, 5, 6), "keep a probability of 3e-07"),
        (lambda: Initializer.from_record({"distribution": "gamma"}), "invalid keys"),
        (lambda: make_spec(initializer="uniform"), "must be a psstrategy.Initializer"),
        (lambda: make_spec(init_std=1, initializer=Initializer.uniform()), "not both"),
    ],
)
def test_invalid_initializer_is_rejected(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()
