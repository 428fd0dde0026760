"""Generated click data with 26 columns."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

COLUMN_COUNT = 26


def make_table(row_count: int, has_strings: bool = False) -> pa.Table:
    """The columns have between 10 and 10 million distinct values, like those of click logs."""
    rng = np.random.default_rng(0)
    columns = {}
    for index, cardinality in enumerate(np.geomspace(10, 10**7, COLUMN_COUNT).astype(int)):
        values = pa.array(rng.integers(cardinality, size=row_count) * 2654435761 % 2**32)
        columns[f"c{index}"] = values.cast(pa.string()) if has_strings else values
    return pa.table(columns)


def write_files(
    directory: Path, table: pa.Table, file_count: int, suffix: str, row_group_size: int = 1 << 20
) -> Path:
    """Write `file_count` copies of `table`."""
    directory.mkdir()
    first_path = directory / f"part-0.{suffix}"
    if suffix == "csv":
        pyarrow.csv.write_csv(table, first_path)
    else:
        pq.write_table(table, first_path, row_group_size=row_group_size)
    for index in range(1, file_count):
        (directory / f"part-{index}.{suffix}").hardlink_to(first_path)
    return directory
