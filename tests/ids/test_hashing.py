import numpy as np
import pandas as pd
import pytest

from psstrategy.ids import hash_ids


def test_hashes_never_change():
    values = ["", "a", "eight ch", "naïve and longer than a word", 7, -1, None]
    assert hash_ids(values).tolist() == [
        7175312947680778460,
        -7037093981701307264,
        3817747671048592251,
        5162938697634391332,
        835574322648056286,
        -6973876091618235183,
        -6884282663029611473,
    ]
    assert hash_ids(["a", 7], "city").tolist() == [7514594476958747928, 3607707948234780132]


@pytest.mark.parametrize(
    "container",
    [
        np.array,
        tuple,
        pd.Series,
        pd.Categorical,
        lambda strings: np.array(strings, object),
        lambda strings: pd.Series(strings, dtype="string"),
        lambda strings: [string.encode() for string in strings],
        lambda strings: np.array([string.encode() for string in strings]),
    ],
)
def test_string_hash_is_independent_of_container_and_neighbours(container):
    strings = ["a", "", "größe", "x" * 100, "a"]
    assert hash_ids(container(strings)).tolist() == [hash_ids(string).item() for string in strings]


@pytest.mark.parametrize("dtype", [float, object, "Int64", "category"])
def test_nulls_do_not_change_ids_of_integers(dtype):
    assert hash_ids(pd.Series([7, None], dtype=dtype)).tolist() == hash_ids([7, None]).tolist()


def test_frame_keeps_large_integers_next_to_float_column():
    frame = pd.DataFrame({"user": [2**60, 2**60 + 1], "age": [30.0, np.nan], "os": ["a", None]})
    expected = np.stack([hash_ids(frame[name], name) for name in frame], axis=1)
    np.testing.assert_array_equal(hash_ids(frame, frame.columns), expected)
    assert len(np.unique(expected)) == 6


def compute_reference_hash(data):
    """The definition of a string's id, in Python integers."""

    def mix(word):
        word %= 2**64
        for multiplier in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:
            word = (word ^ word >> 33) * multiplier % 2**64
        return word ^ word >> 33

    total, golden_ratio = 0, 0x9E3779B97F4A7C15
    for index in range(len(data) // 8 + 1):
        word = int.from_bytes(data[8 * index : 8 * index + 8], "little")
        total += mix(mix(word) + (index + 1) * golden_ratio)
    return mix(total + len(data) * golden_ratio)


def test_bytes_of_every_length_match_reference_within_and_at_end_of_buffer():
    rng = np.random.default_rng(0)
    values = [rng.bytes(length) for length in rng.permutation(70)]
    expected = [compute_reference_hash(value) for value in values]
    assert hash_ids(values).view(np.uint64).tolist() == expected
    assert [hash_ids(value).view(np.uint64).item() for value in values] == expected


def test_input_is_not_modified():
    values = np.arange(3)
    hash_ids(values, "name")
    assert values.tolist() == [0, 1, 2]


def test_similar_values_and_columns_do_not_collide():
    values = [
        *map(str, range(30_000)),
        *range(30_000),
        *("\0" * length for length in range(20)),
        None,
    ]
    values += ["aaaaaaaabbbbbbbb", "bbbbbbbbaaaaaaaa"]
    ids = np.concatenate([hash_ids(values, column) for column in (None, "a", "b")])
    assert len(np.unique(ids)) == len(ids)


def test_empty_input_keeps_its_shape():
    assert hash_ids([]).shape == (0,)
    assert hash_ids(np.empty((0, 2), str), ["a", "b"]).shape == (0, 2)


@pytest.mark.parametrize(
    ("values", "column", "error", "message"),
    [
        ([0.5], None, ValueError, "buckets"),
        ([2.0**60], None, ValueError, "long ids"),
        ([np.inf], None, ValueError, "whole numbers"),
        ([["a"], ["b", "c"]], None, TypeError, "regular shape"),
        ([["a", "b"]], ["x"], ValueError, "1 names"),
        (["a"], 3, TypeError, "column"),
    ],
)
def test_values_without_a_stable_hash_are_rejected(values, column, error, message):
    with pytest.raises(error, match=message):
        hash_ids(values, column)
