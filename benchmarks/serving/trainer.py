"""A job with one large table. As a script, it trains at a fixed rate until it is terminated."""

import sys
import time

import numpy as np

import psstrategy as ps

DIM = 16
_FILL_BATCH_SIZE = 100_000
_BATCH_SIZE, _STEP_SECONDS = 2000, 0.02


class Trainer:
    def __init__(self, job: ps.Job, row_count: int) -> None:
        self._job, self._row_count, self._generator = job, row_count, np.random.default_rng(0)
        self._table = job.sparse("rows", DIM, ps.optim.Adagrad(lr=0.1))
        for start in range(0, row_count, _FILL_BATCH_SIZE):
            job.push(
                self._make_gradients(np.arange(start, min(start + _FILL_BATCH_SIZE, row_count)))
            )
        job.save()

    def update_rows(self, count: int) -> None:
        ids = self._generator.choice(self._row_count, count, replace=False)
        self._job.push(self._make_gradients(ids))

    def _make_gradients(self, ids: np.ndarray) -> dict:
        return {self._table: ps.Rows(ids, np.ones((len(ids), DIM), np.float32))}


def main(checkpoint_directory: str, row_count: int) -> None:
    with ps.connect(checkpoint_dir=checkpoint_directory, checkpoint_every=1) as job:
        trainer = Trainer(job, row_count)
        while True:
            trainer.update_rows(_BATCH_SIZE)
            print(job.step, time.time(), flush=True)
            time.sleep(_STEP_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
