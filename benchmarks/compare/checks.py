"""Check a system's final values against those that its rounds should have produced."""

import numpy as np

from benchmarks.compare.client import Client
from benchmarks.compare.workloads import (
    ADAGRAD_INITIAL_ACCUMULATOR,
    ADAGRAD_LR,
    BATCH_COUNT,
    SGD_LR,
    make_dense_gradient,
)


def verify_dense_values(
    client: Client, tensor_sizes: list[int], worker_count: int, round_count: int
) -> bool:
    """Return whether every element includes every push of every worker exactly once."""
    weight = sum(range(1, worker_count + 1)) / (worker_count if client.averages_gradients else 1)
    scale = np.float32(-SGD_LR * round_count * weight)
    return all(
        values.shape == (size,)
        and np.allclose(
            values, make_dense_gradient(size, 0) * scale, rtol=client.relative_tolerance, atol=0
        )
        for values, size in zip(client.read_dense(), tensor_sizes, strict=True)
    )


def count_occurrences(batches: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Count each id in each batch. That is its gradient, as each occurrence pushes ones."""
    counts = [
        np.searchsorted(batch, ids, "right") - np.searchsorted(batch, ids)
        for batch in np.sort(batches)
    ]
    return np.array(counts, np.float32)


def verify_rows(
    client: Client,
    ids: np.ndarray,
    initial_rows: np.ndarray,
    occurrences: np.ndarray,
    round_count: int,
) -> bool:
    """Replay Adagrad on `ids`. `occurrences` has the shape (workers, batches, ids)."""
    final_rows = client.read_rows(ids)
    if not client.uses_standard_adagrad:
        was_pushed = occurrences[:, :round_count].any(axis=(0, 1))
        has_changed = (final_rows != initial_rows).any(axis=1)
        return bool(np.isfinite(final_rows).all() and has_changed[was_pushed].all())
    if client.averages_gradients:
        occurrences = occurrences.mean(axis=0, keepdims=True)
    accumulators = np.full(len(ids), ADAGRAD_INITIAL_ACCUMULATOR, np.float32)
    deltas = np.zeros(len(ids))
    for round_index in range(round_count):
        for gradient in occurrences[:, round_index % BATCH_COUNT]:
            accumulators += gradient * gradient
            deltas -= ADAGRAD_LR * gradient / np.sqrt(accumulators)
    # The arrival order is unknown. It does not affect a row that only one worker pushes to, or
    # whose gradients are all 1.
    has_one_writer = occurrences.any(axis=1).sum(axis=0) <= 1
    is_order_independent = has_one_writer | (occurrences.max(axis=(0, 1)) <= 1)
    expected_rows = initial_rows + deltas[:, None]
    is_close = np.isclose(final_rows, expected_rows, 2e-4 + client.relative_tolerance, atol=2e-4)
    return bool(is_close[is_order_independent].all())


def compute_ctr_loss(rows: np.ndarray, network: list[np.ndarray], labels: np.ndarray) -> float:
    weight, bias, output_weight, output_bias = (tensor.astype(np.float64) for tensor in network)
    hidden = np.maximum(rows.reshape(len(labels), -1) @ weight + bias, 0)
    logits = (hidden @ output_weight + output_bias).ravel()
    return float(np.mean(np.logaddexp(0, logits) - labels * logits))
