import dataclasses
import datetime
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import psstrategy as ps
from psstrategy.data.catalog import SourceCatalog
from psstrategy.data.split_identity import serialize_split
from tests.data.support import LocalLoop, get_ids, read_table, write_parquet_files


class StaticSource:
    def __init__(self, splits, read_split=None):
        self.list_splits, self.read_split = lambda: splits, read_split or (lambda *_: [])


@dataclasses.dataclass
class Shard:
    day: datetime.date
    keys: frozenset


class PlainSplit:
    def __init__(self, name):
        self.name = name


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("a", '"a"'),
        (Path("a/b"), '"a/b"'),
        (np.int64(3), "3"),
        (("a", 1.5, None), '["a", 1.5, null]'),
        (range(2, 8), "[2, 8, 1]"),
        ({"b": 1, "a": [2]}, '[["a", [2]], ["b", 1]]'),
        (
            Shard(datetime.date(2024, 1, 2), frozenset("zyx")),
            '[["day", "2024-01-02"], ["keys", ["x", "y", "z"]]]',
        ),
        (PlainSplit("a"), '[["name", "a"]]'),
    ],
)
def test_split_identity_is_its_value(split, expected):
    assert serialize_split(split) == expected


@pytest.mark.parametrize("split", [object(), ("a", lambda: 0)])
def test_split_without_a_stable_value_is_rejected(split):
    with pytest.raises(TypeError, match="cannot be identified across processes"):
        SourceCatalog(StaticSource([split])).list_entries()


def test_duplicate_split_is_named():
    with pytest.raises(ps.data.DataError, match="'a' twice"):
        SourceCatalog(StaticSource(["a", "b", "a"])).list_entries()


def test_path_is_not_a_source():
    with pytest.raises(TypeError, match="ParquetSource"):
        SourceCatalog("clicks/*.parquet")


def test_split_that_is_a_local_file_has_its_size_as_fingerprint(tmp_path):
    (path := tmp_path / "a").write_text("1")
    (before,) = SourceCatalog(StaticSource([path])).list_entries()
    path.write_text("12")
    (after,) = SourceCatalog(StaticSource([path])).list_entries()
    assert before.entry_id == after.entry_id
    assert before.fingerprint != after.fingerprint


COLUMNS = {"id": [0, 1, 2], "name": ["a", "b", "c"]}
ROWS = pa.table(COLUMNS).to_pylist()


def make_polars_frames():
    return [pytest.importorskip("polars").DataFrame(COLUMNS)]


@pytest.mark.parametrize(
    "make_chunks",
    [
        lambda: [pa.record_batch(COLUMNS)],
        lambda: [pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]), {"id": []}],
        lambda: pa.table(COLUMNS),
        lambda: COLUMNS,
        lambda: [{name: np.array(values) for name, values in COLUMNS.items()}],
        lambda: [pd.DataFrame(COLUMNS, index=[7, 5, 9])],
        make_polars_frames,
        lambda: [ROWS[:2], [], ROWS[2:]],
        lambda: iter(ROWS),
    ],
)
def test_each_form_of_chunk_gives_the_same_rows(make_chunks):
    (batches,) = LocalLoop(StaticSource([0], lambda *_: make_chunks()), 5).train_rounds()
    assert pa.Table.from_batches(batches).sort_by("id").to_pydict() == COLUMNS


def test_matrix_becomes_a_list_column_and_its_buffer_may_be_reused():
    def read_split(split, start_row):
        buffer = np.zeros((1, 2))
        for value in range(3):
            buffer[:] = value
            yield {"x": buffer}

    assert read_table(StaticSource([0], read_split))["x"].to_pylist() == [[0, 0], [1, 1], [2, 2]]


def test_types_that_were_inferred_per_chunk_are_widened():
    source = StaticSource([0], lambda *_: [{"x": [None]}, {"x": [1]}, {"x": [1.5]}])
    assert read_table(source)["x"].to_pylist() == [None, 1, 1.5]


@pytest.mark.parametrize("second", [{"y": [1]}, {"x": ["a"]}])
def test_incompatible_chunks_are_rejected(second):
    with pytest.raises(ps.data.DataError, match="starts in 'day-1'"):
        read_table(StaticSource(["day-1"], lambda *_: [{"x": [1]}, second]))


def test_error_in_read_split_keeps_its_type_and_names_the_split():
    with pytest.raises(KeyError, match=r"read_split\('day-1', start_row=0\)"):
        read_table(StaticSource(["day-1"], lambda *_: {}["missing"]))


def test_source_is_read_on_the_calling_thread():
    connection = sqlite3.connect(":memory:")  # It refuses calls from other threads.
    source = StaticSource(
        [1, 2], lambda split, _: {"id": connection.execute(f"select {split}").fetchone()}
    )
    assert read_table(source)["id"].to_pylist() == [1, 2]
    connection.close()


def test_overridden_methods_of_a_file_source_are_called(tmp_path):
    class EvenSource(ps.data.ParquetSource):
        def list_splits(self):
            return [split for split in super().list_splits() if split.index % 2 == 0]

    write_parquet_files(tmp_path, [8], row_group_size=2)
    assert sorted(get_ids(LocalLoop(EvenSource(tmp_path), 3).train_rounds()[0])) == [0, 1, 4, 5]
