"""`version-1/` was written by `run_job`, interrupted at its 7th batch. Never regenerate it."""

import shutil
from pathlib import Path

import numpy as np

import psstrategy as ps
from tests.cluster import Counter


def run_job(checkpoint_directory, interrupted_batch=None):
    with ps.connect(checkpoint_dir=checkpoint_directory) as job:
        optimizer = ps.optim.Adam(lr=ps.optim.StepDecay(0.1, 4, 0.5))
        weight, rows = job.dense("w", np.ones(3), optimizer), job.sparse("rows", 2, optimizer)
        job.track("batches", batch_counter := Counter())
        for epoch in range(3):
            for batch in job.batches(10, 2, seed=epoch):
                if batch_counter.value == interrupted_batch:
                    raise KeyboardInterrupt
                job.push(
                    {
                        weight: weight.pull() * batch.sum(),
                        rows: ps.Rows(batch, rows.pull(batch) + 1),
                    }
                )
                batch_counter.value += 1
        return np.r_[weight.pull(), rows.pull(np.arange(10)).ravel(), batch_counter.value, job.step]


def test_version_1_checkpoint_resumes_to_the_same_result(tmp_path):
    checkpoint_directory = shutil.copytree(
        Path(__file__).with_name("version-1"), tmp_path / "saved"
    )
    # The checkpoint is past batch 3, so only a job that ignored it would stop there.
    np.testing.assert_allclose(
        run_job(checkpoint_directory, interrupted_batch=3), run_job(None), rtol=1e-6
    )
