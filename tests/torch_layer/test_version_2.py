"""A fixture in format version 2, with a typed buffer and the state of a local optimizer.

Never regenerate it: it represents users' existing checkpoints. It is `run_job` after one epoch.
"""

import shutil
from pathlib import Path

import torch
from torch import nn, optim

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer

FIXTURE_DIRECTORY = Path(__file__).with_name("version-2")


def run_job(checkpoint_directory, epoch_count):
    """Rprop doubles its step each time, so the weight shows whether its state was restored."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model.register_buffer("count", torch.tensor(0))
    with ps.connect(checkpoint_dir=checkpoint_directory) as job:
        optimizer = DistributedOptimizer(optim.Rprop(model.parameters(), 1, (0.5, 2)), model, job)
        step_count = 0
        for _ in job.batches(2, 1, epochs=epoch_count):
            model.weight.grad = torch.ones(1, 1)
            model.count += 2**40 + 1
            optimizer.step()
            step_count += 1
    return step_count, model.weight.item(), model.count.item()


def test_version_2_resumes_with_its_buffer_and_optimizer_state(tmp_path):
    fixture_copy = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy")
    assert run_job(fixture_copy, 2) == (2, -15, 4 * (2**40 + 1))
