"""Every container of a column. A factory takes Python values, None for null, and a dtype name."""

import array
import collections

import numpy as np
import pandas as pd
import pytest

pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")
pl = pytest.importorskip("polars")
torch = pytest.importorskip("torch")

INTEGERS = {"int8", "int64", "uint64"}
FLOATS = {"float16", "float32", "float64"}
NUMBERS = INTEGERS | FLOATS | {"bool"}
STRINGS = {"string", "binary"}
ALL_DTYPES = NUMBERS | STRINGS
NOT_HALF = ALL_DTYPES - {"float16"}

Container = collections.namedtuple("Container", "create dtypes supports_nulls")


def to_numpy(values, dtype):
    return np.array(values, {"string": str, "binary": bytes}.get(dtype, dtype))


def to_scalars(values, dtype):
    return [None if value is None else to_numpy([value], dtype)[0] for value in values]


def to_masked_array(values, dtype):
    filled = to_numpy([0 if value is None else value for value in values], dtype)
    return np.ma.array(filled, mask=[value is None for value in values])


def to_arrow(values, dtype):
    if dtype in STRINGS:
        return pa.array(values, pa.type_for_alias(dtype))
    return pa.array(to_masked_array(values, dtype))


def to_sliced_arrow(values, dtype, convert=lambda column: column):
    """The padding is invalid where it can be, and shifts the validity bits within their byte."""
    padding = [0.5 if dtype in FLOATS else "padding" if dtype in STRINGS else 1] * 3
    return convert(to_arrow(padding + values + padding, dtype))[3:-3]


def to_chunked_arrow(values, dtype, convert=lambda column: column):
    chunks = values[:1], [], values[1:]
    return pa.chunked_array([to_sliced_arrow(chunk, dtype, convert) for chunk in chunks])


def with_layout(prefix, suffix):
    return lambda column: column.cast(pa.type_for_alias(f"{prefix}{column.type}{suffix}"))


def to_dictionary_of_views(column):
    encoded = column.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, to_view(encoded.dictionary))


def to_nullable_pandas(values, dtype):
    name = dtype.capitalize().replace("Uint", "UInt")
    return pd.Series(values, dtype={"bool": "boolean", "string": "string[python]"}.get(dtype, name))


def to_categorical(values, dtype):
    categories = list(dict.fromkeys(value for value in values if value is not None))
    codes = [-1 if value is None else categories.index(value) for value in values]
    return pd.Categorical.from_codes(codes, to_numpy(categories, dtype))


def to_polars(values, dtype):
    return pl.Series(to_arrow(values, dtype))


def to_tensor(values, dtype):
    return torch.from_numpy(to_numpy(values, dtype))


def arrow_container(create, convert, dtypes):
    return Container(lambda values, dtype: create(values, dtype, convert), dtypes, True)


def derive_container(name, convert, dtypes=ALL_DTYPES):
    base = CONTAINERS[name]
    return Container(
        lambda values, dtype: convert(base.create(values, dtype)),
        base.dtypes & dtypes,
        base.supports_nulls,
    )


to_large, to_view = with_layout("large_", ""), with_layout("", "_view")
PYTHON_DTYPES = ALL_DTYPES - {"float16", "float32"}

CONTAINERS = {
    "list": Container(lambda values, dtype: list(values), PYTHON_DTYPES, True),
    "list of scalars": Container(to_scalars, ALL_DTYPES, True),
    "numpy": Container(to_numpy, ALL_DTYPES, False),
    "numpy masked": Container(to_masked_array, ALL_DTYPES, True),
    "pandas nullable": Container(to_nullable_pandas, NOT_HALF - {"binary"}, True),
    "pandas categorical": Container(to_categorical, NOT_HALF, True),
    "arrow": Container(to_arrow, ALL_DTYPES, True),
    "arrow sliced": Container(to_sliced_arrow, ALL_DTYPES, True),
    "arrow chunked": Container(to_chunked_arrow, ALL_DTYPES, True),
    "arrow large": arrow_container(to_chunked_arrow, to_large, STRINGS),
    "arrow view": arrow_container(to_chunked_arrow, to_view, STRINGS),
    "arrow dictionary": arrow_container(to_sliced_arrow, pa.Array.dictionary_encode, NOT_HALF),
    "arrow chunked dictionary": arrow_container(
        to_chunked_arrow, pa.Array.dictionary_encode, NOT_HALF
    ),
    "arrow dictionary with null entry": arrow_container(
        to_chunked_arrow, lambda column: column.dictionary_encode("encode"), NOT_HALF
    ),
    "arrow dictionary of views": arrow_container(to_sliced_arrow, to_dictionary_of_views, STRINGS),
    "arrow run-end": arrow_container(to_sliced_arrow, pc.run_end_encode, NOT_HALF),
    "polars": Container(to_polars, NOT_HALF, True),
    "torch": Container(to_tensor, NUMBERS, False),
}
CONTAINERS |= {
    "deque": derive_container("list", collections.deque),
    "array.array": derive_container(
        "numpy",
        lambda column: array.array(column.dtype.char, column),
        NOT_HALF & NUMBERS - {"bool"},
    ),
    "numpy object": derive_container("list", lambda column: np.array(column, object)),
    "numpy big-endian": derive_container(
        "numpy", lambda column: column.astype(column.dtype.newbyteorder(">")), NUMBERS
    ),
    "pandas": derive_container("numpy", pd.Series),
    "pandas object": derive_container("list", lambda column: pd.Series(column, dtype=object)),
    "pandas index": derive_container("pandas nullable", pd.Index),
    "pandas categorical series": derive_container("pandas categorical", pd.Series),
    "pandas sparse": derive_container("numpy", pd.arrays.SparseArray, NOT_HALF & NUMBERS),
    "pandas arrow": derive_container(
        "arrow chunked", lambda column: pd.Series(pd.arrays.ArrowExtensionArray(column))
    ),
    "pandas arrow dictionary": derive_container(
        "arrow chunked dictionary", pd.arrays.ArrowExtensionArray
    ),
    "pandas arrow string": derive_container(
        "list", lambda column: pd.Series(column, dtype="string[pyarrow]"), {"string"}
    ),
    "polars categorical": derive_container(
        "polars", lambda column: column.cast(pl.Categorical), {"string"}
    ),
    "polars int128": derive_container("polars", lambda column: column.cast(pl.Int128), INTEGERS),
    "polars object": derive_container("list", lambda column: pl.Series(column, dtype=pl.Object)),
    "list of tensors": derive_container("torch", list),
}
