"""The models, each with its optimizer and loss. All modes use the same hyperparameters."""

import torch
import torch.nn.functional as F
from torch import nn

import psstrategy as ps
from benchmarks.quality.datasets import HISTORY_LENGTH
from psstrategy.torch import Embedding


class QualityModel(nn.Module):
    global_batch_size: int
    epoch_count: int

    def create_optimizer(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def compute_loss(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(self(ids), labels)


class DeepFm(QualityModel):
    """With BatchNorm and dropout. Adam, with L2 on the rows."""

    global_batch_size, epoch_count = 4096, 8

    def __init__(self, seed: int, field_count: int = 5, dim: int = 10, width: int = 64) -> None:
        super().__init__()
        self.linear = Embedding(1, init_std=1e-4, seed=seed)
        self.factors = Embedding(dim, init_std=1e-4, seed=seed)
        self.deep = nn.Sequential()
        for size in (field_count * dim, width):
            self.deep.extend(
                [nn.Linear(size, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)]
            )
        self.deep.append(nn.Linear(width, 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        factors = self.factors(ids)
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        return self.linear(ids).sum((1, 2)) + pairs + self.deep(factors.flatten(1))[:, 0]

    def create_optimizer(self) -> torch.optim.Optimizer:
        rows = {"params": [self.linear.weight, self.factors.weight], "weight_decay": 0.05}
        return torch.optim.Adam([rows, {"params": self.deep.parameters()}], lr=0.005)


class MatrixFactorization(QualityModel):
    """Rows only: a bias and 16 factors each. Adagrad, with L2 in the loss."""

    global_batch_size, epoch_count = 2048, 8

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.rows = Embedding(17, init_std=0.05, seed=seed)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._predict_ratings(self.rows(ids))

    def compute_loss(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        rows = self.rows(ids)
        penalty = 0.1 * rows.square().sum() / len(ids)
        return F.mse_loss(self._predict_ratings(rows), labels) + penalty

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.1)

    def _predict_ratings(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, :, 0].sum(1) + (rows[:, 0, 1:] * rows[:, 1, 1:]).sum(1)


class TwoTower(QualityModel):
    """A history tower and a film tower on one table. AdamW, and RowWiseAdagrad on the rows."""

    global_batch_size, epoch_count = 2048, 3

    def __init__(self, seed: int, dim: int = 16, width: int = 32) -> None:
        super().__init__()
        self.films = Embedding(dim, ps.optim.RowWiseAdagrad(lr=0.05), init_std=0.05, seed=seed)
        self.position_weights = nn.Parameter(torch.zeros(HISTORY_LENGTH))
        self.history_tower, self.film_tower = (
            nn.Sequential(nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, dim)) for _ in range(2)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.films(ids)
        history, film = self.position_weights.softmax(0) @ rows[:, :-1], rows[:, -1]
        return ((history + self.history_tower(history)) * (film + self.film_tower(film))).sum(1)

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.005)
