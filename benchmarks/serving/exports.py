"""The time, memory, size and test AUC of exports in each dtype."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import psstrategy as ps
from benchmarks.serving.trainer import Trainer
from psstrategy.checkpoint import export_checkpoint, load_export
from psstrategy.checkpoint.row_encoding import EXPORT_DTYPES

_EXPORT_SCRIPT = """
import re, sys
from psstrategy.checkpoint import export_checkpoint
export_checkpoint(sys.argv[1], dtype=sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure_exports(directory: Path, args: argparse.Namespace) -> None:
    with ps.connect(checkpoint_dir=directory) as job:
        Trainer(job, args.rows)
    for dtype in EXPORT_DTYPES:
        start_time = time.perf_counter()
        peak_kib = subprocess.check_output([sys.executable, "-c", _EXPORT_SCRIPT, directory, dtype])
        export_time = time.perf_counter()
        load_export(directory).lookup("rows", [0])
        print(
            f"{dtype}: {(directory / 'export.safetensors').stat().st_size / 1e6:.0f} MB in "
            f"{export_time - start_time:.1f} s with {int(peak_kib) * 1024 / 1e6:.0f} MB of memory; "
            f"loaded in {1000 * (time.perf_counter() - export_time):.0f} ms"
        )


def measure_quality(directory: Path, args: argparse.Namespace) -> None:
    import torch

    from benchmarks.quality import datasets, models
    from examples.clicks import compute_auc
    from psstrategy import torch as pst

    dataset = datasets.load_clicks(args.data)
    ids, labels = map(torch.from_numpy, dataset)
    model = models.DeepFm(seed=0, dim=64)
    with ps.connect(checkpoint_dir=directory) as job:
        optimizer = pst.DistributedOptimizer(model.create_optimizer(), model, job)
        for batch in job.batches(dataset.train_count, model.global_batch_size, model.epoch_count):
            optimizer.zero_grad()
            model.compute_loss(ids[batch], labels[batch]).backward()
            optimizer.step()
    for dtype in EXPORT_DTYPES:
        path = Path(export_checkpoint(directory, dtype=dtype).path)
        with torch.no_grad():
            scores = pst.load_export(models.DeepFm(seed=0, dim=64), path)(
                ids[dataset.train_count :]
            )
        auc = compute_auc(np.asarray(labels[dataset.train_count :]), scores.numpy())
        print(f"{dtype}: AUC {auc:.5f}, {path.stat().st_size:,} bytes")
