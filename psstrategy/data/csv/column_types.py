"""Infers the type of a CSV column from its text, and converts the text without rounding ids."""

import pyarrow as pa
import pyarrow.compute as pc

from psstrategy.data.source import DataError

NULL_SPELLINGS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", r"\N"]
"""Of numbers and booleans. A string column keeps this text."""
MAX_EXACT_FLOAT = 2**53

_INTEGER_PATTERN = r"^[-+]?\d+$"
_NUMBER_PATTERN = r"^[-+]?\d*\.?\d+$"
_LEADING_ZERO_PATTERN = r"^[-+]?0[\dxX]"
_LONG_INTEGER_PATTERN = r"^[-+]?\d{16,}(\.0*)?$"


def normalize_numbers(text: pa.Array, decimal_point: str) -> pa.Array:
    """Trim `text`, replace the null spellings, and make the decimal point a period."""
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.is_in(text, pa.array(NULL_SPELLINGS)), None, text)
    if decimal_point != ".":  # Then a period may separate thousands, so it must not parse.
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), decimal_point, ".")
    return text


def infer_type(numbers: pa.Array) -> pa.DataType:
    """Return the type of a column, given the result of `normalize_numbers`."""
    numbers = numbers.drop_null()
    if not len(numbers):
        return pa.string()
    if pc.all(pc.is_in(pc.utf8_lower(numbers), pa.array(["true", "false"]))).as_py():
        return pa.bool_()
    # Most values need no regular expression, which is slow.
    is_plain = pc.and_not(pc.ascii_is_decimal(numbers), pc.starts_with(numbers, "0"))
    others = numbers.filter(pc.invert(is_plain))
    if _count_matches(others, _LEADING_ZERO_PATTERN):  # 007 and 7 may be different ids.
        return pa.string()
    if _count_matches(others, _INTEGER_PATTERN) == len(others):
        candidates = [pa.int64(), pa.uint64()]
    else:
        candidates = [pa.float64()]
    return next((t for t in candidates if _convert_numbers(numbers, t) is not None), pa.string())


def find_stray_text(numbers: pa.Array) -> int | None:
    """If many values of a string column are numbers, return the index of one that is not."""
    is_number = pc.match_substring_regex(numbers, _NUMBER_PATTERN)
    if is_number.false_count and 3 * is_number.true_count >= is_number.false_count:
        return pc.index(is_number, False).as_py()
    return None


def is_text_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def convert_column(
    text: pa.Array, data_type: pa.DataType, decimal_point: str, name: str, label: str
) -> pa.Array:
    """Convert the column `name` of the file `label`, or raise and name the first invalid value."""
    if is_text_type(data_type):
        return text.cast(data_type)
    numbers = normalize_numbers(text, decimal_point)
    if (converted := _convert_numbers(numbers, data_type)) is not None:
        return converted
    start, stop = 0, len(numbers)
    while stop - start > 1:
        middle = (start + stop) // 2
        is_valid = _convert_numbers(numbers[start:middle], data_type) is not None
        start, stop = (middle, stop) if is_valid else (start, middle)
    raise DataError(
        f"{label}: column {name!r} has the value {text[start].as_py()!r:.100}, which is not "
        f"exactly representable as {data_type}, the column's type in the source: pass "
        f"column_types={{{name!r}: ...}} with 'string', 'float64' or another type for all files"
    )


def _convert_numbers(numbers: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    if pa.types.is_integer(data_type) and pc.ascii_is_decimal(numbers).false_count:
        # pandas writes 7.0 in an integer column that has a null.
        numbers = pc.replace_substring_regex(numbers, r"^\+?([^.]+)(?:\.0*)?$", r"\1")
    try:
        converted = numbers.cast(data_type)
    except pa.ArrowInvalid:
        return None
    if has_large_floats(converted) and _count_matches(numbers, _LONG_INTEGER_PATTERN):
        return None
    return converted


def has_large_floats(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether `column` has a float that may be a rounded integer."""
    if not pa.types.is_float64(column.type):
        return False
    extremes = pc.min_max(column).as_py()
    return max(abs(extremes["min"] or 0), abs(extremes["max"] or 0)) >= MAX_EXACT_FLOAT


def _count_matches(text: pa.Array, pattern: str) -> int:
    return pc.match_substring_regex(text, pattern).true_count
