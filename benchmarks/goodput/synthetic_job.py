"""A training script with the traffic and compute time of one of several workloads."""

import sys
import time

import numpy as np

import psstrategy as ps

# The dense size, the ids per sample, and the compute seconds per batch and per sample. All but the
# last two sleep instead of computing, like a worker that waits for an accelerator.
WORKLOADS = {
    "dense": (500_000, 0, 8e-3, 4e-5),
    "clicks": (20_000, 26, 3e-3, 2e-5),
    "small": (2_000, 2, 1e-3, 1.5e-5),
    "wide": (150_000, 10, 15e-3, 5e-5),
    "matmul": (50_000, 0, 0, 0),
    "matmul-clicks": (10_000, 8, 0, 0),
}
DIM = 16
DURATION_SECONDS = 2.4
WARMUP_STEP_COUNT = 3


def main(workload: str, batch_size: int) -> None:
    dense_size, field_count, seconds_per_batch, seconds_per_sample = WORKLOADS[workload]
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.2, (1 << 13, field_count)) % 20_000 + np.arange(field_count) * 20_000
    gradient = np.full(dense_size, 1e-3, "float32")
    layer = rng.standard_normal((DIM * 32, DIM * 32), "float32")
    with ps.connect() as job:
        dense_table = job.dense("dense", np.zeros(dense_size, "float32"), ps.optim.Adagrad(0.01))
        sparse_table = job.sparse("rows", DIM, ps.optim.Adagrad(0.01)) if field_count else None
        deadline = np.inf
        for step, batch in enumerate(job.batches(2**30, batch_size, shuffle=False)):
            dense_table.pull()
            gradients = {dense_table: gradient}
            if sparse_table:
                batch_ids = ids[batch % len(ids)]
                gradients[sparse_table] = ps.Rows(batch_ids, sparse_table.pull(batch_ids))
            if seconds_per_batch:
                time.sleep(seconds_per_batch + seconds_per_sample * len(batch))
            else:
                np.tanh(layer[batch % len(layer)] @ layer) @ layer
            job.push(gradients)
            if step == WARMUP_STEP_COUNT:
                deadline = time.monotonic() + DURATION_SECONDS
            if time.monotonic() > deadline:
                break


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
