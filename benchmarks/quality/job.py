"""Train each model with each seed in one job, because starting PyTorch takes as long as training.

psstrategy run job.py DIRECTORY, where DIRECTORY has `cases.json` and one `MODEL.npz` per model.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import psstrategy as ps
from benchmarks.quality import models
from benchmarks.quality.datasets import Dataset
from psstrategy.torch import DistributedOptimizer


def train_model(job: ps.Job, model_name: str, seed: int, dataset: Dataset) -> torch.nn.Module:
    torch.manual_seed(seed)
    model = getattr(models, model_name)(seed)
    torch.manual_seed(1000 * seed + job.rank)  # Each worker has its own dropout masks.
    prefix = f"{model_name}-{seed}"
    optimizer = DistributedOptimizer(model.create_optimizer(), model, job, prefix=prefix)
    initial_lr = optimizer.param_groups[0]["lr"]
    ids, labels = map(torch.from_numpy, dataset)
    batch_size = model.global_batch_size // job.num_workers
    for batch in job.batches(dataset.train_count, batch_size, model.epoch_count, seed=seed):
        for group in optimizer.param_groups:
            group["lr"] = initial_lr * (1 - job.progress)
        optimizer.zero_grad()
        loss = model.compute_loss(ids[batch], labels[batch])
        loss.backward()
        optimizer.step(loss)
    return model


def main(directory: Path) -> None:
    torch.set_num_threads(1)
    with ps.connect() as job:
        for model_name, seed in json.loads((directory / "cases.json").read_text()):
            dataset = Dataset(**np.load(directory / f"{model_name}.npz"))
            model = train_model(job, model_name, seed, dataset)
            if job.rank == 0:
                with torch.no_grad():
                    scores = model.eval()(torch.from_numpy(dataset.ids[dataset.train_count :]))
                np.save(directory / f"{model_name}-{seed}.npy", scores.numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
