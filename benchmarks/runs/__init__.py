"""Speed of recording, comparing and reporting runs: `python -m benchmarks.runs`."""
