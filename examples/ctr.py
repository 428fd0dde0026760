"""A factorisation machine for clicks, in NumPy. Prints its held-out AUC.

psstrategy run --workers 2 --servers 2 examples/ctr.py
psstrategy run --workers 4 --strategy geo examples/ctr.py --data clicks.csv --label clicked
"""

import argparse

import clicks
import numpy as np

import psstrategy as ps


def compute_logits(bias: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`rows` has shape [samples, fields, 1 + factors], with each id's linear weight first."""
    factors = rows[:, :, 1:]
    interactions = (factors.sum(1) ** 2).sum(1) - np.einsum("sfk,sfk->s", factors, factors)
    return bias + rows[:, :, 0].sum(1) + interactions / 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    clicks.add_data_arguments(parser)
    parser.add_argument("--batch-size", type=int, default=256, help="per worker")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--factors", type=int, default=8)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--l2", type=float, default=0.003, help="penalty on the factors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    args = parser.parse_args()
    train, test = clicks.load_datasets(args)

    with ps.connect() as job:
        optimizer = ps.optim.Adagrad(lr=args.lr, initial_accumulator_value=1e-5)
        bias = job.dense("bias", np.zeros((), "float32"), optimizer)
        table = job.sparse("rows", 1 + args.factors, optimizer)
        for batch in job.batches(len(train.labels), args.batch_size, args.epochs):
            ids, labels = train.ids[batch], train.labels[batch]
            rows = table.pull(ids)
            logits = compute_logits(bias.pull(), rows)
            loss = np.mean(np.logaddexp(0, logits) - labels * logits)
            logit_gradient = (0.5 + 0.5 * np.tanh(logits / 2) - labels) / len(batch)
            # A factor's gradient is the sum of the other fields' factors.
            gradient = logit_gradient[:, None, None] * (rows.sum(1, keepdims=True) - rows)
            gradient += args.l2 / len(batch) * rows
            gradient[:, :, 0] = logit_gradient[:, None]
            job.push({bias: logit_gradient.sum(), table: ps.Rows(ids, gradient)}, loss=loss)
        if job.rank == 0:
            auc = clicks.compute_auc(test.labels, compute_logits(bias.pull(), table.pull(test.ids)))
            job.log(auc=auc)
            print(f"test AUC {auc:.4f}")


if __name__ == "__main__":
    main()
