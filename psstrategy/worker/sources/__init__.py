"""`job.read_batches`. It needs pyarrow, so the `Job` imports this package on first use."""
