"""Parses a record's tables and JSON, as written or as saved again by a spreadsheet."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

MAX_BYTES = 2**31
_SEPARATORS = "\t;,|"
_MAX_TITLE_LINES = 20
_NAN_STRINGS = ["", "nan", "NaN", "NAN", "-nan"]


def read_text(path: Path) -> str:
    if (size_bytes := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{path} has {size_bytes / 2**30:.1f} GiB; the limit is {MAX_BYTES >> 30} GiB"
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it with the UTF-8 encoding") from None


def read_json_object(path: Path) -> dict[str, Any]:
    document = _parse_json(read_text(path), str(path))
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold one JSON object, not a {type(document).__name__}")
    return document


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the complete lines of a JSON Lines file. The last may be partially written."""
    lines = read_text(path).split("\n")[:-1] if path.exists() else []
    return [
        _parse_json(line, f"{path}, line {line_number},")
        for line_number, line in enumerate(lines, 1)
        if line.strip()
    ]


def read_table(
    path: Path,
    columns: Sequence[str],
    *,
    integer_columns: Sequence[str] = (),
    optional_columns: Sequence[str] = (),
    is_growing: bool = False,
) -> pd.DataFrame:
    """Read `columns` as floats, or as integers if in `integer_columns`.

    Other columns and empty rows are ignored. Missing `optional_columns` are NaN. If `is_growing`,
    a last line without a newline is incomplete and is ignored.
    """
    text = read_text(path)
    if is_growing:
        text = text[: text.rfind("\n") + 1]
    if not text.strip():
        return pd.DataFrame(
            {name: np.empty(0, int if name in integer_columns else float) for name in columns}
        )
    line_number, separator, names = _find_header(
        path, text, [name for name in columns if name not in optional_columns]
    )
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            skiprows=line_number - 1,
            header=0,
            index_col=None,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=_NAN_STRINGS,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a regular table: {str(error).strip()}") from None
    if not isinstance(cells.index, pd.RangeIndex) or cells.shape[1] != len(names):
        raise ValueError(f"{path}: the rows have more cells than the header on line {line_number}")
    cells.index += line_number + 1
    table = pd.DataFrame(
        {
            name: _parse_numbers(path, name, cells.iloc[:, names.index(name)])
            for name in columns
            if name in names
        }
    )
    table = table.dropna(how="all").reindex(columns=columns)
    for name in integer_columns:
        is_invalid = ~(np.abs(table[name]) < 2**53) | (table[name] != np.floor(table[name]))
        _reject_invalid_cells(path, table[name], is_invalid, f"{name} must be an integer")
        table[name] = table[name].astype(np.int64)
    return table.reset_index(drop=True)


def _parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip('"').strip().lower())


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the number, separator and names of the first line that has all of `columns`."""
    lines = text[: 2**16].split("\n")[:_MAX_TITLE_LINES]
    for line_number, line in enumerate(lines, 1):
        cells_per_separator = {separator: line.split(separator) for separator in _SEPARATORS}
        for separator, cells in (cells_per_separator | {r"\s+": line.split()}).items():
            names = [normalize_name(cell) for cell in cells]
            if set(columns) <= set(names):
                if duplicates := [name for name in columns if names.count(name) > 1]:
                    raise ValueError(f"{path} has two columns named {duplicates[0]}")
                return line_number, separator, names
    raise ValueError(
        f"{path} needs a header line with the columns {', '.join(columns)}; "
        f"it starts with {text.lstrip().partition(chr(10))[0][:80]!r}"
    )


def _parse_numbers(path: Path, name: str, cells: pd.Series) -> pd.Series:
    if cells.dtype.kind in "iuf":
        return cells.astype(float)
    text = cells.fillna("").astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
    comma_cells = text[text.str.contains(",", regex=False)]
    if len(comma_cells):
        # "1,234" is ambiguous, unless another cell in the column shows what a comma means.
        has_thousands_groups = comma_cells.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
        has_decimal_points = text.str.contains(".", regex=False).any()
        if has_thousands_groups.all() and has_decimal_points:
            text = text.str.replace(",", "")
        elif not has_thousands_groups.all() and not has_decimal_points:
            text = text.str.replace(",", ".")
        else:
            message = f"{name} has a comma that may mark decimals or thousands"
            _reject_invalid_cells(
                path, comma_cells, comma_cells.notna(), f"{message}; write numbers like 1234.5"
            )
    values = pd.to_numeric(text, errors="coerce")
    is_invalid = values.isna() & ~text.isin(_NAN_STRINGS)
    _reject_invalid_cells(
        path, cells, is_invalid, f"{name} must be a plain number like 1234.5, nan or inf"
    )
    return values.astype(float)


def _reject_invalid_cells(
    path: Path, cells: pd.Series, is_invalid: pd.Series, message: str
) -> None:
    if is_invalid.any():
        line_number = is_invalid.idxmax()
        raise ValueError(
            f"{path}, line {line_number}: {message} (found {str(cells[line_number])[:40]!r})"
        )
