"""Speed of importing and reading rows: `python -m benchmarks.rows`."""
