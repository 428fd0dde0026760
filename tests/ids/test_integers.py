import numpy as np
import pandas as pd
import pytest

from psstrategy.ids import as_ids


@pytest.mark.parametrize(
    ("raw_ids", "expected"),
    [
        (np.int8([[1, -2]]), [[1, -2]]),
        (np.uint64([2**64 - 1, 2**63]), [-1, -(2**63)]),
        (np.array([3], ">i8"), [3]),
        ([-1, 2**64 - 2, 2**53 + 1], [-1, -2, 2**53 + 1]),
        (np.array([1, 2], object), [1, 2]),
        (pd.Series([1, 2], dtype="Int64"), [1, 2]),
        (range(2), [0, 1]),
        ([[], []], [[], []]),
        (7, 7),
    ],
)
def test_integers_of_any_type_become_int64(raw_ids, expected):
    ids = as_ids(raw_ids)
    assert (ids.dtype, ids.tolist()) == (np.int64, expected)


def test_int64_arrays_are_not_copied():
    ids = np.arange(3)
    assert as_ids(ids) is ids


@pytest.mark.parametrize(
    "raw_ids", [[1.0], np.ones(2), [True], np.ones(2, bool), ["a"], [1, None], [True, 2]]
)
def test_error_for_non_integers_suggests_hash_ids(raw_ids):
    with pytest.raises(TypeError, match="hash_ids"):
        as_ids(raw_ids)


def test_id_over_64_bits_is_rejected():
    with pytest.raises(ValueError, match="64 bits"):
        as_ids([2**64])
