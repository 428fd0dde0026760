"""Compare psstrategy with alternative systems: `python -m benchmarks.compare`."""
