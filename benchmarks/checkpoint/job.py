"""The training script of `benchmarks.checkpoint`."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import psstrategy as ps
from psstrategy.worker import SparseTable

DIM = 16
BATCH_SIZE = 2048
FILL_BATCH_SIZE = 20_000
ID_MULTIPLIER = 2_654_435_761  # A prime, to spread consecutive samples over the table.


def time_plain_write(path: Path, size_bytes: int) -> float:
    chunk = memoryview(np.random.default_rng(0).bytes(4 << 20))
    start_time = time.perf_counter()
    with path.open("wb") as file:
        for offset in range(0, size_bytes, len(chunk)):
            file.write(chunk[: size_bytes - offset])
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start_time


def measure_saves(
    job: ps.Job, table: SparseTable, row_count: int, directory: Path, repeat_count: int
) -> None:
    """Update every row, then time a save without training and a plain write of equal length."""
    gradients = np.ones((FILL_BATCH_SIZE, DIM), "float32")
    timings = []
    for _ in range(repeat_count):
        for first_id in range(0, row_count, FILL_BATCH_SIZE):
            ids = np.arange(first_id, min(first_id + FILL_BATCH_SIZE, row_count))
            job.push({table: ps.Rows(ids, gradients[: len(ids)])})
        job.flush()
        start_time = time.perf_counter()
        job.save()
        seconds = time.perf_counter() - start_time
        latest_checkpoint = max((directory / "checkpoints").glob("checkpoint-*"))
        size_bytes = sum(path.stat().st_size for path in latest_checkpoint.iterdir())
        timings.append(
            {"save": seconds, "write": time_plain_write(directory / "plain", size_bytes)}
        )
        (directory / "plain").unlink()
    (directory / "saves.json").write_text(json.dumps(timings))


def train_table(job: ps.Job, table: SparseTable, row_count: int, directory: Path) -> None:
    """Update rows uniformly, the worst case for a snapshot, and log each step's end time."""
    with (directory / f"steps-{os.getpid()}.txt").open("w", buffering=1) as log:
        for batch in job.batches(row_count, BATCH_SIZE, epochs=1_000_000, shuffle=False):
            ids = batch * ID_MULTIPLIER % row_count
            job.push({table: ps.Rows(ids, table.pull(ids))})
            print(time.time(), file=log)


if __name__ == "__main__":
    phase, row_count, directory, repeat_count = sys.argv[1:]
    with ps.connect() as job:
        table = job.sparse("table", DIM, ps.optim.Adagrad(lr=0.01))
        if phase == "fill":
            measure_saves(job, table, int(row_count), Path(directory), int(repeat_count))
        else:
            train_table(job, table, int(row_count), Path(directory))
