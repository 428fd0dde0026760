"""The PyTorch model of the collection workloads, around any system's pooled tables."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.compare.client import Client, CollectionRound
from benchmarks.compare.workloads import FIELD_COUNT, HIDDEN_SIZE, BagBatch

FEATURE_NAMES = [f"feature_{index}" for index in range(FIELD_COUNT)]
NETWORK_LR = 0.01

Forward = Callable[[Any], torch.Tensor]


class CollectionClient(Client):
    def build_model(
        self, dim: int, network: torch.nn.Module
    ) -> tuple[Forward, Forward, torch.optim.Optimizer]:
        """Return the functions from features to pooled rows and on to logits, and the optimizer."""
        raise NotImplementedError

    def convert_features(self, ids: torch.Tensor, lengths: torch.Tensor) -> Any:
        """Return the system's input for one batch. This is not timed."""
        raise NotImplementedError

    def set_up_collection(self, dim: int, batches: list[BagBatch]) -> CollectionRound:
        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.Linear(FIELD_COUNT * dim, HIDDEN_SIZE),
            torch.nn.ReLU(),
            torch.nn.Linear(HIDDEN_SIZE, 1),
        )
        self._pool, self._compute_logits, optimizer = self.build_model(dim, network)
        tensor_batches = [map(torch.from_numpy, batch) for batch in batches]
        self._batches = [
            (self.convert_features(ids, lengths), labels) for ids, lengths, labels in tensor_batches
        ]

        def run_round(batch_index: int) -> None:
            optimizer.zero_grad()
            self._compute_loss(batch_index)[1].backward()
            optimizer.step()

        return run_round

    def evaluate_batch(self, batch_index: int) -> tuple[np.ndarray, float]:
        with torch.no_grad():
            pooled, loss = self._compute_loss(batch_index)
        return pooled.numpy().copy(), loss.item()

    def _compute_loss(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        features, labels = self._batches[batch_index]
        logits = self._compute_logits(pooled := self._pool(features)).view(-1)
        return pooled, torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
