import numpy as np
import pandas as pd
import pytest

import psstrategy as ps
from psstrategy.ids import as_ids, hash_ids
from tests.ids.containers import pa, pl, torch

ROWS = [["a", "b"], [], None, ["c", None, "a"], []]
LIST_TYPE = pa.list_(pa.string())


def make_list_with_values_under_null():
    values = pa.array(["a", "b", "hidden", "c", None, "a"])
    is_null = pa.array([row is None for row in ROWS])
    return pa.ListArray.from_arrays([0, 2, 2, 3, 6, 6], values, mask=is_null)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(ROWS),
        pa.array([["padding"], *ROWS, ["padding"]])[1:-1],
        pa.chunked_array([ROWS[:1], [], ROWS[1:]], LIST_TYPE),
        pa.array(ROWS, pa.large_list(pa.string_view())),
        pa.array(ROWS, pa.list_view(pa.large_string())),
        pa.array(ROWS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        make_list_with_values_under_null(),
        pl.Series(ROWS),
        pl.Series(ROWS, dtype=pl.List(pl.Categorical)),
        pd.Series(ROWS, dtype=pd.ArrowDtype(LIST_TYPE)),
    ],
)
def test_list_column_gives_values_and_offsets(column):
    values, offsets = hash_ids(column, "tags")
    assert values.tolist() == hash_ids(["a", "b", "c", None, "a"], "tags").tolist()
    assert (offsets.dtype, offsets.tolist()) == (np.int64, [0, 2, 2, 2, 5])


@pytest.mark.parametrize("rows", [[], [None], [[], []]])
def test_list_column_without_values_keeps_its_rows(rows):
    for column in pa.array(rows, LIST_TYPE), pa.chunked_array([[row] for row in rows], LIST_TYPE):
        values, offsets = hash_ids(column, "tags")
        assert (values.tolist(), offsets.tolist()) == ([], [0] * len(rows))


def test_fixed_size_list_column_gives_matrix():
    rows = [[2**62 + 1, None], None, [3, 4]]
    expected = hash_ids([rows[0], [None, None], rows[2]], ["x", "y"])
    sliced = pa.array([[0, 0], *rows], pa.list_(pa.int64(), 2))[1:]
    for column in sliced, pl.Series(rows, dtype=pl.Array(pl.Int64, 2)):
        np.testing.assert_array_equal(hash_ids(column, ["x", "y"]), expected)
    assert as_ids(sliced[2:]).tolist() == [[3, 4]]


def test_result_feeds_embedding_bag():
    from psstrategy.torch import DistributedOptimizer, EmbeddingBag

    bag = EmbeddingBag(1, init_std=0, mode="sum")
    with ps.connect() as job:
        optimizer = DistributedOptimizer(torch.optim.SGD(bag.parameters(), lr=1), bag, job)
        bag(*hash_ids(pa.array(ROWS))).sum().backward()
        optimizer.step()
        assert bag(*hash_ids(pa.array(ROWS))).flatten().tolist() == [-3, 0, 0, -4, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hash_ids(pa.array([[["a"]]])), "nested type"),
        (lambda: hash_ids(pa.table({"tags": ROWS})), "column 'tags' has a nested type"),
        (lambda: hash_ids(pl.DataFrame({"tags": ROWS})), "column 'tags' has a nested type"),
        (lambda: hash_ids(pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))), "not map"),
        (lambda: hash_ids(pa.array(ROWS), ["a", "b"]), "one name"),
        (lambda: hash_ids(pd.Series([["a"], ["b"]])), r"pyarrow\.array"),
        (lambda: hash_ids([["a"], ["b", "c"]]), r"pyarrow\.array"),
        (lambda: as_ids(pa.array([[1], [2]])), "list column"),
    ],
)
def test_unsupported_nesting_is_rejected(call, message):
    with pytest.raises(TypeError, match=message):
        call()
