"""DeepFM (Guo et al., 2017) for clicks, in PyTorch. Prints its held-out AUC.

psstrategy run --workers 2 --servers 2 examples/deepfm.py
psstrategy run --workers 2 --strategy geo examples/deepfm.py --data clicks.csv --label clicked
"""

import argparse

import clicks
import torch
from torch import nn

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer, Embedding


class DeepFM(nn.Module):
    def __init__(self, field_count: int, dim: int = 8, hidden_size: int = 64) -> None:
        super().__init__()
        self.weights = Embedding(1)
        self.factors = Embedding(dim)
        self.deep = nn.Sequential(
            nn.Linear(field_count * dim, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 1)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        factors = self.factors(ids)
        interactions = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        return self.weights(ids).sum((1, 2)) + interactions + self.deep(factors.flatten(1))[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    clicks.add_data_arguments(parser)
    parser.add_argument("--batch-size", type=int, default=256, help="per worker")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.05)
    args = parser.parse_args()
    train, test = clicks.load_datasets(args)
    ids, labels = torch.from_numpy(train.ids), torch.from_numpy(train.labels)

    torch.manual_seed(0)
    model = DeepFM(field_count=ids.shape[1])
    adagrad = torch.optim.Adagrad(model.parameters(), args.lr, initial_accumulator_value=1e-4)
    with ps.connect() as job:
        optimizer = DistributedOptimizer(adagrad, model, job)
        for batch in job.batches(len(labels), args.batch_size, args.epochs):
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch])
            if (upcoming := job.upcoming_batch) is not None:
                optimizer.prefetch(ids[upcoming])
            loss.backward()
            optimizer.step(loss)
        if job.rank == 0:
            with torch.no_grad():
                auc = clicks.compute_auc(
                    test.labels, model.eval()(torch.from_numpy(test.ids)).numpy()
                )
            job.log(auc=auc)
            print(f"test AUC {auc:.4f}")


if __name__ == "__main__":
    main()
