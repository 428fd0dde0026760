"""Kill and stop random processes at random protocol phases, then count the samples.

python -m benchmarks.recovery.chaos --faults 200 --seed 0
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chaos import MODES, run_chaos_job


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="total, divided among the modes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", default=",".join(MODES), help="comma-separated strategies")
    parser.add_argument("--keep", type=Path, help="directory in which to keep the runs")
    parser.add_argument("--files", action="store_true", help="train from Parquet files")
    args = parser.parse_args()
    modes, failed = args.modes.split(","), False
    with tempfile.TemporaryDirectory() as scratch_directory:
        for mode in modes:
            directory = (args.keep or Path(scratch_directory)).absolute() / mode.partition(":")[0]
            directory.mkdir(parents=True)
            start_time = time.monotonic()
            result = run_chaos_job(
                mode, args.faults // len(modes), args.seed, directory, args.files
            )
            seconds = time.monotonic() - start_time
            summary = "; ".join(result.violations) or "exact"
            print(
                f"{mode}: {result.injected_fault_count} faults in {seconds:.0f} s, {summary}",
                flush=True,
            )
            failed |= bool(result.violations)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
