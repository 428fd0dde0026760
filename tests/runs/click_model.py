"""A small click model to record real runs with. `--logit-noise` degrades it."""

import argparse

import numpy as np

import psstrategy as ps

parser = argparse.ArgumentParser()
parser.add_argument("--samples", type=int, default=40_000)
parser.add_argument("--logit-noise", type=float, default=0.0, help="standard deviation")
args = parser.parse_args()

rng = np.random.default_rng(0)
ids = rng.zipf(1.3, (args.samples, 4)) % 200 + 200 * np.arange(4)
clicked = rng.logistic(size=args.samples) < rng.normal(size=800)[ids].sum(axis=1)
logit_noise = args.logit_noise * rng.normal(size=args.samples)

with ps.connect() as job:
    weights = job.sparse("weights", dim=1, optimizer=ps.optim.Adagrad(lr=0.3))
    for batch_index, batch in enumerate(job.batches(args.samples, batch_size=64)):
        logits = weights.pull(ids[batch]).sum(axis=(1, 2)) + logit_noise[batch]
        gradient = (1 / (1 + np.exp(-logits)) - clicked[batch]) / len(batch)
        loss = np.mean(np.logaddexp(0, logits) - clicked[batch] * logits)
        job.push({weights: ps.Rows(ids[batch].ravel(), gradient.repeat(4)[:, None])}, loss=loss)
        if batch_index % 50 == 0:
            job.log(accuracy=np.mean((logits > 0) == clicked[batch]))
