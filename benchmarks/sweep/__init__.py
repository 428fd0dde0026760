"""A one-factor-at-a-time sweep around `sparse-512`: `python -m benchmarks.sweep`."""
