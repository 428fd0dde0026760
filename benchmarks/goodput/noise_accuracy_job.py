"""The training script of `noise_accuracy`: it pushes gradients with a known noise scale."""

import sys

import numpy as np

import psstrategy as ps

SAMPLE_COUNT, DIM, ID_COUNT = 1 << 16, 64, 1000


class SampleGradients:
    """A fixed dense gradient and one sparse row per sample: `signal` plus unit Gaussian noise."""

    def __init__(self, signal: float) -> None:
        rng = np.random.default_rng(0)
        self.dense = signal + rng.standard_normal((SAMPLE_COUNT, DIM))
        self.ids = rng.zipf(1.3, SAMPLE_COUNT) % ID_COUNT
        self.rows = 3 * signal + rng.standard_normal((SAMPLE_COUNT, DIM))

    def compute_noise_scale(self) -> float:
        mean_rows = np.zeros((ID_COUNT, DIM))
        np.add.at(mean_rows, self.ids, self.rows / SAMPLE_COUNT)
        squared_mean_norm = np.sum(self.dense.mean(0) ** 2) + np.sum(mean_rows**2)
        mean_squared_norm = (np.sum(self.dense**2) + np.sum(self.rows**2)) / SAMPLE_COUNT
        return mean_squared_norm / squared_mean_norm - 1


def main(signal: float) -> None:
    gradients = SampleGradients(signal)
    with ps.connect() as job:
        dense_table = job.dense("dense", np.zeros(DIM), ps.optim.SGD())
        sparse_table = job.sparse("rows", DIM, ps.optim.SGD())
        for batch in job.batches(SAMPLE_COUNT, 128, epochs=10):
            rows = ps.Rows(gradients.ids[batch], gradients.rows[batch] / len(batch))
            job.push({dense_table: gradients.dense[batch].mean(0), sparse_table: rows})


if __name__ == "__main__":
    main(float(sys.argv[1]))
