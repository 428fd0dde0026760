import gzip
import io

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import CheckpointDirectory
from psstrategy.cli import main
from psstrategy.cli.id_file import read_id_file
from tests.checkpoint.sharded_model import ShardedModel

LONG_ID, UNSIGNED_ID = 1234567890123456789, 2**64 - 2


def read_content(tmp_path, content, name="ids.txt", column=None, hash_type=None, hash_column=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_id_file(str(tmp_path / name), column, hash_type, hash_column).tolist()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (f"7\n{LONG_ID}\n{UNSIGNED_ID}", {}),
        (f'\ufeffuser_id\r\n\r\n 7 \r\n"{LONG_ID}"\r\n-2\r\n\r\n', {}),
        (f"7.0,\n{LONG_ID},\n,\n-2.000000000000000000e+00,\n", {}),
        (f"name;id\nada;7\nbo;{LONG_ID}\ncy;\ndi;{UNSIGNED_ID}\n", {"column": "id"}),
        (f",id\n0,7\n1,{LONG_ID}\n2,-2\n", {"column": "id"}),
        (f"[7, {LONG_ID}, {UNSIGNED_ID}]", {"name": "ids.json"}),
        (gzip.compress(f"7\n{LONG_ID}\n-2".encode(), mtime=0), {"name": "ids[1].csv.gz"}),
    ],
)
def test_large_and_unsigned_ids_are_read_exactly(tmp_path, content, options):
    assert read_content(tmp_path, content, **options) == [7, LONG_ID, -2]


def test_round_ids_are_not_taken_for_rounded_ones(tmp_path):
    assert read_content(tmp_path, f"{10**18}\n") == [10**18]
    assert len(read_content(tmp_path, f"1234567890123450000\n{LONG_ID}")) == 2


def test_binary_files_keep_their_types(tmp_path):
    ids = np.array([7, UNSIGNED_ID], np.uint64)
    np.save(buffer := io.BytesIO(), ids)
    assert read_content(tmp_path, buffer.getvalue(), "ids.npy") == [7, -2]
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pytest.importorskip("pyarrow").table({"id": ids, "name": ["ada", None]})
    parquet.write_table(table, buffer := io.BytesIO())
    content = buffer.getvalue()
    assert read_content(tmp_path, content, "ids.parquet", "id") == [7, -2]
    expected = ps.hash_ids(["ada"]).tolist()
    assert read_content(tmp_path, content, "ids.parquet", "name", "string") == expected
    with pytest.raises(ValueError, match="pass --hash integer"):
        read_content(tmp_path, content, "ids.parquet", "id", "string")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("5\n1.23E+18\n", r"line 2: '1.23E\+18' is a rounded number"),
        ("1.23457E+11\n", "is a rounded number"),
        ("1.234567890123456768e+18\n", "is a rounded number"),
        ("9007199254740993.0\n", "is a rounded number"),
        ("5\n1234567890123450000\n", "1234567890123450000 on line 2.*spreadsheet"),
        ("1.000\n", "thousands separator"),
        ("1,234\n", "line 1 has 2 fields"),
        ("12x45\n7\n", "line 1: '12x45' is not an integer"),
        ("user\nada\n", "--hash string"),
        (f"{2**64}\n", "does not fit in 64 bits"),
        ("name,id\nada,7\n", "select one with --column"),
        ("id\n\n", "contains no ids"),
        ("7\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_or_rounded_file_is_rejected(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content)


def test_raw_values_get_ids_of_hash_ids(tmp_path):
    actual = read_content(tmp_path, 'ada\r\n007\r\n"Doe, Zoë"\r\n', hash_type="string")
    assert actual == ps.hash_ids(["ada", "007", "Doe, Zoë"]).tolist()
    actual = read_content(tmp_path, "id\n7\n", hash_type="integer", hash_column="user")
    assert actual == ps.hash_ids([7], column="user").tolist()
    with pytest.raises(ValueError, match="is a rounded number"):
        read_content(tmp_path, "1.23E+18\n", hash_type="string")


def test_command_deletes_hashed_values_and_reports_counts(tmp_path, capsys):
    ids = ps.hash_ids(["ada", "grace"], column="user")
    directory = CheckpointDirectory(tmp_path / "job")
    ShardedModel().train_step(ids).save_checkpoint(directory)
    (tmp_path / "names.txt").write_text("ada\nalan\n")
    argv = ["checkpoint", "delete-rows", str(tmp_path / "job"), "--table", "items"]
    argv += ["--ids", str(tmp_path / "names.txt")]
    assert main([*argv, "--hash", "string"]) == 0
    assert "--hash-column must match" in capsys.readouterr().err
    assert main([*argv, "--hash", "string", "--hash-column", "user"]) == 0
    assert "1 of 2 ids had a row in table 'items'" in capsys.readouterr().out
    assert ShardedModel.from_checkpoint(directory).list_ids("items") == [ids[1]]
