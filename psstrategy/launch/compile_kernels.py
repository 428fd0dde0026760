"""Fills a host's kernel cache once, so that the job's processes do not compile concurrently."""

import sys

from psstrategy.kernels.runtime.cache import is_compiled
from psstrategy.tables import warm_up

if __name__ == "__main__" and not is_compiled():
    print(f"psstrategy: compiling kernels on {sys.argv[1]} (first run only)", file=sys.stderr)
    warm_up()
