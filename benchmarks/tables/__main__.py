"""Measure the speed and memory of the tables without a server.

    python -m benchmarks.tables [PART...]

Times are the CPU time of one thread, and the minimum of several repeats where a call is repeatable.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil

from psstrategy import optim, tables

BATCH_SIZE = 65_536
ADAGRAD = optim.Adagrad(0.1)


def measure_min_seconds(function: Callable[[], Any], repeat_count: int = 30) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.thread_time()
        function()
        durations.append(time.thread_time() - start_time)
    return min(durations)


def get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def make_table(dim: int, optimizer: optim.Optimizer = ADAGRAD, **limits: int) -> tables.SparseShard:
    return tables.SparseShard(tables.SparseSpec("t", dim, optimizer.get_state_layout(), **limits))


def push_id_range(table: tables.SparseShard, start: int, stop: int) -> tuple[float, float]:
    """Push the ids `start:stop`. Return the seconds per id and the seconds of the longest push."""
    gradients = np.ones((BATCH_SIZE, table.spec.dim), np.float32)
    hyperparameters, durations = ADAGRAD.pack_hyperparameters(0), []
    for first_id in range(start, stop, BATCH_SIZE):
        ids = np.arange(first_id, min(first_id + BATCH_SIZE, stop))
        push = partial(table.apply_gradients, ids, gradients[: len(ids)], hyperparameters)
        durations.append(measure_min_seconds(push, repeat_count=1))
    return sum(durations) / (stop - start), max(durations)


def measure_row_access(
    table: tables.SparseShard, optimizer: optim.Optimizer, row_count: int, id_count: int
) -> str:
    """Return the nanoseconds per id as text. Each repeat uses new ids, to avoid cache hits."""
    rng = np.random.default_rng(0)
    values = np.ones((id_count, table.spec.dim), np.float32)
    batches = iter([rng.choice(row_count, id_count, replace=False) for _ in range(90)])
    operations = {
        "lookup": lambda: table.lookup(next(batches), values),
        "lookup of absent ids": lambda: table.lookup(next(batches) + row_count, values),
        "update": lambda: table.apply_gradients(
            next(batches), values, optimizer.pack_hyperparameters(0)
        ),
    }
    return ", ".join(
        f"{name} {measure_min_seconds(operation) / id_count * 1e9:.0f}"
        for name, operation in operations.items()
    )


def measure_sparse_access() -> None:
    """Nanoseconds per id on 1M rows, for uniform distinct ids."""
    other_optimizers = [optim.SGD(), optim.RowWiseAdagrad(), optim.Adam(), optim.Ftrl()]
    cases = [(dim, ADAGRAD, 8192) for dim in (1, 8, 16, 64, 250)]
    cases += [(16, optimizer, 8192) for optimizer in other_optimizers]
    cases += [(16, ADAGRAD, id_count) for id_count in (32, BATCH_SIZE)]
    for dim, optimizer, id_count in cases:
        table = make_table(dim, optimizer)
        push_id_range(table, 0, 10**6)
        timings = measure_row_access(table, optimizer, 10**6, id_count)
        print(f"width {dim}, {type(optimizer).__name__}, {id_count} ids: {timings}")
    table = make_table(16, max_rows=10**6)
    push_id_range(table, 0, 10**6)
    timings = measure_row_access(table, ADAGRAD, 10**6, 8192)
    print(f"width 16, Adagrad, max_rows, 8192 ids: {timings}")


def measure_worker_kernels() -> None:
    """Nanoseconds per id of a worker's kernels, for width 16 and Zipf ids."""
    rng = np.random.default_rng(0)
    for id_count in (512 * 26, BATCH_SIZE * 26):
        ids = (rng.zipf(1.1, id_count) % 10**6).astype(np.int64)
        deduplicated = tables.deduplicate_ids(ids, 2)
        rows = np.ones((len(deduplicated.unique), 16), np.float32)
        values = np.ones((id_count, 16), np.float32)
        operations = {
            "deduplicate_ids": partial(tables.deduplicate_ids, ids, 2),
            "np.unique": partial(np.unique, ids, return_inverse=True),
            "gather_rows": partial(tables.gather_rows, rows, deduplicated.inverse, values),
            "sum_rows": partial(tables.sum_rows, values, deduplicated.inverse, rows),
        }
        timings = (
            f"{name} {measure_min_seconds(operation, 5) / id_count * 1e9:.1f}"
            for name, operation in operations.items()
        )
        print(f"{id_count} ids: {', '.join(timings)}")


