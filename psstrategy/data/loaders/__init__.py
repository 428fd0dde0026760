"""Runs a transform on batches, in the worker or in loader processes."""
