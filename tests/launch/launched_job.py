"""Real jobs for tests: `psstrategy run` on a script that counts the updates of each sample."""

import os
import subprocess
import sys

import psutil

from psstrategy.launch import read_status
from tests.support.polling import wait_until

COUNTING_SCRIPT = """
import os, pathlib, sys, time
import numpy as np
import psstrategy as ps

SAMPLE_COUNT = 4000
with ps.connect() as job:
    counts = job.dense("counts", np.zeros(SAMPLE_COUNT, "float32"), ps.optim.SGD(lr=1))
    for batch in job.batches(SAMPLE_COUNT, batch_size=4):
        if not pathlib.Path("unthrottled").exists():
            time.sleep(0.2)
        gradient = np.zeros(SAMPLE_COUNT, "float32")
        gradient[batch] = -1
        job.push({counts: gradient}, loss=0.5)
    print("counts", job.rank, *np.unique(counts.pull()))
"""


class LaunchedJob:
    """`COUNTING_SCRIPT` is throttled until `unthrottle`, so that a test can inject faults."""

    def __init__(self, directory, *options, script=COUNTING_SCRIPT, script_args=(), env=None):
        self.directory, self.run_dir = directory, directory / "run"
        (directory / "train.py").write_text(script)
        (directory / "unthrottled").unlink(missing_ok=True)
        command = [sys.executable, "-m", "psstrategy", "run", "--run-dir", "run", *options]
        self.process = subprocess.Popen(
            [*command, "train.py", *script_args],
            cwd=directory,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def wait_for_status(self, condition):
        def get_matching_status():
            assert self.process.poll() is None, self.process.communicate()
            if not (self.run_dir / "status.json").exists():
                return None
            status = read_status(self.run_dir)
            is_current = status["launcher_pid"] == self.process.pid
            return status if is_current and condition(status) else None

        return wait_until(get_matching_status)

    def wait_for_training(self, worker_count=1):
        """Wait until `worker_count` workers have each completed a step, and return the status."""

        def is_training(status):
            workers = status["workers"]
            training_count = sum(
                worker["alive"] and worker.get("steps", 0) > 0 for worker in workers
            )
            return (
                training_count == worker_count
                and all(worker["state"] != "starting" for worker in workers)
                and status["state"] == "running"
            )

        return self.wait_for_status(is_training)

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def unthrottle(self):
        (self.directory / "unthrottled").touch()

    def wait_for_exit(self):
        self.stdout, self.stderr = self.process.communicate(timeout=120)
        return self.process.returncode

    def run_to_completion(self):
        """Assert that each sample was trained once, and return the ranks that finished."""
        self.unthrottle()
        assert self.wait_for_exit() == 0, self.stderr
        lines = [line.split() for line in self.stdout.splitlines()]
        assert all(line[2:] == ["1.0"] for line in lines), self.stdout
        return sorted(int(line[1]) for line in lines)


def assert_all_exit(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(lambda: all(map(has_exited, processes)), 10)
