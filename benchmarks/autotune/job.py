"""Three training workloads for the autotuner's benchmark.

The models, gradients and traffic are real. Most compute is a sleep, so that on two cores the
workers run as if each had a core.

psstrategy run --workers 2 benchmarks/autotune/job.py straggler
"""

import sys
import time

import numpy as np

import psstrategy as ps

SAMPLE_COUNT, EPOCH_COUNT, BATCH_SIZE = 9_000, 3, 128


def simulate_compute(batch: np.ndarray, slowdown: float = 1) -> None:
    time.sleep(slowdown * (0.003 + 70e-6 * len(batch)))


def train_embedding(job: ps.Job, field_count: int, dim: int, slowdown: float = 1) -> None:
    """Logistic regression on the sum of the rows of Zipf-distributed ids."""
    rng = np.random.default_rng(0)
    ids_per_field = 500
    ids = rng.zipf(1.2, (SAMPLE_COUNT, field_count)) % ids_per_field + ids_per_field * np.arange(
        field_count
    )
    true_logits = rng.normal(0, 4 / field_count**0.5, field_count * ids_per_field)[ids].sum(1)
    labels = (true_logits - true_logits.mean() + rng.logistic(size=SAMPLE_COUNT) > 0).astype(
        "float32"
    )
    output_weights = np.full(dim, 1 / dim, "float32")
    table = job.sparse("rows", dim, ps.optim.Adagrad(lr=0.05))
    for batch in job.batches(SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT):
        logits = (table.pull(ids[batch]) @ output_weights).sum(1)
        loss = np.mean(np.logaddexp(0, logits) - labels[batch] * logits)
        logit_gradients = (0.5 + 0.5 * np.tanh(logits / 2) - labels[batch]) / len(batch)
        gradient = np.broadcast_to(
            logit_gradients[:, None, None] * output_weights, (len(batch), field_count, dim)
        )
        simulate_compute(batch, slowdown)
        job.push({table: ps.Rows(ids[batch], gradient)}, loss=loss)


def train_dense(job: ps.Job) -> None:
    """Ill-conditioned least squares, with 2 MB of unused weights that only add traffic."""
    rng = np.random.default_rng(0)
    scales = np.geomspace(1, 0.05, 32, dtype="float32")
    features = rng.standard_normal((SAMPLE_COUNT, 32), "float32") * scales
    targets = features @ rng.standard_normal(32, "float32") + 0.5 * rng.standard_normal(
        SAMPLE_COUNT, "float32"
    )
    optimizer = ps.optim.SGD(lr=0.15)
    weights = job.dense("weights", np.zeros(32, "float32"), optimizer)
    padding_values = np.full(500_000, 1e-3, "float32")
    padding_table = job.dense("padding_table", padding_values, optimizer)
    padding_buffer = np.empty_like(padding_values)
    for batch in job.batches(SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT):
        errors = features[batch] @ weights.pull() - targets[batch]
        padding_table.pull(out=padding_buffer)
        simulate_compute(batch)
        gradients = {
            weights: features[batch].T @ errors / len(batch),
            padding_table: padding_values,
        }
        job.push(gradients, loss=np.mean(errors**2) / 2)


WORKLOADS = {
    "embedding": lambda job: train_embedding(job, field_count=26, dim=32),
    "dense": train_dense,
    "straggler": lambda job: train_embedding(
        job, field_count=8, dim=4, slowdown=2 if job.rank == 1 else 0.5
    ),
}

if __name__ == "__main__":
    with ps.connect() as job:
        WORKLOADS[sys.argv[1]](job)