def measure_dense_update() -> None:
    """Microseconds for an update that also returns the values, and for a plain copy."""
    for table_count, table_size in ((1, 2**20), (1, 2**24), (200, 1000)):
        gradient = np.ones(table_count * table_size, np.float32)
        output = gradient.copy()
        operations: dict[str, Callable[[], Any]] = {
            "copy": partial(np.copyto, output, gradient),
            "copy_finite": partial(tables.copy_finite, gradient, output),
        }
        for optimizer in (optim.SGD(), ADAGRAD, optim.Adam()):
            store = tables.DenseStore()
            for table_id in range(table_count):
                store.add_table(table_id, table_size, optimizer.get_state_layout())
            selection = store.select(tuple(range(table_count)))
            hyperparameters = optimizer.pack_hyperparameters(0) * table_count
            operations[type(optimizer).__name__] = partial(
                selection.apply_gradient, gradient, hyperparameters, output
            )
        timings = (
            f"{name} {measure_min_seconds(operation) * 1e6:.0f}"
            for name, operation in operations.items()
        )
        print(f"{table_count} x {table_size} values: {', '.join(timings)}")


def measure_growth(dim: int = 16, million_row_counts: tuple[int, ...] = (1, 2, 3, 5, 10)) -> None:
    """A growing Adagrad table of width 16."""
    table, initial_bytes = make_table(dim), get_resident_bytes()
    for row_count in (millions * 10**6 for millions in million_row_counts):
        seconds_per_id, max_push_seconds = push_id_range(table, len(table), row_count)
        bytes_per_row = (get_resident_bytes() - initial_bytes) / row_count
        print(
            f"{row_count:,} rows: {bytes_per_row:.1f} resident bytes per row, "
            f"longest push {max_push_seconds * 1e3:.0f} ms; "
            f"ns per id: insert {seconds_per_id * 1e9:.0f}, "
            + measure_row_access(table, ADAGRAD, row_count, 8192)
        )


def measure_huge_table() -> None:
    """A growing Adagrad table of width 8. Requires 10 GB of memory."""
    measure_growth(8, (1, 10, 100))


def measure_id_stream() -> None:
    """50M distinct ids, with max_rows=1M and then with admit_after=2."""
    for limits in ({"max_rows": 10**6}, {"admit_after": 2}):
        table, initial_bytes, start = make_table(16, **limits), get_resident_bytes(), 0
        for stop in (2 * 10**6, 10**7, 5 * 10**7):
            seconds_per_id, max_push_seconds = push_id_range(table, start, stop)
            start = stop
            print(
                f"{limits}, {stop:,} ids: {len(table):,} rows, "
                f"{(get_resident_bytes() - initial_bytes) / 1e6:.0f} MB, "
                f"{seconds_per_id * 1e9:.0f} ns per id, "
                f"longest push {max_push_seconds * 1e3:.0f} ms"
            )
        del table


def measure_snapshot() -> None:
    """Seconds to copy out and load 10M rows of width 16, in chunks of 8 MB."""
    table, restored_table = make_table(16), make_table(16)
    push_id_range(table, 0, 10**7)
    print(f"snapshot {measure_min_seconds(table.create_snapshot, 3):.3f}")
    snapshot = table.create_snapshot()
    pop_seconds = load_seconds = copy_seconds = 0.0
    plain_array = np.empty((10**7, table.width), np.float32)
    while True:
        start_time = time.thread_time()
        if (chunk := snapshot.pop_chunk(8 << 20)) is None:
            break
        pop_seconds += time.thread_time() - start_time
        destination = plain_array[len(restored_table) :][: len(chunk.ids)]
        copy_seconds += measure_min_seconds(partial(np.copyto, destination, chunk.rows), 1)
        load_seconds += measure_min_seconds(partial(restored_table.load, chunk), 1)
    print(
        f"copy out {pop_seconds:.2f}, load {load_seconds:.2f}, "
        f"plain copy into new memory {copy_seconds:.2f}"
    )


def measure_startup() -> None:
    """CPU seconds of a new process that loads every kernel."""
    code = "import time, psstrategy.tables as t; t.warm_up(); print(f'{time.process_time():.2f}')"
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in ("empty", "full"):
            print(f"{cache_state} cache:", end=" ", flush=True)
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            subprocess.run([sys.executable, "-c", code], env=environment, check=True)


PARTS = {
    "fill": measure_growth,
    "stream": measure_id_stream,
    "sparse": measure_sparse_access,
    "worker": measure_worker_kernels,
    "dense": measure_dense_update,
    "snapshot": measure_snapshot,
    "start_up": measure_startup,
    "huge": measure_huge_table,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tables", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all except huge)"
    )
    names = parser.parse_args().parts or [name for name in PARTS if name != "huge"]
    if unknown := set(names) - set(PARTS):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    tables.warm_up()
    for name in names:
        print(f"\n{name}: {PARTS[name].__doc__}")
        PARTS[name]()


if __name__ == "__main__":
    main()
