"""Measure readers, read-only servers and exports. docs/serving.md has the method.

python -m benchmarks.serving refresh|lookup|freshness|export [--rows 10000000]
python -m benchmarks.serving quality --data MOVIELENS_DIRECTORY
python -m benchmarks.serving chaos [--faults 200]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.serving import exports, readers


def main() -> None:
    parts = {
        "refresh": readers.measure_refreshes,
        "lookup": readers.measure_lookups,
        "freshness": readers.measure_freshness,
        "chaos": readers.check_under_chaos,
        "export": exports.measure_exports,
        "quality": exports.measure_quality,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--faults", type=int, default=200, help="total, divided among the modes")
    parser.add_argument("--data", type=Path, help="a MovieLens directory, for `quality`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        parts[args.part](Path(directory), args)


if __name__ == "__main__":
    main()
