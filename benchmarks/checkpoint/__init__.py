"""Cost of checkpoints and of recovery: `python -m benchmarks.checkpoint`."""
