"""Speed and memory of the tables without a server: `python -m benchmarks.tables`."""
