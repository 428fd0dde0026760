"""A model that counts how often each sample is trained, and workers that crash and are replaced."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import psstrategy as ps
from tests.cluster import SimulatedCrash, simulate_crash


class SampleCounter:
    """Each push adds 1 to the row of each of its samples, for any scale of the gradient."""

    def __init__(self, job):
        optimizer = ps.optim.Adam(lr=1, betas=(0, 0), eps=1e-30)
        self.job, self.table = job, job.sparse("samples", 1, optimizer, init_std=0)

    def train(self, ids):
        ids = np.asarray(ids).ravel()
        self.job.push({self.table: ps.Rows(ids, -np.ones((len(ids), 1)))})

    def get_histogram(self, sample_count):
        """Return the number of samples for each number of updates."""
        update_counts = self.table.pull(np.arange(sample_count)).ravel().round().astype(int)
        return dict(Counter(update_counts.tolist()))


class Once:
    """A fault that occurs at the first call whose condition holds."""

    def __init__(self, inject_fault=simulate_crash):
        self.inject_fault, self.has_occurred = inject_fault, False

    def __call__(self, job, condition):
        if condition and not self.has_occurred:
            self.has_occurred = True
            self.inject_fault(job)


def save_and_crash(job):
    job.save()
    simulate_crash(job)


def run_with_replacements(cluster, script, mode="sync"):
    """Run `script(job)` as every worker, and again after a crash. Returns results by rank."""

    def run_rank(rank):
        while True:
            with contextlib.suppress(SimulatedCrash), cluster.connect(mode, rank) as job:
                return script(job)

    with ThreadPoolExecutor(cluster.workers) as pool:
        return list(pool.map(run_rank, range(cluster.workers)))
