"""Change the number of workers of a running job.

New workers run the script from the top and join. When the count decreases, the highest ranks
leave after their current batch.

Example:
  psstrategy scale psstrategy-runs/train-20270102-161500 --workers 8
"""

import argparse

from psstrategy.launch import request_workers
from psstrategy.launch.reporting.formatting import format_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="run directory of the job")
    parser.add_argument("--workers", type=int, required=True, metavar="N", help="new worker count")


def main(args: argparse.Namespace) -> int:
    status = request_workers(args.run_dir, args.workers)
    print(f"scaling to {format_count(status['target_workers'], 'worker')}")
    return 0
