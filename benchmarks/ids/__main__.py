"""Measure `hash_ids` per container, in nanoseconds per value. It needs pyarrow and polars.

    python -m benchmarks.ids [--baseline FILE]

Each figure is the median CPU time of several repeats. With a baseline, the two implementations
alternate within each repeat, and their ids must be equal.
"""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from psstrategy import hash_ids

REPEAT_COUNT = 7
VALUES_PER_REPEAT = 100_000


def make_columns(row_count: int) -> dict[str, Any]:
    numbers = np.random.default_rng(0).integers(10**9, size=row_count)
    strings = [f"user-{number}" for number in numbers.tolist()]
    strings_with_nulls = [text if index % 10 else None for index, text in enumerate(strings)]
    categories = [f"site-{number % 500}" for number in numbers.tolist()]
    return {
        "list of strings": strings,
        "Arrow string": pa.array(strings),
        "Arrow string, 10% null": pa.array(strings_with_nulls),
        "Arrow dictionary": pa.array(categories).dictionary_encode(),
        "Arrow int64": pa.array(numbers),
        "polars string": pl.Series(strings),
        "pandas categorical": pd.Series(categories, dtype="category"),
    }


def measure_nanoseconds(functions: list[Callable[[Any], Any]], column: Any) -> list[float]:
    expected_ids = functions[0](column)
    if not all(np.array_equal(function(column), expected_ids) for function in functions):
        raise SystemExit("the baseline gives other ids")
    call_count = max(1, VALUES_PER_REPEAT // len(column))
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(REPEAT_COUNT):
        for function, function_durations in zip(functions, durations, strict=True):
            start_time = time.process_time_ns()
            for _ in range(call_count):
                function(column)
            function_durations.append(time.process_time_ns() - start_time)
    return [statistics.median(values) / call_count / len(column) for values in durations]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", metavar="FILE", help="a Python file that defines hash_ids")
    args = parser.parse_args()
    functions = [hash_ids] + ([runpy.run_path(args.baseline)["hash_ids"]] if args.baseline else [])
    for row_count in 1024, 100_000:
        for name, column in make_columns(row_count).items():
            nanoseconds, *baseline = measure_nanoseconds(functions, column)
            line = f"{row_count:>7} rows  {name:<24}{nanoseconds:7.1f} ns"
            if baseline:
                line += f"  baseline {baseline[0]:6.1f} ns  {baseline[0] / nanoseconds:5.1f}x"
            print(line)


if __name__ == "__main__":
    main()
