"""Reads a user's file of ids, or of raw values to hash. Refuses a value that may be rounded."""

import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from decimal import Decimal
from typing import IO, Any

import fsspec
import numpy as np

from psstrategy.checkpoint import redact_url
from psstrategy.ids import as_ids, hash_ids

_BATCH_SIZE = 1 << 16
_DELIMITERS = "\t;,|"
_NUMBER_PATTERN = re.compile(
    r"[+-]?[0-9]+(\.(?P<fraction>[0-9]*))?(?P<exponent>[eE][+-]?[0-9]{1,3})?"
)
_SPREADSHEET_FLOAT_PATTERN = re.compile(r"-?[0-9]([.,][0-9]+)?E\+[0-9]{2}")
_MAX_EXACT_FLOAT = 2**53
_SPREADSHEET_DIGIT_COUNT = 15
_ROUNDING_ADVICE = "export the ids again as text, from their source"
_ROUNDED_NUMBER_REASON = f"is a rounded number, not an exact id: {_ROUNDING_ADVICE}"


def read_id_file(
    url: str, column: str | None, hash_type: str | None, hash_column: str | None
) -> np.ndarray:
    """Return the int64 ids in `column` of the file, or in its only column.

    If `hash_type` is "string" or "integer", the file has raw values of that type for `hash_ids`.
    """
    try:
        with _open_file(url) as file:
            id_arrays = [
                _convert_values(values, hash_type, hash_column)
                for values in _iter_batches(file, url.lower(), column, hash_type == "string")
            ]
    except UnicodeDecodeError:
        raise ValueError(f"{redact_url(url)} is not UTF-8 text: save it as UTF-8 CSV") from None
    except (ValueError, TypeError, EOFError, csv.Error) as error:
        raise ValueError(f"{redact_url(url)}: {error}") from None
    if not any(ids.size for ids in id_arrays):
        raise ValueError(f"{redact_url(url)} contains no ids")
    return np.concatenate(id_arrays, axis=None)


def _convert_values(values: Any, hash_type: str | None, hash_column: str | None) -> np.ndarray:
    try:
        integers = as_ids(values)
    except TypeError:
        if hash_type == "string":
            return hash_ids(values, hash_column)
        raise ValueError(
            "the values are not integers; to hash strings, pass --hash string"
        ) from None
    if hash_type == "string" and integers.size:
        raise ValueError("the values are integers, not strings: pass --hash integer")
    return hash_ids(integers, hash_column) if hash_type else integers


def _open_file(url: str) -> AbstractContextManager[IO[bytes]]:
    if url == "-":
        return nullcontext(sys.stdin.buffer)
    file_system, path = fsspec.url_to_fs(url)  # `fsspec.open` would expand a glob.
    return file_system.open(path, compression="infer")


def _iter_batches(file: IO[bytes], url: str, column: str | None, is_string: bool) -> Iterator[Any]:
    if url.endswith(".parquet"):
        yield from _iter_parquet_batches(file, column)
    elif url.endswith((".npy", ".json")):
        if column is not None:
            raise ValueError("--column applies only to CSV and Parquet files")
        yield np.load(file) if url.endswith(".npy") else json.load(file)
    else:
        fields = _iter_fields(io.TextIOWrapper(file, "utf-8-sig", newline=""), column, is_string)
        values = _validate_strings(fields) if is_string else _parse_integers(fields)
        while batch := list(itertools.islice(values, _BATCH_SIZE)):
            yield batch


def _iter_parquet_batches(file: IO[bytes], column: str | None) -> Iterator[Any]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise ValueError('Parquet requires pyarrow: pip install "psstrategy[data]"') from None
    reader = parquet.ParquetFile(file)
    names = reader.schema_arrow.names
    for batch in reader.iter_batches(_BATCH_SIZE, columns=[names[_find_column(names, column)]]):
        yield batch.column(0).drop_null()


def _find_column(names: list[str], column: str | None) -> int:
    if column is None and len(names) == 1:
        return 0
    if column is None:
        raise ValueError(f"there are several columns, {names}: select one with --column")
    matches = [name for name in names if name.strip().casefold() == column.casefold()]
    if column not in names and len(matches) == 1:
        column = matches[0]
    if names.count(column) != 1:
        raise ValueError(
            f"--column {column!r} must match exactly one of the columns {names}; in a CSV file, "
            "the first line must be the header"
        )
    return names.index(column)


