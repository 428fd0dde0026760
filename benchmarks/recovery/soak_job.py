"""The training script of `soak`: an endless stream of ids through a bounded table."""

import time

import numpy as np

import psstrategy as ps

with ps.connect() as job:
    weights = job.dense("weights", np.zeros(100_000), ps.optim.Adam())
    rows = job.sparse("rows", 16, ps.optim.Adagrad(), max_rows=200_000)
    for batch in job.batches(2**40, 256, shuffle=False):
        ids = np.concatenate([batch, batch % 1000])
        job.push({weights: weights.pull() - 1, rows: ps.Rows(ids, rows.pull(ids) - 1)}, loss=1.0)
        time.sleep(0.01)  # Simulated compute time.
