"""Accuracy and cost of the step time models, the noise scale and adaptive batching."""
