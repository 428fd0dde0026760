import numpy as np
import pytest

from psstrategy import tables
from tests.tables.drivers import sample_normal


@pytest.mark.parametrize("shard_count", [1, 3, 64])
@pytest.mark.parametrize("id_count", [0, 1, 2, 1000, 70_000])
def test_unique_ids_are_ordered_by_shard_and_first_occurrence(id_count, shard_count):
    rng = np.random.default_rng(id_count)
    candidate_ids = np.r_[0, -1, -(2**63), 2**63 - 1, rng.integers(-(2**63), 2**63, id_count)]
    ids = np.frombuffer(rng.choice(candidate_ids, id_count).tobytes(), np.int64)
    unique, inverse, shard_offsets, counts = tables.deduplicate_ids(ids, shard_count)
    expected_ids = np.array(list(dict.fromkeys(ids.tolist())), np.int64)
    shard_indices = tables.compute_shard_indices(expected_ids, shard_count)
    np.testing.assert_array_equal(unique, expected_ids[shard_indices.argsort(kind="stable")])
    np.testing.assert_array_equal(unique[inverse], ids)
    np.testing.assert_array_equal(
        shard_offsets, np.searchsorted(np.sort(shard_indices), range(shard_count + 1))
    )
    np.testing.assert_array_equal(counts, np.bincount(inverse))


@pytest.mark.parametrize("dim", [1, 5, 8, 16, 24, 250])
def test_gather_and_sum_match_numpy_bit_for_bit(dim):
    rng = np.random.default_rng(0)
    rows, inverse = sample_normal(rng, 9, dim), rng.integers(0, 9, 50, np.int32)
    tables.gather_rows(rows, inverse, values := np.empty((5, 10, dim), np.float32))
    np.testing.assert_array_equal(values.reshape(50, dim), rows[inverse])
    expected = np.zeros_like(rows)
    for accumulate in (False, True):
        np.add.at(expected, inverse, values.reshape(50, dim) * np.float32(0.3))
        assert tables.sum_rows(values, inverse, rows, 0.3, accumulate)
        np.testing.assert_array_equal(rows, expected)


def test_sum_rows_reports_overflow():
    values = np.full((2, 1), 3e38, np.float32)
    assert not tables.sum_rows(values, np.int32([0, 0]), np.empty((1, 1), np.float32))


@pytest.mark.parametrize("index", [-1, 2])
def test_out_of_range_index_raises(index):
    rows, single_row = np.zeros((2, 3), np.float32), np.zeros((1, 3), np.float32)
    with pytest.raises(IndexError):
        tables.gather_rows(rows, np.int32([index]), single_row)
    with pytest.raises(IndexError):
        tables.sum_rows(single_row, np.int32([index]), rows)
