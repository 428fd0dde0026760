"""The training script of `adaptive_batching`: one training run per configuration of a sweep.

Worker 0 records the weights of every step. After the timer stops, it searches them for the first
that reached the target loss.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import psstrategy as ps

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 4096
EVALUATION_INTERVAL_SECONDS = 0.1


class Recipe(NamedTuple):
    optimizer_class: type[ps.optim.Optimizer]
    learning_rate: float
    target_loss: float  # On the training rows.


class BatchConfig(NamedTuple):
    batch_size: int
    max_batch_size: int | None = None
    learning_rate_factor: float = 1
    timeout_seconds: float = 10


RECIPES = {
    "adagrad": Recipe(ps.optim.Adagrad, 0.1, 0.29),
    "adam": Recipe(ps.optim.Adam, 0.01, 0.285),
    "sgd": Recipe(ps.optim.SGD, 0.3, 0.33),
}
# The fixed configurations that adaptive batching is compared with.
SWEEPS = {
    "sizes": {
        str(size): BatchConfig(size)
        for size in (MIN_BATCH_SIZE, 128, 512, 1024, 2048, MAX_BATCH_SIZE)
    },
    "rates": {
        f"{size} at {factor}x": BatchConfig(size, learning_rate_factor=factor, timeout_seconds=1.2)
        for size in (512, 2048)
        for factor in (2, 4, 8)
    },
}


class AdultDataset:
    """UCI Adult, with one id per value of each column."""

    def __init__(self, path: str) -> None:
        frame = pd.read_csv(path).drop(columns="fnlwgt")
        self.labels = frame.pop("label").to_numpy("float32")
        codes = np.column_stack([pd.factorize(frame[name])[0] for name in frame])
        self.ids = codes + np.r_[0, np.cumsum(codes.max(axis=0) + 1)[:-1]]
        self.all_ids = np.arange(self.ids.max() + 1)
        row_offsets = np.arange(len(frame) + 1) * frame.shape[1]
        self._matrix = csr_array((np.ones(self.ids.size, "float32"), self.ids.ravel(), row_offsets))

    def compute_loss(self, weights: np.ndarray) -> float:
        logits = self._matrix @ weights
        return float(np.mean(np.log1p(np.exp(logits)) - self.labels * logits))


def train_to_target(
    job: ps.Job, data: AdultDataset, recipe: Recipe, config: BatchConfig, seed: int, stop_path: Path
) -> float:
    """Return the seconds to the target, or infinity. Worker 0 stops all loops with `stop_path`."""
    optimizer = recipe.optimizer_class(lr=recipe.learning_rate * config.learning_rate_factor)
    table = job.sparse(stop_path.name, 1, optimizer, init_std=0)
    history, start_time, next_evaluation_seconds = [], None, EVALUATION_INTERVAL_SECONDS
    for batch in job.batches(
        len(data.labels),
        config.batch_size,
        epochs=10_000,
        seed=seed,
        max_batch_size=config.max_batch_size,
    ):
        start_time = start_time or time.perf_counter()
        weights = table.pull(data.all_ids)[:, 0].copy()
        history.append((seconds := time.perf_counter() - start_time, weights))
        if job.rank == 0 and seconds > next_evaluation_seconds:
            if seconds > config.timeout_seconds or data.compute_loss(weights) < recipe.target_loss:
                stop_path.touch()
            next_evaluation_seconds += EVALUATION_INTERVAL_SECONDS
            start_time = time.perf_counter() - seconds  # The evaluation is not timed.
        if stop_path.exists():
            break
        ids = data.ids[batch]
        errors = (0.5 + 0.5 * np.tanh(weights[ids].sum(1) / 2) - data.labels[batch]) / len(batch)
        job.push({table: ps.Rows(ids, np.repeat(errors, ids.shape[1]).reshape(*ids.shape, 1))})
    job.barrier()
    if job.rank:
        return math.inf
    candidates = history[len(history) // 8 :]
    for seconds, weights in [*candidates[:: len(candidates) // 100 + 1], history[-1]]:
        if data.compute_loss(weights) < recipe.target_loss:
            return seconds
    return math.inf


def main(data_path: str, recipe: str, sweep: str, seed: int, directory: Path) -> None:
    data = AdultDataset(data_path)
    configs = {"adaptive": BatchConfig(MIN_BATCH_SIZE, MAX_BATCH_SIZE), **SWEEPS[sweep]}
    with ps.connect() as job:
        # Loads the kernels, in too few steps to give the coordinator a noise estimate.
        warmup_table = job.sparse("warmup", 1, ps.optim.SGD(lr=0))
        for batch in job.batches(20 * job.num_workers, 1):
            job.push({warmup_table: ps.Rows(batch, warmup_table.pull(batch))})
        seconds = {
            name: train_to_target(
                job, data, RECIPES[recipe], config, seed, directory / f"stop-{index}"
            )
            for index, (name, config) in enumerate(configs.items())
        }
        if job.rank == 0:
            (directory / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), Path(sys.argv[5]))
