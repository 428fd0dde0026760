"""The read rate and the memory of `job.read_batches`."""
