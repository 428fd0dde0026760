import bz2
import gzip
import io
import lzma
import os
import time
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import psstrategy as ps
from psstrategy.data.csv import records
from tests.data.support import read_table

TEXT = 'id,price,name\n1,0.5,ada\n2,,"b, ""c""\nd"\n3,1250.25,NA\n'
EXPECTED = {"id": [1, 2, 3], "price": [0.5, None, 1250.25], "name": ["ada", 'b, "c"\nd', "NA"]}


def read_content(directory, content, name="a.csv", **options):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(ps.data.CsvSource(directory, **options))


def replace_delimiter(delimiter):
    return TEXT.replace(",", delimiter).replace(f"b{delimiter} ", "b, ")


def compress_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.csv", content)
    return buffer.getvalue()


VARIANTS = {
    "plain": TEXT,
    "bom": "\ufeff" + TEXT,
    "tabs": replace_delimiter("\t"),
    "pipes": replace_delimiter("|"),
    "decimal commas": replace_delimiter(";").replace(".", ","),
    "crlf": TEXT.replace("\n", "\r\n").replace('"\r\nd', '"\nd'),
    "cr": TEXT.replace("\n", "\r").replace('"\rd', '"\nd'),
    "no final newline": TEXT.rstrip(),
    "empty rows": "\n" + TEXT.replace("ada\n", "ada\n\n,,\n  \n") + ",,\n,\n",
    "title": "Clicks of March\n\n" + TEXT,
    "padded title": "Clicks,,\nExported today,,\n" + TEXT,
    "title with a comma": "Clicks, March\n" + TEXT,
    "separator hint": "sep=;\n" + replace_delimiter(";"),
    "repeated header": TEXT.replace("ada\n", "ada\nid,price,name\n"),
    "delimiter after each row": TEXT.replace("ada", "ada,")
    .replace('d"', 'd",')
    .replace("NA", "NA,"),
    "pandas index": ","
    + TEXT.replace("\n1", "\n0,1").replace("\n2", "\n1,2").replace("\n3", "\n2,3"),
    "padded fields": TEXT.replace("id,price,name", "id, price, name").replace("0.5,", " 0.5 , "),
}


