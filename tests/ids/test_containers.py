"""A column gives the same ids, or the same error, in every container."""

import functools
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.ids import as_ids, hash_ids
from tests.ids.containers import CONTAINERS, pa, pl, torch

INEXACT = (ValueError, "floats only if they are whole numbers")
NOT_INTEGERS = (TypeError, r"ids must be integers.*hash_ids")
LONG_TEXT = "größe " * 9

# Each entry has the values, their dtype, the expectation of `hash_ids` (other values with equal
# ids, None for the same values, or an error), and the expectation of a table (ids or an error).
COLUMNS = {
    "strings": (["de", "", LONG_TEXT, "eight ch", "de"], "string", None, NOT_INTEGERS),
    "null strings": (["de", None, "fr", None, "", "us"], "string", None, NOT_INTEGERS),
    "bytes": ([b"de", None, b"\xff\0a"], "binary", ["de", None, b"\xff\0a"], NOT_INTEGERS),
    "small integers": ([7, -1, 0, 7], "int8", None, [7, -1, 0, 7]),
    "large integers": ([2**62 + 1, 2**62, -(2**63)], "int64", None, [2**62 + 1, 2**62, -(2**63)]),
    "unsigned": ([2**64 - 1, 2**63, 1], "uint64", [-1, -(2**63), 1], [-1, -(2**63), 1]),
    "null integers": ([2**62 + 1, None, 2**62], "int64", None, NOT_INTEGERS),
    "null unsigned": ([2**64 - 1, None, 2**64 - 2], "uint64", [-1, None, -2], NOT_INTEGERS),
    "only nulls": ([None, None], "int64", None, NOT_INTEGERS),
    "booleans": ([True, False], "bool", [1, 0], NOT_INTEGERS),
    "null booleans": ([True, None], "bool", [1, None], NOT_INTEGERS),
    "exact float16": ([2047.0, -3.0], "float16", [2047, -3], NOT_INTEGERS),
    "exact float32": ([2.0**24 - 1, -0.0], "float32", [2**24 - 1, 0], NOT_INTEGERS),
    "null floats": ([2.0**53 - 1, None], "float64", [2**53 - 1, None], NOT_INTEGERS),
    "inexact float16": ([1.0, 4096.0], "float16", INEXACT, NOT_INTEGERS),
    "inexact float32": ([1.0, 1e8], "float32", INEXACT, NOT_INTEGERS),
    "inexact float32 with null": ([None, 1e8], "float32", INEXACT, NOT_INTEGERS),
    "inexact float64": ([1.0, 1e18], "float64", INEXACT, NOT_INTEGERS),
    "fractions": ([1.0, 2.5], "float64", INEXACT, NOT_INTEGERS),
    "empty integers": ([], "int64", None, []),
    "empty strings": ([], "string", None, []),
}


@pytest.fixture(scope="module")
def row_readers(tmp_path_factory):
    """The lookups of a live table and of its export."""
    directory = tmp_path_factory.mktemp("checkpoints")
    with ps.connect(checkpoint_dir=directory) as job:
        table = job.sparse("rows", 2, ps.optim.SGD())
        job.push({table: ps.Rows([7], [[1, 2]])})
        job.save()
        export = ps.load_export(export_checkpoint(directory).path)
        yield table.pull, functools.partial(export.lookup, "rows")


def assert_result(function, column, expected, compute_expected):
    if isinstance(expected, list):
        np.testing.assert_array_equal(function(column), compute_expected(expected), strict=True)
    else:
        with pytest.raises(expected[0], match=expected[1]):
            function(column)


def hash_one_by_one(values):
    return np.array([hash_ids(value, "name") for value in values], np.int64)


@pytest.mark.parametrize(
    ("container_name", "column_name"),
    [
        (container_name, column_name)
        for container_name, container in CONTAINERS.items()
        for column_name, (values, dtype, *_) in COLUMNS.items()
        if dtype in container.dtypes and (container.supports_nulls or None not in values)
    ],
)
def test_column_gives_same_ids_or_same_error(container_name, column_name, row_readers):
    values, dtype, equivalent_values, table_ids = COLUMNS[column_name]
    column = CONTAINERS[container_name].create(values, dtype)
    expected = equivalent_values or values
    assert_result(lambda data: hash_ids(data, "name"), column, expected, hash_one_by_one)
    assert_result(lambda data: hash_ids([data], "name")[0], column, expected, hash_one_by_one)
    assert_result(as_ids, column, table_ids, np.int64)
    for read_rows in row_readers:
        assert_result(read_rows, column, table_ids, lambda ids: row_readers[0](np.int64(ids)))


FRAME = {
    "user": [2**62 + 1, None],
    "item": [2**62, 2**62 + 1],
    "age": [30.0, None],
    "os": ["a", None],
}


@pytest.mark.parametrize(
    "create_frame",
    [
        pa.table,
        pa.record_batch,
        pl.DataFrame,
        lambda data: pd.DataFrame(data | {"user": pd.array(data["user"], "Int64")}),
        lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
        lambda data: pa.table(data).to_reader(max_chunksize=1),
        lambda data: pl.DataFrame(data).to_struct(),
        lambda data: list(zip(*data.values(), strict=True)),
    ],
)
def test_frame_gives_ids_of_its_columns(create_frame):
    expected = np.stack([hash_ids(values, name) for name, values in FRAME.items()], axis=1)
    np.testing.assert_array_equal(hash_ids(create_frame(FRAME), list(FRAME)), expected)
    assert len(np.unique(expected)) == expected.size
    integers = {"user": [-1, 2**62 + 1], "item": np.uint64([2**64 - 2, 0])}
    assert as_ids(create_frame(integers)).tolist() == [[-1, -2], [2**62 + 1, 0]]


def test_bfloat16_tensor_has_its_own_limit():
    assert (hash_ids(torch.tensor([255.0], dtype=torch.bfloat16)) == hash_ids([255])).all()
    with pytest.raises(ValueError, match="up to 256"):
        hash_ids(torch.tensor([300.0], dtype=torch.bfloat16))


@pytest.mark.parametrize("function", [hash_ids, as_ids])
@pytest.mark.parametrize(
    "convert", [list, np.array, pd.Series, pd.Categorical, pa.array, pl.Series]
)
@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]"])
def test_times_are_rejected(function, convert, dtype):
    with pytest.raises(TypeError, match="integers, not"):
        function(convert(np.array([1, 2], dtype)))


def test_arrow_columns_do_not_become_python_objects():
    column = pa.array([f"user-{index}" for index in range(100_000)])
    hash_ids(column[:1])
    tracemalloc.start()
    hash_ids(column)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 17 * len(column)  # The int64 offsets and ids.


def test_pyarrow_is_imported_only_for_arrow_data():
    code = (
        "import sys, psstrategy as ps; ps.hash_ids([['a', 1, None]]); "
        "assert not {'pyarrow', 'pandas', 'torch'} & set(sys.modules); "
        "sys.modules['pyarrow'] = None; import polars; ps.hash_ids(polars.Series(['a']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'psstrategy[data]'\n")
