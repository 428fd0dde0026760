"""Data for the click examples: generated clicks, or any table with a binary label, as ids."""

from __future__ import annotations

import argparse
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import psstrategy as ps

if TYPE_CHECKING:
    import pandas as pd

QUANTILE_COUNT = 32
MIN_OCCURRENCE_COUNT = 8  # Values that occur less often share one id per column.
LABEL_SPELLINGS = dict.fromkeys(("1", "yes", "y", "true", "t"), "1")
LABEL_SPELLINGS |= dict.fromkeys(("0", "-1", "no", "n", "false", "f"), "0")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
COMMA_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
# No measurement has leading zeros, or more digits than a float64 represents.
IDENTIFIER = re.compile(r"0\d+|-?\d{16,}")


class ClickDataset(NamedTuple):
    ids: np.ndarray  # [rows, fields] int64
    labels: np.ndarray  # [rows] float32


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="FILE", help="a CSV or TSV (default: generated clicks)")
    parser.add_argument("--label", metavar="COLUMN", help="the binary column of FILE to predict")
    parser.add_argument("--test", metavar="FILE", help="held-out rows (default: every fifth row)")


def load_datasets(args: argparse.Namespace) -> tuple[ClickDataset, ClickDataset]:
    """Return the training rows and the held-out rows."""
    if not args.data:
        if args.label or args.test:
            raise SystemExit("--label and --test need --data FILE")
        return generate_clicks()
    if not args.label:
        raise SystemExit("--data needs --label COLUMN")
    label = args.label.strip().lower()
    train = read_table(args.data, label)
    if args.test:
        test = read_table(args.test, label)
        if missing_columns := [column for column in train if column not in test]:
            raise SystemExit(f"{args.test} lacks the columns {', '.join(missing_columns)}")
    else:
        train, test = train.drop(train.index[4::5]), train.iloc[4::5]
    labels = encode_labels(train[label], test[label])
    fields = [
        field
        for column in sorted(train.columns.drop(label))
        for field in encode_column(column, train[column], test[column])
    ]
    return split_dataset(np.stack(fields, axis=1), labels, len(train))


