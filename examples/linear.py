"""Linear regression with a learned bias for each of 100 users, in NumPy.

python examples/linear.py
psstrategy run --workers 2 --servers 2 examples/linear.py
"""

import numpy as np

import psstrategy as ps

rng = np.random.default_rng(0)
x = rng.standard_normal((4096, 16), dtype="float32")
ids = rng.integers(0, 100, len(x))
y = x @ np.linspace(-1, 1, 16) + rng.standard_normal(100)[ids]

with ps.connect(ps.StrategyFactory.create_sync_strategy()) as job:
    w = job.dense("w", np.zeros(16, "float32"), ps.optim.SGD(lr=0.1))
    bias = job.sparse("bias", dim=1, optimizer=ps.optim.Adagrad(lr=0.3))
    for batch in job.batches(len(y), batch_size=64, epochs=10):
        error = x[batch] @ w.pull() + bias.pull(ids[batch])[:, 0] - y[batch]
        output_gradient = error / len(batch)
        gradients = {
            w: x[batch].T @ output_gradient,
            bias: ps.Rows(ids[batch], output_gradient[:, None]),
        }
        job.push(gradients, loss=np.mean(error**2) / 2)
    if job.rank == 0:
        print(w.pull().round(3))
