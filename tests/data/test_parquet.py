import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import psstrategy as ps
from psstrategy.data.catalog import SourceCatalog
from tests.data.support import LocalLoop, get_ids, read_table, write_parquet, write_parquet_files


def read_directory(directory, *arguments, **options):
    return read_table(ps.data.ParquetSource(directory, *arguments, **options))


def list_entries(directory):
    return SourceCatalog(ps.data.ParquetSource(directory)).list_entries()


def test_splits_are_row_groups_and_can_be_read_from_any_row(tmp_path):
    write_parquet_files(tmp_path, [10, 3], row_group_size=4)
    source = ps.data.ParquetSource(tmp_path)
    ids = [get_ids(source.read_split(split, 1)) for split in source.list_splits()]
    assert ids == [[1, 2, 3], [5, 6, 7], [9], [11, 12]]


def test_columns_are_selected_in_the_given_order_including_partitions(tmp_path):
    path = write_parquet(tmp_path / "site=a%2Fb" / "hour=09" / "f.parquet", [1], x=[2], y=[3])
    table = read_directory(path, ["y", "hour", "site", "id"])
    assert table.to_pylist() == [{"y": 3, "hour": "09", "site": "a/b", "id": 1}]
    assert table.column_names == ["y", "hour", "site", "id"]
    assert read_directory(path, ["hour"]).to_pylist() == [{"hour": "09"}]
    with pytest.raises(ps.data.DataError, match=r"f.parquet has no column 'z'"):
        read_directory(path, ["z"])


def test_nested_and_dictionary_columns_are_shuffled_with_their_rows(tmp_path):
    ids = list(range(50))
    names = pa.array(map(str, ids))
    columns = {"tags": [[i] * (i % 3) for i in ids], "point": [{"x": i} for i in ids]}
    write_parquet(tmp_path / "a.parquet", ids, 20, name=names.dictionary_encode(), **columns)
    (batches,) = LocalLoop(ps.data.ParquetSource(tmp_path), 16).train_rounds()
    table = pa.Table.from_batches(batches).sort_by("id")
    assert table.to_pydict() == {"id": ids, "name": names.to_pylist(), **columns}


def test_compatible_schemas_give_one_schema(tmp_path):
    write_parquet(tmp_path / "0.parquet", [], unrelated=[])
    write_parquet(tmp_path / "1.parquet", [1], x=pa.array([1], pa.int32()), s=[None])
    write_parquet(tmp_path / "2.parquet", [2], s=["a"], x=[2**40], added=[0])
    table = read_directory(tmp_path)
    assert table.to_pydict() == {"id": [1, 2], "x": [1, 2**40], "s": [None, "a"]}


def test_missing_column_is_an_error_unless_nulls_are_requested(tmp_path):
    write_parquet(tmp_path / "1.parquet", [1], label=[1])
    write_parquet(tmp_path / "2.parquet", [2], added=[5])
    with pytest.raises(ps.data.DataError, match=r"2.parquet has no column 'label'.*fill_missing"):
        read_directory(tmp_path)
    table = read_directory(tmp_path, fill_missing=True)
    assert table.to_pydict() == {"id": [1, 2], "label": [1, None], "added": [None, 5]}


@pytest.mark.parametrize(
    ("usual", "unusual"),
    [
        ([1], ["1"]),
        ([1], [1.5]),
        ([0.5], [2**60 + 1]),
        (pa.array([1], pa.int32()), [2**40]),
        (pa.array([1], pa.float32()), [2.0**24 + 1]),
    ],
)
def test_value_that_would_change_is_an_error_also_in_an_unsampled_file(tmp_path, usual, unusual):
    for index in range(20):
        write_parquet(tmp_path / f"{index}.parquet", [index], x=unusual if index == 1 else usual)
    with pytest.raises(ps.data.DataError, match=r"/1.parquet: column 'x'.*column_types"):
        read_directory(tmp_path)
    assert len(read_directory(tmp_path, column_types={"x": "string"})) == 20


@pytest.mark.parametrize("fault", ["truncated", "overwritten", "checksum"])
def test_corrupt_file_is_named(tmp_path, fault):
    table, path = pa.table({"id": np.arange(5000)}), tmp_path / "bad.parquet"
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    content = path.read_bytes()
    corrupt_content = {
        "truncated": content[:-100],
        "overwritten": content[:4] + bytes(100) + content[104:],
        "checksum": content[:9000] + b"x" + content[9001:],
    }
    path.write_bytes(corrupt_content[fault])
    with pytest.raises(ps.data.DataError, match=r"bad\.parquet is corrupt"):
        read_directory(tmp_path)


def test_fingerprint_ignores_the_modification_time_but_not_new_values_of_equal_size(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [1001])
    (original,) = list_entries(tmp_path)
    os.utime(path, (0, 0))
    assert list_entries(tmp_path) == [original]
    write_parquet(path, [1002])
    (changed,) = list_entries(tmp_path)
    assert changed.size_bytes == original.size_bytes
    assert changed.fingerprint != original.fingerprint


@pytest.mark.parametrize("row_count", [None, 3, 200])
def test_file_that_is_replaced_or_deleted_after_the_listing_is_named(tmp_path, row_count):
    path = write_parquet(tmp_path / "a.parquet", range(100))
    loop = LocalLoop(ps.data.ParquetSource(tmp_path), 10)
    path.unlink()
    if row_count:
        write_parquet(path, range(row_count))
    with pytest.raises((ps.data.DataError, FileNotFoundError), match=r"a\.parquet"):
        loop.train_rounds()


def test_followed_file_is_listed_once_its_footer_is_written(tmp_path):
    content = write_parquet(tmp_path / "a.parquet", range(100)).read_bytes()
    source = ps.data.ParquetSource(tmp_path, follow=True)
    for size_bytes in (0, 4, 100, len(content) - 1):
        (tmp_path / "a.parquet").write_bytes(content[:size_bytes])
        assert source.list_splits() == []
    (tmp_path / "a.parquet").write_bytes(content)
    assert len(read_table(source)) == 100