def generate_clicks(
    row_count: int = 60_000, field_count: int = 10
) -> tuple[ClickDataset, ClickDataset]:
    """Return clicks that follow a hidden factorisation machine, over long-tailed ids."""
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.3, (row_count, field_count)) % 1000 + np.arange(field_count) * 1000
    factors = rng.normal(0, 0.25, (field_count * 1000, 4))[ids]
    interactions = (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1) / 2
    logits = rng.normal(0, 0.6, field_count * 1000)[ids].sum(1) + interactions
    labels = (logits - logits.mean() + rng.logistic(size=row_count) > 1).astype("float32")
    return split_dataset(ids, labels, row_count * 4 // 5)


def split_dataset(
    ids: np.ndarray, labels: np.ndarray, train_count: int
) -> tuple[ClickDataset, ClickDataset]:
    train = ClickDataset(ids[:train_count], labels[:train_count])
    return train, ClickDataset(ids[train_count:], labels[train_count:])


def read_table(path: str, label: str) -> pd.DataFrame:
    """Return every cell as trimmed text."""
    import pandas as pd

    try:
        table = pd.read_csv(
            path, sep=None, engine="python", dtype=str, na_filter=False, encoding="utf-8-sig"
        )
    except UnicodeError:
        raise SystemExit(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (OSError, ValueError, csv.Error) as error:
        raise SystemExit(f"cannot read {path} as a table with a header line: {error}") from None
    table = table.fillna("").apply(lambda column: column.str.strip())
    table.columns = table.columns.str.strip().str.lower()
    if label not in table or not isinstance(table.index, pd.RangeIndex):
        raise SystemExit(
            f"{path}: the first line must name every column, {label!r} among them, "
            f"but it reads as {list(table.columns)[:20]}"
        )
    if not table.columns.is_unique:
        raise SystemExit(f"{path}: two columns have the same name")
    is_filled = table != ""
    table = table.loc[is_filled.any(axis=1), is_filled.any() | (table.columns == label)]
    if len(table) < 5 or table.shape[1] < 2:
        raise SystemExit(f"{path} needs at least five rows, and a column besides {label!r}")
    return table


def encode_labels(train: pd.Series, test: pd.Series) -> np.ndarray:
    import pandas as pd

    labels = pd.concat([train, test]).str.lower().str.replace(r"[.,]0*$", "", regex=True)
    labels = labels.replace(LABEL_SPELLINGS)
    values = sorted(labels.unique())
    if len(values) != 2 or "" in values:
        raise SystemExit(
            f"column {train.name!r} must have one of two values in every row, not {values[:10]}"
        )
    return (labels == values[1]).to_numpy("float32")


def encode_column(name: str, train: pd.Series, test: pd.Series) -> list[np.ndarray]:
    """Return an id for each cell and, in a column of many measurements, one for its quantile."""
    import pandas as pd

    cells = pd.concat([train, test], ignore_index=True)
    files = train.unique().tolist(), test.unique().tolist()
    number_per_cell = parse_numbers({*files[0], *files[1]})
    keys = cells.map(normalize_cells(files, number_per_cell))
    occurrence_counts = keys.map(keys[: len(train)].value_counts())
    fields = [ps.hash_ids(keys.where(occurrence_counts >= MIN_OCCURRENCE_COUNT), column=name)]
    numbers = cells.map({cell: float(number) for cell, number in number_per_cell.items()})
    train_numbers = numbers[: len(train)].dropna()
    if train_numbers.nunique() > QUANTILE_COUNT:
        probabilities = np.linspace(0, 1, QUANTILE_COUNT + 1)[1:-1]
        edges = np.unique(np.quantile(train_numbers, probabilities, method="lower"))
        bins = np.where(numbers.isna(), -1, np.searchsorted(edges, numbers))
        fields.append(ps.hash_ids(bins, column=f"{name} quantile"))
    return fields


def normalize_cells(
    files: Collection[list[str]], number_per_cell: dict[str, Decimal]
) -> dict[str, str]:
    """Return a key for each of the files' distinct cells, which ignores case and number format.

    Cells that differ within one file may be identifiers, such as aB and Ab or 1.1 and 1.10. They
    keep their own text, so they never share a key.
    """
    key_per_cell = {cell: cell.lower() for cells in files for cell in cells}
    key_per_cell |= {cell: f"{number.normalize():f}" for cell, number in number_per_cell.items()}
    ambiguous_keys = set()
    for cells in files:
        cell_counts = Counter(key_per_cell[cell] for cell in cells)
        ambiguous_keys |= {key for key, cell_count in cell_counts.items() if cell_count > 1}
    return {cell: cell if key in ambiguous_keys else key for cell, key in key_per_cell.items()}


def parse_numbers(cells: Collection[str]) -> dict[str, Decimal]:
    """Return the numbers among a column's distinct cells, or none if it contains identifiers.

    Accepts 1 234,5 and 1.234,5 and 1,234.5, and (5) or 5- as negative.
    """
    if any(map(IDENTIFIER.fullmatch, cells)):
        return {}
    texts = {}
    for cell in cells:
        text = re.sub(r"[\s']", "", unicodedata.normalize("NFKC", cell))
        texts[cell] = re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", text.replace("\N{MINUS SIGN}", "-"))
    is_comma_grouped = all(
        COMMA_GROUPED_NUMBER.fullmatch(text)
        for text in texts.values()
        if "," in text and NUMBER.fullmatch(text.replace(".", "").replace(",", ""))
    )
    separators = str.maketrans({",": ""} if is_comma_grouped else {".": "", ",": "."})
    texts = {
        cell: text.translate(separators) if "," in text else text for cell, text in texts.items()
    }
    numbers = {cell: Decimal(text) for cell, text in texts.items() if NUMBER.fullmatch(text)}
    # Some hexadecimal identifiers look like numbers, but most do not.
    return numbers if 2 * len(numbers) >= len(cells) else {}


def compute_auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative. A tie counts as half."""
    positives, negatives = scores[labels == 1], np.sort(scores[labels == 0])
    ranks = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(ranks.sum() / (2 * len(positives) * len(negatives)))
