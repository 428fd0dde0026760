import argparse
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
spec = importlib.util.spec_from_file_location("clicks", EXAMPLES / "clicks.py")
clicks = importlib.util.module_from_spec(spec)
spec.loader.exec_module(clicks)


def measure_ctr_auc(tmp_path, options, *arguments):
    launcher = [sys.executable, "-m", "psstrategy", "run", "--run-dir", tmp_path, *options.split()]
    result = subprocess.run(
        [*launcher, EXAMPLES / "ctr.py", *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return float(re.fullmatch(r"test AUC (\S+)\n", result.stdout)[1])


def test_readme_job_learns_generated_clicks(tmp_path):
    assert measure_ctr_auc(tmp_path, "--workers 2 --servers 2") > 0.78


@pytest.mark.parametrize(
    ("mode", "worker_count"),
    [("sync", 4), ("async", 2), ("half-async", 2), ("geo", 2), ("geo:9999", 4)],
)
def test_every_mode_learns_the_census_data(mode, worker_count, shared_data, tmp_path):
    train, test = (shared_data / "adult" / f"adult_{part}.csv.gz" for part in ("train", "test"))
    data = "--data", train, "--label", "label", "--test", test
    assert measure_ctr_auc(tmp_path, f"--workers {worker_count} --strategy {mode}", *data) >= 0.915


def test_unmodified_bank_data_trains(shared_data, tmp_path):
    data = "--data", shared_data / "bank" / "bank-full.csv", "--label", "y"
    assert measure_ctr_auc(tmp_path, "--workers 2", *data) > 0.88


def load_text(tmp_path, text, label="clicked"):
    (tmp_path / "data.csv").write_bytes(text.encode())
    return clicks.load_datasets(
        argparse.Namespace(data=tmp_path / "data.csv", label=label, test=None)
    )


CANONICAL_CSV = "site,price,clicked\n" + "".join(f"s{i % 3},{i / 2},{i % 2}\n" for i in range(60))


def test_table_saved_by_a_spreadsheet_gives_the_same_ids(tmp_path):
    spreadsheet_csv = "\ufeff" + CANONICAL_CSV.upper().replace(",", ";").replace(".", ",")
    spreadsheet_csv = spreadsheet_csv.replace("\n", "\r\n;;\r\n")
    spreadsheet_csv = spreadsheet_csv.replace(";1\r", ";Yes\r").replace(";0\r", ";no\r")
    np.testing.assert_equal(
        load_text(tmp_path, spreadsheet_csv), load_text(tmp_path, CANONICAL_CSV)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Clicks,,\n" + CANONICAL_CSV, "first line"),
        (CANONICAL_CSV + "s1,2,\n", "two values"),
        ("", "cannot read"),
    ],
)
def test_invalid_table_is_rejected_with_cause(text, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    "cells",
    [("1,234.5", "(7)"), ("1 234,5", "7-"), ("1.234,5", "-7,0"), ("1234.5", "\N{MINUS SIGN}7")],
)
def test_spreadsheet_number_formats_are_parsed(cells):
    assert list(clicks.parse_numbers(cells).values()) == [1234.5, -7]


@pytest.mark.parametrize(
    ("identifiers", "has_quantiles"),
    [
        ([str(10**18 + offset) for offset in range(50)], False),
        ([str(10**40 + offset) for offset in range(50)], False),
        ([f"{number:0{width}}" for number in range(10, 60) for width in (2, 3)], False),
        ([f"{number * 2654435761 % 2**28 + 2**28:x}" for number in range(2000)], False),
        (["00e1", "00e2", "1e1", "10", "inf", "infinity", "nan", ""], False),
        (["aB", "Ab", "ab", "AB"], False),
        (["1.1", "1.10", "1,1", "1 23", "12 3", "123", "12-", "-12", "(12)"], False),
        ([f"{number / 4}" for number in range(50)] + ["?"], True),
    ],
)
def test_distinct_cells_get_distinct_ids(identifiers, has_quantiles, tmp_path):
    rows = [f"{cell}\t{index % 2}\n" * 10 for index, cell in enumerate(identifiers)]
    train, test = load_text(tmp_path, "item\tclicked\n" + "".join(rows))
    assert len(np.unique(train.ids[:, 0])) == len(identifiers)
    np.testing.assert_equal(test.ids[::2], train.ids[::8])
    assert train.ids.shape[1] == 1 + has_quantiles


def test_test_file_may_use_another_case_and_number_format(tmp_path):
    (tmp_path / "train.csv").write_text("site,price,clicked\n" + "a,5,0\nb,1000.5,1\n" * 8)
    (tmp_path / "test.csv").write_text("site;price;clicked\n" + "A;5.0;0\nB;1,000.50;1\n" * 8)
    paths = {"data": tmp_path / "train.csv", "test": tmp_path / "test.csv"}
    np.testing.assert_equal(*clicks.load_datasets(argparse.Namespace(label="clicked", **paths)))


def test_demo_takes_arguments_of_example(tmp_path):
    rows = [f"{10**18 + offset},{offset % 2}\n" * 10 for offset in range(100)]
    (tmp_path / "my clicks.csv").write_text("item,clicked\n" + "".join(rows))
    command = [sys.executable, "-m", "psstrategy", "demo", "--data", "my clicks.csv"]
    command += ["--label", "clicked", "--batch-size", "20", "--strategy", "half-async"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "test AUC 1.0000\n"


@pytest.mark.parametrize("name", ["ctr.py", "clicks.py"])
def test_demo_is_not_a_copy_of_example(name):
    assert (EXAMPLES.parent / "psstrategy" / "demo" / name).samefile(EXAMPLES / name)


def test_auc_counts_ties_as_half():
    assert clicks.compute_auc(np.array([0, 0, 1, 1]), np.array([0.1, 0.5, 0.5, 0.9])) == 0.875