@pytest.mark.parametrize("columns", [None, list(EXPECTED)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, variant, columns):
    assert read_content(tmp_path, VARIANTS[variant], columns=columns).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", compress_zip),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_file_is_read_and_named_if_truncated(tmp_path, suffix, compress):
    content = compress(TEXT.encode())
    assert read_content(tmp_path, content, f"a.csv.{suffix}").to_pydict() == EXPECTED
    with pytest.raises(ps.data.DataError, match=rf"a\.csv\.{suffix} is corrupt"):
        read_content(tmp_path, content[:-9], f"a.csv.{suffix}")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encoding_must_be_named(tmp_path, encoding):
    content = "name\né\n".encode(encoding)
    with pytest.raises(ps.data.DataError, match=f"encoding='{encoding}'"):
        read_content(tmp_path, content)
    assert read_content(tmp_path, content, encoding=encoding).to_pydict() == {"name": ["é"]}


def test_files_may_differ_in_layout_case_and_column_order(tmp_path):
    (tmp_path / "b.csv").write_text("X ;ID\n2,5;2\n")
    (tmp_path / "c.csv").write_text("id,x\n")
    (tmp_path / "d.csv").write_text("\n")
    assert read_content(tmp_path, "id,x\n1,1\n").to_pydict() == {"id": [1, 2], "x": [1, 2.5]}


def test_file_without_a_header_needs_column_names(tmp_path):
    with pytest.raises(ps.data.DataError, match="column_names"):
        read_content(tmp_path, "1\t5\tab\n0\t6\tcd\n")
    table = read_content(tmp_path, "1\t5\tab\n0\t6\tcd\n", column_names=["y", "n", "s"])
    assert table["y"].to_pylist() == [1, 0]


def test_numbers_that_are_read_as_strings_are_reported(tmp_path, caplog):
    assert read_content(tmp_path, "a,b\n1,x\n#DIV/0!,y\n")["a"].to_pylist() == ["1", "#DIV/0!"]
    (message,) = caplog.messages
    assert "column 'a'" in message
    assert "#DIV/0!" in message


def test_row_whose_selected_columns_are_empty_is_kept(tmp_path):
    assert read_content(tmp_path, "a,b\n1,2\n,3\n,\n", columns=["a"])["a"].to_pylist() == [1, None]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([2**63 - 1, "", "NA"], [2**63 - 1, None, None]),
        ([2**64 - 1, 1], [2**64 - 1, 1]),
        ([2**70, 1], [str(2**70), "1"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        (["007", "7"], ["007", "7"]),
        (["12e345", "ab12cd"], ["12e345", "ab12cd"]),
        (["TRUE", "false"], [True, False]),
        (["2024-01-02"], ["2024-01-02"]),
        (["+1", " 2 "], [1, 2]),
        (["1e30", 2], [1e30, 2.0]),
    ],
)
def test_inferred_type_keeps_every_value(tmp_path, cells, expected):
    values = read_content(tmp_path, "k,x\n" + "".join(f"k,{c}\n" for c in cells))["x"].to_pylist()
    assert [(value, type(value)) for value in values] == [(e, type(e)) for e in expected]


@pytest.mark.parametrize(("usual", "unusual"), [("1", "1.5"), ("1", "x"), ("0.5", str(2**60 + 1))])
def test_value_outside_the_sample_never_changes_the_type(tmp_path, monkeypatch, usual, unusual):
    monkeypatch.setattr("psstrategy.data.csv.source._TYPE_SAMPLE_BYTES", 100)
    content = "\n".join(["x", *[usual] * 100, unusual, *[usual] * 100])
    with pytest.raises(ps.data.DataError, match=f"a.csv: column 'x' has the value '{unusual}'"):
        read_content(tmp_path, content)
    assert (
        read_content(tmp_path, content, column_types={"X": "string"})["x"][100].as_py() == unusual
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4\n5\n", "Expected 2 columns, got 1: 5"),
        ('a,b\n1,2\n3,"4\n5,6\n', "quoted field that is not closed"),
        ("a,b,c\nx,y,1\nTotal,,1\n", "row of totals"),
        ("a,A\n1,2\n", "2 columns named 'a'"),
        ("a,b\nx,1,2\ny,3,4\n", "no header has as many fields"),
        (b"PAR1\0\0", "not a text file"),
    ],
)
def test_malformed_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(ps.data.DataError, match=rf"a\.csv.*{message}"):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "age_seconds", "is_listed"),
    [("a\n1\n", 0, False), ("a\n1\n", 150, True), ("a\n1", 150, False), ("a\n1", 400, True)],
)
def test_followed_file_is_listed_once_it_has_settled(tmp_path, content, age_seconds, is_listed):
    (tmp_path / "a.csv").write_text(content)
    os.utime(tmp_path / "a.csv", (0, time.time() - age_seconds))
    source = ps.data.CsvSource(tmp_path, follow=True, settle_seconds=100)
    assert bool(source.list_files()) == is_listed


def list_record_ends(data):
    """Arrow's rules, one byte at a time."""
    ends, state = [], "field start"
    for index, character in enumerate(data.decode()):
        if state == "quoted":
            state = "after quote" if character == '"' else state
        elif character == '"' and state != "unquoted":
            state = "quoted"
        else:
            state = "field start" if character in ",\r\n" else "unquoted"
            ends += [index + 1] if character in "\r\n" else []
    return ends


@settings(max_examples=300)
@given(st.text('a,"""\n\r', max_size=60).map(str.encode))
def test_record_boundaries_match_a_sequential_parser(data):
    ends = list_record_ends(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_FIRST_WINDOW_BYTES", 1)
        for offset in range(1, len(data)):
            start = records.find_record_start(lambda a, b: data[a:b], offset, 0, len(data), b",")
            assert start == next((end for end in ends if end > offset), len(data))
        assert records.find_last_record_end(data, b",") == max(ends, default=0)


def test_warning_about_text_among_numbers_quotes_the_cell_as_it_is_stored(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id;price\n1;0,5\n2;2,5\n3;1.234,75\n")
    assert read_table(ps.data.CsvSource(tmp_path))["price"][2].as_py() == "1.234,75"
    assert "'1.234,75'" in caplog.text
