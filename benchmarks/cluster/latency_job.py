"""A factorisation machine on generated clicks, for comparing the modes on a slow network."""

import json
import sys

import numpy as np

import psstrategy as ps

# The model is small because the delay is added in user space, which limits the bandwidth.
FIELD_COUNT, IDS_PER_FIELD, FACTOR_COUNT = 8, 200, 3
BATCH_SIZE, HELD_OUT_COUNT = 64, 5000


def main(sample_count: int) -> None:
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.1, (sample_count + HELD_OUT_COUNT, FIELD_COUNT)) % IDS_PER_FIELD
    ids += np.arange(FIELD_COUNT) * IDS_PER_FIELD
    true_weights = rng.normal(0, 0.4, FIELD_COUNT * IDS_PER_FIELD)
    clicks = (rng.logistic(size=len(ids)) < true_weights[ids].sum(axis=1)).astype("float32")

    def compute_logits(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and their gradients by `rows`. Column 0 is the linear weight."""
        row_gradients = rows.sum(axis=1, keepdims=True) - rows
        interactions = (rows * row_gradients)[..., 1:].sum(axis=(1, 2)) / 2
        row_gradients[..., 0] = 1
        return rows[..., 0].sum(axis=1) + interactions, row_gradients

    def compute_log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(np.logaddexp(0, logits) - labels * logits))

    with ps.connect() as job:
        table = job.sparse("factors", 1 + FACTOR_COUNT, ps.optim.Adagrad(lr=0.05, eps=1e-3))
        for batch in job.batches(sample_count, BATCH_SIZE):
            logits, row_gradients = compute_logits(table.pull(ids[batch]))
            error = (1 / (1 + np.exp(-logits)) - clicks[batch]) / len(batch)
            rows = ps.Rows(ids[batch], error[:, None, None] * row_gradients)
            job.push({table: rows}, loss=compute_log_loss(logits, clicks[batch]))
        if job.rank == 0:
            logits, _ = compute_logits(table.pull(ids[sample_count:]))
            print(json.dumps({"log_loss": compute_log_loss(logits, clicks[sample_count:])}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