def _iter_fields(
    lines: Iterable[str], column: str | None, is_string: bool
) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each value."""
    rows = _iter_rows(lines)
    if not (first_row := next(rows, None)):
        return
    names = first_row[1]
    has_header = column is not None or (not is_string and _is_header(names[0]))
    if not has_header:
        rows = itertools.chain([first_row], rows)
    column_index = _find_column(names, column) if has_header else 0
    for line_number, fields in rows:
        if len(fields) > (len(names) if has_header else 1):
            raise ValueError(
                f"line {line_number} has {len(fields)} fields, {fields[:4]}: write one value per "
                "line, without thousands separators and in quotes if it contains a delimiter, or "
                "select a column by its header with --column"
            )
        if column_index < len(fields) and fields[column_index]:
            yield line_number, fields[column_index]


def _is_header(text: str) -> bool:
    """A mistyped id, which has several digits, must not pass for a header."""
    return not _NUMBER_PATTERN.fullmatch(text) and sum(map(str.isdigit, text)) <= 1


def _iter_rows(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the fields of each non-empty row, without trailing empty ones."""
    stripped_lines = (line.strip(" \r\n") for line in lines)
    first_lines = list(itertools.islice(stripped_lines, 100))
    first_line = next(filter(None, first_lines), "")
    delimiter = next((text for text in _DELIMITERS if text in first_line), ",")
    reader = csv.reader(
        itertools.chain(first_lines, stripped_lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    for fields in reader:
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            yield reader.line_num, fields


def _validate_strings(fields: Iterable[tuple[int, str]]) -> Iterator[str]:
    for line_number, text in fields:
        if _SPREADSHEET_FLOAT_PATTERN.fullmatch(text):
            raise ValueError(f"line {line_number}: {text!r} {_ROUNDED_NUMBER_REASON}")
        yield text


def _parse_integers(fields: Iterable[tuple[int, str]]) -> Iterator[int]:
    """After the last value, raises if the long ones are padded with zeros as in a spreadsheet."""
    padded_example, padding_digit_count, has_exact_long_id = "", 0, False
    for line_number, text in fields:
        try:
            value = _parse_integer(text.strip())
        except ValueError as error:
            raise ValueError(f"line {line_number}: {text[:80]!r} {error}") from None
        if not has_exact_long_id and len(digits := str(abs(value))) > _SPREADSHEET_DIGIT_COUNT:
            significant_count = len(digits.rstrip("0"))
            has_exact_long_id = significant_count > _SPREADSHEET_DIGIT_COUNT
            if significant_count > _SPREADSHEET_DIGIT_COUNT - 3:  # Not a round number like 10**18.
                padded_example = f"{text} on line {line_number}"
                padding_digit_count += len(digits) - _SPREADSHEET_DIGIT_COUNT
        yield value
    # Exact ids end in that many zeros with a probability of at most 1 in 1,000.
    if padding_digit_count >= 3 and not has_exact_long_id:
        raise ValueError(
            f"every long id, such as {padded_example}, has only zeros after digit "
            f"{_SPREADSHEET_DIGIT_COUNT}, as if a spreadsheet had rounded it: {_ROUNDING_ADVICE}. "
            "If they are exact, pass them as a list in a .json file"
        )


def _parse_integer(text: str) -> int:
    if _SPREADSHEET_FLOAT_PATTERN.fullmatch(text) and "," in text:
        raise ValueError(_ROUNDED_NUMBER_REASON)
    if not (match := _NUMBER_PATTERN.fullmatch(text)):
        raise ValueError(
            "is not an integer; remove titles and comments, or pass --hash string for raw values"
        )
    if match["fraction"] is None and not match["exponent"]:
        if not -(2**63) <= (value := int(text)) < 2**64:
            raise ValueError("does not fit in 64 bits")
        return value
    number = Decimal(text)
    if abs(number) >= _MAX_EXACT_FLOAT or int(number.as_tuple().exponent) > 0:
        raise ValueError(_ROUNDED_NUMBER_REASON)
    if number != int(number) or (len(match["fraction"] or "") == 3 and not match["exponent"]):
        raise ValueError("has a fraction or a thousands separator, expected an integer")
    return int(number)
