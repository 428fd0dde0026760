"""Measure `job.read_batches` on 26 columns, in a job with one worker. It needs pyarrow.

python -m benchmarks.data rate      # rows per CPU second, against pyarrow's bare read
python -m benchmarks.data memory    # the worker's peak memory on 1x and 10x the data
python -m benchmarks.data files     # the time for 100,000 small files
"""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import psstrategy as ps
from benchmarks.data.datasets import make_table, write_files

FILE_ROW_COUNT = 500_000
MEMORY_SCRIPT = """
import sys, psstrategy as ps, psstrategy.usage
with ps.connect() as job:
    for batch in job.read_batches(ps.data.ParquetSource(sys.argv[1]), 16384):
        job.push({})
print(psstrategy.usage.get_peak_memory_bytes() >> 20)
"""


def iter_bare_batches(directory: Path, batch_size: int) -> Iterable[pa.RecordBatch]:
    """pyarrow's streaming readers with their default threads, in stored order."""
    for path in sorted(directory.iterdir()):
        if path.suffix == ".csv":
            yield from pyarrow.csv.open_csv(path)
        else:
            yield from pq.ParquetFile(path).iter_batches(batch_size)


def measure_rate(iter_batches: Callable[[], Iterable[pa.RecordBatch]], row_count: int) -> float:
    """Return rows per second of CPU time, summed over all threads."""
    start_time = time.process_time()
    if (actual_count := sum(batch.num_rows for batch in iter_batches())) != row_count:
        raise SystemExit(f"read {actual_count} rows, expected {row_count}")
    return row_count / (time.process_time() - start_time)


def compare_rates(scratch: Path, batch_size: int, repeat_count: int) -> None:
    """The bare reader gets pyarrow's default batch size, at which it is fastest."""
    for name, suffix, file_count in (
        ("int64", "parquet", 4),
        ("string", "parquet", 2),
        ("int64", "csv", 1),
    ):
        table = make_table(FILE_ROW_COUNT, has_strings=name == "string")
        directory = write_files(scratch / f"{name}-{suffix}", table, file_count, suffix)
        source = (ps.data.CsvSource if suffix == "csv" else ps.data.ParquetSource)(directory)
        with ps.connect(ps.StrategyFactory.create_sync_strategy()) as job:
            readers = {
                "bare": functools.partial(iter_bare_batches, directory, 65536),
                "bare at batch_size": functools.partial(iter_bare_batches, directory, batch_size),
                "in order": functools.partial(job.read_batches, source, batch_size, shuffle=False),
                "shuffled": functools.partial(job.read_batches, source, batch_size),
            }
            repeats = [
                [measure_rate(reader, file_count * FILE_ROW_COUNT) for reader in readers.values()]
                for _ in range(repeat_count)
            ]
        for index, label in enumerate(readers):
            rate = statistics.median(rates[index] for rates in repeats)
            ratio = statistics.median(rates[index] / rates[0] for rates in repeats)
            print(f"{suffix:<8}{name:<8}{label:<20}{rate / 1e6:6.2f} M rows/CPU s {ratio:6.0%}")


def compare_memory(scratch: Path) -> None:
    table = make_table(FILE_ROW_COUNT)
    for file_count in 8, 80:
        directory = write_files(scratch / str(file_count), table, file_count, "parquet")
        output = subprocess.check_output(
            [sys.executable, "-c", MEMORY_SCRIPT, directory], text=True
        )
        print(f"{file_count * FILE_ROW_COUNT:>12,} rows: peak memory {output.strip()} MiB")


def time_small_files(scratch: Path, file_count: int) -> None:
    table = make_table(10)
    for index in range(10):  # File systems limit the number of hard links to a file.
        write_files(scratch / str(index), table, file_count // 10, "parquet")
    for launch in "first launch", "relaunch":
        start_time = time.perf_counter()
        # A relaunch without new files ends with this error.
        expected_errors = [ps.MismatchError] if launch == "relaunch" else []
        with (
            contextlib.suppress(*expected_errors),
            ps.connect(checkpoint_dir=scratch / "_checkpoints") as job,
        ):
            for _ in job.read_batches(ps.data.ParquetSource(f"{scratch}/?/*.parquet"), 1024):
                job.push({})
        size_bytes = max(path.stat().st_size for path in scratch.glob("_c*/*/manifest.json"))
        print(
            f"{launch}: {job.step} steps, {time.perf_counter() - start_time:.1f} s, "
            f"{size_bytes / file_count:.1f} manifest bytes per file"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subject", choices=["rate", "memory", "files"])
    parser.add_argument("--batch-size", type=int, default=1024, help="for rate")
    parser.add_argument("--repeats", type=int, default=3, help="for rate")
    parser.add_argument("--files", type=int, default=100_000, help="for files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.subject == "rate":
            compare_rates(Path(scratch), args.batch_size, args.repeats)
        elif args.subject == "memory":
            compare_memory(Path(scratch))
        else:
            time_small_files(Path(scratch), args.files)


if __name__ == "__main__":
    main()
