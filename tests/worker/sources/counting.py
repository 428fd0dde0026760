"""A script that counts how often each row id is trained."""

import numpy as np

import psstrategy as ps

# Each push changes a row by exactly 1, for any scale of its gradient.
COUNTING_OPTIMIZER = ps.optim.Adam(lr=1, betas=(0, 0), eps=1e-30)


class RowCounter:
    def __init__(self, job):
        self._job, self._table = job, job.sparse("rows", 1, COUNTING_OPTIMIZER, init_std=0)
        self.batches = []

    def push_batch(self, batch):
        ids = batch["id"].to_numpy()
        self.batches.append(ids.tolist())
        self._job.push({self._table: ps.Rows(ids, -np.ones((len(ids), 1)))})

    def train(self, source, batch_size=4, before_step=lambda step: None, **options):
        for step, batch in enumerate(self._job.read_batches(source, batch_size, **options)):
            before_step(step)
            self.push_batch(batch)
        return self

    def pull_counts(self, row_count):
        return self._table.pull(np.arange(row_count)).ravel().round(3).tolist()
