import os
import zipfile

import fsspec
import pytest

import psstrategy as ps
from tests.data.support import read_table, write_parquet


def read_ids(paths, **options):
    return read_table(ps.data.ParquetSource(paths, **options))["id"].to_pylist()


@pytest.fixture
def clicks(tmp_path):
    root = tmp_path / ".cache" / "clicks"
    for day in (9, 10):
        write_parquet(root / f"day={day}" / "part-0.parquet", [day])
    for name in (
        "_SUCCESS",
        "README.md",
        "day=9/.part-1.parquet",
        "day=9/part-0.parquet.crc",
        "day=9/part-2.parquet.tmp",
        "day=9/_metadata.parquet",
        "day=9/_temporary/0/part-3.parquet",
        "day=9/empty.parquet",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("" if "empty" in name else "not Parquet")
    return root


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/day=*", "/day=*/*.parquet", "/**/*.parquet"])
def test_directories_and_globs_skip_markers_and_temporary_files(clicks, pattern):
    table = read_table(ps.data.ParquetSource(f"{clicks}{pattern}"))
    assert table.to_pydict() == {"id": [9, 10], "day": [9, 10]}


def test_list_keeps_its_order_and_names_each_file_once(clicks):
    assert read_ids([clicks / "day=10" / "part-0.parquet", clicks]) == [10, 9]


def test_glob_selects_directories(clicks):
    assert read_ids(clicks / "day=?") == [9]
    assert read_ids(clicks / "day=[1-2]0/*") == [10]


def test_relative_and_absolute_paths_name_the_same_file(clicks, monkeypatch):
    monkeypatch.chdir(clicks)
    sources = map(ps.data.ParquetSource, ["day=9", "./day=10/../day=9", f"file://{clicks}/day=9"])
    assert len({source.make_entry(source.list_files()[0]) for source in sources}) == 1


def test_name_with_brackets_is_literal(tmp_path):
    assert read_ids(write_parquet(tmp_path / "copy [1]" / "a[2].parquet", [5])) == [5]
    assert read_ids(tmp_path / "copy [1]") == [5]


def test_files_without_an_extension_are_read(tmp_path):
    write_parquet(tmp_path / "000000_0", [1])
    assert read_ids(tmp_path) == [1]


def test_links_are_followed_without_cycles(tmp_path):
    write_parquet(tmp_path / "elsewhere" / "a.parquet", [1])
    write_parquet(tmp_path / "data" / "b.parquet", [2])
    (tmp_path / "data" / "a").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "cycle").symlink_to(tmp_path / "data")
    assert read_ids(tmp_path / "data") == [1, 2]


def test_directory_that_cannot_be_listed_is_an_error(clicks, monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if path.endswith("day=10"):
            raise PermissionError("denied")
        return scandir(path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot list .*day=10"):
        patch.setattr(os, "scandir", scan_directory)
        read_ids(clicks)


@pytest.mark.parametrize("pattern", ["missing", "*.parquet", "."])
def test_path_without_files_is_named_unless_it_is_followed(tmp_path, pattern):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        read_ids(tmp_path / pattern)
    assert ps.data.ParquetSource(tmp_path / pattern, follow=True).list_splits() == []


def test_other_file_systems(tmp_path):
    content = write_parquet(tmp_path / "a.parquet", [1, 2]).read_bytes()
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/day=1/a.parquet", content)
    assert read_ids(f"memory://{tmp_path.name}/day=*/*.parquet") == [1, 2]
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("d/a.parquet", content)
    assert read_ids(f"zip://d/*.parquet::{tmp_path}/archive.zip") == [1, 2]
    assert read_ids(f"zip://**/*.parquet::{tmp_path}/archive.zip") == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([],), "paths"), (("",), "paths"), (("a", "id"), "columns"), (("a", ["x", "x"]), "columns")],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ps.data.ParquetSource(*arguments)
