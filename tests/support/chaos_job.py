"""The training script of `run_chaos_job`: it counts its samples and injects the planned faults.

Faults are injected from inside a worker's protocol calls, so that they occur between stage and
commit or during a lease or barrier, instead of mostly in idle time.
"""

import json
import os
import random
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import psstrategy as ps
from psstrategy.launch import read_status
from psstrategy.worker.protocol_hooks import ProtocolEvent

DIRECTORY = Path(sys.argv[1])
PLAN = json.loads((DIRECTORY / "plan.json").read_text())
SAMPLE_COUNT, EPOCH_COUNT, BATCH_SIZE = (
    PLAN["sample_count"],
    PLAN["epoch_count"],
    PLAN["batch_size"],
)


class FaultInjector:
    """Each fault is due at a global step. One worker claims it by creating a marker file."""

    def __init__(self, job: ps.Job) -> None:
        self._probe, self._pending_faults = job.probe, list(enumerate(PLAN["faults"]))
        self._rng = random.Random(f"{PLAN['seed']} {job.rank}")

    def inject_due_fault(self, event: ProtocolEvent) -> None:
        step = self._probe.communicator.global_step
        if (
            not self._pending_faults
            or step < self._pending_faults[0][1]["step"]
            or self._rng.random() > 0.1
        ):
            return
        fault_index, fault = self._pending_faults.pop(0)
        server = fault["server"]
        pid = (
            os.getpid()
            if server is None
            else read_status(DIRECTORY / "run")["servers"][server]["pid"]
        )
        if not pid or not Path(f"/proc/{pid}").exists():  # That server is restarting.
            self._pending_faults.insert(0, (fault_index, fault))
            return
        try:
            (DIRECTORY / f"fault-{fault_index}").touch(exist_ok=False)
            if fault["stop_seconds"] is None:
                os.kill(pid, signal.SIGKILL)
                return
            resume_command = [
                "sh",
                "-c",
                f"sleep {fault['stop_seconds']}; kill -CONT {pid} 2>/dev/null",
            ]
            subprocess.Popen(resume_command)
            os.kill(pid, signal.SIGSTOP)
        except (FileExistsError, ProcessLookupError):
            pass


class EpochCounter:
    completed = 0

    def state_dict(self) -> int:
        return self.completed

    def load_state_dict(self, completed: int) -> None:
        self.completed = completed


def iter_batches(job: ps.Job, epoch: int) -> Iterator[np.ndarray]:
    if not PLAN["reads_files"]:
        return job.batches(SAMPLE_COUNT, BATCH_SIZE, seed=epoch)
    return job.read_batches(
        ps.data.ParquetSource(DIRECTORY / "data"),
        BATCH_SIZE,
        seed=epoch,
        transform=lambda rows: np.array(rows["id"]),
        loader_workers=job.rank % 2,
    )


def main() -> None:
    with ps.connect() as job:
        # Without momentum, Adam moves by exactly `lr`, however sync scales the gradient.
        counting_optimizer = ps.optim.Adam(lr=1, betas=(0, 0), eps=1e-30)
        step_table = job.dense("steps", np.zeros(20_000), counting_optimizer)
        sample_table = job.sparse("samples", 1, counting_optimizer, init_std=0)
        job.track("epochs", epoch_counter := EpochCounter())
        job.probe.add_hook(FaultInjector(job).inject_due_fault)
        for epoch in range(EPOCH_COUNT):
            for batch in iter_batches(job, epoch):
                ids = batch + epoch * SAMPLE_COUNT
                sample_table.pull(ids)
                rows = ps.Rows(ids, -np.ones((len(ids), 1)))
                job.push({step_table: -np.ones(20_000), sample_table: rows})
            epoch_counter.completed += 1
        if job.rank == 0:
            update_counts = sample_table.pull(np.arange(EPOCH_COUNT * SAMPLE_COUNT)).round(3)
            result = {
                "update_counts": np.unique(update_counts).tolist(),
                "step_counts": np.unique(step_table.pull().round(1)).tolist(),
                "epoch_count": epoch_counter.completed,
            }
            (DIRECTORY / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
