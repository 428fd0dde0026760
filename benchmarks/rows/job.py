"""The worker script of `benchmarks.rows`."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import psstrategy as ps
from psstrategy.usage import get_peak_memory_bytes
from psstrategy.worker import SparseTable
from psstrategy.worker.table_handles import InitialRows

DIM = 16
CHUNK_SIZE = 250_000
ID_MULTIPLIER = 2_654_435_761


def generate_rows(row_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A row's first value is its index modulo 1,000."""
    values = np.random.default_rng(0).standard_normal((CHUNK_SIZE, DIM), np.float32)
    values[:, 0] = np.arange(CHUNK_SIZE) % 1000
    for start in range(0, row_count, CHUNK_SIZE):
        indices = np.arange(start, min(start + CHUNK_SIZE, row_count))
        yield indices * ID_MULTIPLIER, values[: len(indices)]


def declare_table(job: ps.Job, initial_rows: InitialRows | None = None) -> SparseTable:
    return job.sparse("table", DIM, ps.optim.Adagrad(), initial_rows=initial_rows)


def import_rows(job: ps.Job, method: str, row_count: int) -> SparseTable:
    if method == "initial_rows":
        return declare_table(job, lambda: generate_rows(row_count))
    table = declare_table(job)
    if method == "assign_rows":
        for ids, values in generate_rows(row_count):
            table.assign_rows(ids, values)
    return table


def time_iteration(table: SparseTable, row_count: int) -> float:
    """Return the seconds in `iter_rows`, without those of the verification."""
    start_time, index_sum, read_count = time.perf_counter(), 0, 0
    for ids, values in table.iter_rows():
        pause_time = time.perf_counter()
        indices = ids // ID_MULTIPLIER
        if not np.array_equal(values[:, 0], indices % 1000):
            raise SystemExit("iter_rows returned wrong values")
        index_sum, read_count = index_sum + int(indices.sum()), read_count + len(ids)
        start_time += time.perf_counter() - pause_time
    if (read_count, index_sum) != (row_count, row_count * (row_count - 1) // 2):
        raise SystemExit(f"iter_rows returned {read_count:,} rows, expected each of {row_count:,}")
    return time.perf_counter() - start_time


def main(method: str, row_count: int, result_path: Path) -> None:
    with ps.connect() as job:
        initial_bytes, start_time = get_peak_memory_bytes(), time.perf_counter()
        table = import_rows(job, method, row_count)
        result = {"import_seconds": time.perf_counter() - start_time}
        result["iteration_seconds"] = time_iteration(table, row_count)
        result["memory_growth_bytes"] = get_peak_memory_bytes() - initial_bytes
        result_path.write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
