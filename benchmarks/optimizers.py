"""Times a sync step with each kind of dense optimizer, beside DistributedDataParallel.

    psstrategy run --workers 2 --no-checkpoint benchmarks/optimizers.py

All variants run in the same processes, in interleaved blocks of steps. Prints median milliseconds.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer

BATCH_SIZE, BLOCK_COUNT = 256, 7
STEP_COUNT_PER_WIDTH = {64: 20, 1024: 3}
VARIANTS = {
    "Adam": (torch.optim.Adam, None),
    "Adam, clipped": (torch.optim.Adam, 1.0),
    "RMSprop": (torch.optim.RMSprop, None),
    "NAdam": (torch.optim.NAdam, None),
}


def build_step(job: ps.Job, name: str, width: int, uses_ddp: bool) -> Callable[[], None]:
    optimizer_class, max_norm = VARIANTS[name]
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
    model: nn.Module = nn.Sequential(*layers, nn.Linear(width, 1))
    inputs, targets = torch.randn(BATCH_SIZE, width), torch.randn(BATCH_SIZE, 1)
    optimizer: torch.optim.Optimizer = optimizer_class(model.parameters(), lr=1e-5)
    if uses_ddp:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        optimizer = DistributedOptimizer(optimizer, model, job, max_norm, prefix=f"{name} {width}")

    def run_step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        if uses_ddp and max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()

    return run_step


def time_variants(job: ps.Job, width: int, step_count: int) -> None:
    keys = [(name, uses_ddp) for name in VARIANTS for uses_ddp in (False, True)]
    steps = {(name, uses_ddp): build_step(job, name, width, uses_ddp) for name, uses_ddp in keys}
    milliseconds: dict[tuple[str, bool], list[float]] = {key: [] for key in keys}
    for _ in range(BLOCK_COUNT):
        for key, run_step in steps.items():
            run_step()
            start_time = time.perf_counter()
            for _ in range(step_count):
                run_step()
            milliseconds[key].append((time.perf_counter() - start_time) * 1000 / step_count)
    for name in VARIANTS if job.rank == 0 else ():
        own, ddp = (statistics.median(milliseconds[name, uses_ddp]) for uses_ddp in (False, True))
        print(f"width {width:4}  {name:14} {own:7.2f} ms  DDP {ddp:7.2f} ms  ratio {own / ddp:.2f}")


def main() -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with ps.connect() as job:
        first_pid = job.all_gather(np.array(os.getpid()))[0]
        store_path = Path(tempfile.gettempdir()) / f"psstrategy-benchmark-{first_pid}"
        distributed.init_process_group(
            "gloo", store_path.as_uri(), rank=job.rank, world_size=job.num_workers
        )
        for width, step_count in STEP_COUNT_PER_WIDTH.items():
            time_variants(job, width, step_count)
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
