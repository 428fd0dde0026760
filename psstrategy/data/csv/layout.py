"""Detects the delimiter, the header and the decimal point from the start of a CSV file."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from psstrategy.data.source import DataError

_DELIMITERS = ",;\t|"
_MAX_RECORD_COUNT = 200
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
# 1,234 is not evidence: its comma may separate thousands.
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][-+]?\d+)?")


class CsvOptions(NamedTuple):
    """None stands for detection in each file."""

    delimiter: str | None
    decimal_point: str | None
    column_names: list[str] | None


class CsvLayout(NamedTuple):
    delimiter: str
    decimal_point: str
    names: list[str]
    """One for each field, empty for a field without a name."""
    header_line: bytes
    data_start: int
    has_padded_fields: bool


class _Record(NamedTuple):
    fields: list[str]
    start: int
    stop: int

    @property
    def filled_fields(self) -> list[str]:
        return [text for field in self.fields if (text := field.strip())]


def get_column_key(name: str) -> str:
    return name.strip().casefold()


def detect_layout(
    head: bytes, options: CsvOptions, expected_names: Collection[str], label: str
) -> CsvLayout | None:
    """Return None if `head`, the first lines of the file `label`, has no record."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{label} is not UTF-8 text: pass encoding='utf-16'")
    if b"\0" in head[:1024].partition(b"\n")[0]:
        raise DataError(f"{label} is not a text file: save it as CSV UTF-8, or pass its encoding")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    lines = head[start:].splitlines(keepends=True)
    candidates = {d: _parse_records(lines, start, d) for d in options.delimiter or _DELIMITERS}
    delimiter = max(candidates, key=lambda d: _score_delimiter(candidates[d]))
    records = candidates[delimiter]
    if not records:
        return None
    has_decimal_comma = delimiter == ";" and any(
        _DECIMAL_COMMA_PATTERN.fullmatch(text) for r in records for text in r.filled_fields
    )
    decimal_point = options.decimal_point or ("," if has_decimal_comma else ".")
    if options.column_names:
        return CsvLayout(delimiter, decimal_point, options.column_names, b"", start, False)
    header, field_count = _find_header(records, expected_names, label)
    names = [field.strip() for field in header.fields] + [""] * field_count
    _validate_names([name for name in names if name], label)
    has_padded_fields = any(field != field.strip() for field in header.fields)
    header_line = head[header.start : header.stop].rstrip(b"\r\n")
    return CsvLayout(
        delimiter, decimal_point, names[:field_count], header_line, header.stop, has_padded_fields
    )


def _parse_records(lines: list[bytes], start: int, delimiter: str) -> list[_Record]:
    """Return the first records that are not blank."""
    reader = csv.reader((line.decode(errors="replace") for line in lines), delimiter=delimiter)
    records: list[_Record] = []
    line_count = 0
    try:
        for fields in reader:
            stop = start + sum(map(len, lines[line_count : reader.line_num]))
            if (record := _Record(fields, start, stop)).filled_fields:
                records.append(record)
            start, line_count = stop, reader.line_num
            if len(records) == _MAX_RECORD_COUNT:
                break
    except csv.Error:  # A field exceeds the limit of the csv module, which Arrow does not have.
        pass
    return records


def _get_usual_field_count(records: list[_Record]) -> tuple[int, int]:
    """Return the most frequent field count, and its frequency."""
    frequencies = Counter(len(record.fields) for record in records)
    return max(frequencies.items(), key=lambda pair: pair[::-1], default=(0, 0))


def _score_delimiter(records: list[_Record]) -> tuple[float, int]:
    field_count, frequency = _get_usual_field_count(records)
    return (frequency / len(records), field_count) if field_count > 1 else (0.0, 0)


def _find_header(
    records: list[_Record], expected_names: Collection[str], label: str
) -> tuple[_Record, int]:
    """Return the header and the field count of the rows. Title lines may precede the header."""
    expected_keys = set(map(get_column_key, expected_names))
    max_filled_count = max(len(record.filled_fields) for record in records)
    has_skipped_candidate = False
    for index, record in enumerate(records):
        rows = records[index + 1 :]
        field_count = _get_usual_field_count(rows or [record])[0]
        is_expected = bool(expected_keys.intersection(map(get_column_key, record.fields)))
        is_title = 2 * len(record.filled_fields) <= max_filled_count and record.fields[0].strip()
        if is_title and not (is_expected and len(record.fields) == field_count):
            continue
        # Either the header or the rows may end with a delimiter.
        short_count = min(field_count, len(record.fields))
        rows = [row for row in rows if len(row.fields) == field_count]
        if any("".join(r.fields[short_count:]).strip() for r in (record, *rows)):
            if is_expected:
                return record, len(record.fields)  # Parsing will name the first malformed row.
            has_skipped_candidate = True
            continue
        if has_skipped_candidate and any(map(_NUMBER_PATTERN.fullmatch, record.filled_fields)):
            break
        return record, field_count
    raise DataError(
        f"{label}: no header has as many fields as the rows; the first line is "
        f"{records[0].fields!r:.300}. Correct it, or pass delimiter= or column_names="
    )


def _validate_names(names: list[str], label: str) -> None:
    is_numbered = names == [str(index) for index in range(len(names))]  # As pandas writes them.
    number_count = sum(_NUMBER_PATTERN.fullmatch(name) is not None for name in names)
    if 2 * number_count >= len(names) and not is_numbered:
        raise DataError(
            f"{label}: the first line looks like data, not like a header: {names!r:.300}. For a "
            "file without a header, pass column_names=[...]"
        )
    if any("\N{REPLACEMENT CHARACTER}" in name for name in names):
        raise DataError(f"{label} is not UTF-8 text: pass its encoding, such as encoding='cp1252'")
    key, count = Counter(map(get_column_key, names)).most_common(1)[0]
    if count > 1:
        raise DataError(f"{label} has {count} columns named {key!r}")
