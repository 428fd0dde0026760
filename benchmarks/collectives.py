"""The time of `job.all_reduce` and `job.all_gather`, beside that of `job.barrier`.

Run it with `psstrategy run --workers 2 benchmarks/collectives.py`.
"""

import statistics
import timeit
from functools import partial

import numpy as np

import psstrategy as ps


def main() -> None:
    with ps.connect() as job:
        cases = [("barrier", job.barrier, 100)]
        for element_count, call_count in ((1, 100), (20_000, 100), (10_000_000, 3)):
            array = np.ones(element_count, np.float32)
            for collective in (job.all_reduce, job.all_gather):
                name = f"{collective.__name__} of {element_count:,} floats"
                cases.append((name, partial(collective, array), call_count))
        for name, call, call_count in cases:
            seconds = statistics.median(timeit.repeat(call, number=1, repeat=call_count))
            if job.rank == 0:
                print(f"{name}: {seconds * 1000:.1f} ms")


if __name__ == "__main__":
    main()
