"""The workloads and their data, which are the same for every system."""

from dataclasses import dataclass

import numpy as np

# A power of two, so that dense sums are exact in float32 and count the applied pushes.
SGD_LR = 2.0**-10
ADAGRAD_LR, ADAGRAD_INITIAL_ACCUMULATOR = 0.05, 0.1
EMBEDDING_DIM, FIELD_COUNT, IDS_PER_FIELD = 16, 26, 1_000_000
ROW_COUNT = FIELD_COUNT * IDS_PER_FIELD
BATCH_COUNT = 64
FILL_ROW_COUNT, FILL_BATCH_SIZE = 5_000_000, 100_000
HIDDEN_SIZE = 64
ROWS_PER_TABLE = 200_000

BagBatch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Ids and lengths, ordered by field and then by sample, and labels."""


@dataclass(frozen=True)
class Workload:
    kind: str
    unit: str
    tensor_sizes: tuple[int, ...] = ()
    batch_size: int = 0
    dim: int = EMBEDDING_DIM
    max_bag_length: int = 1

    @property
    def units_per_round(self) -> int:
        return self.batch_size * FIELD_COUNT if self.kind == "sparse" else self.batch_size or 1


# In execution order: start-up needs new processes, and sparse-fill a server with no freed memory.
WORKLOADS = {
    "start-up": Workload("start-up", "s", tensor_sizes=(2**20,)),
    "sparse-fill": Workload("fill", "ids/s"),
    "dense-4MB": Workload("dense", "rounds/s", tensor_sizes=(2**20,)),
    "dense-64MB": Workload("dense", "rounds/s", tensor_sizes=(2**24,)),
    "dense-many": Workload("dense", "rounds/s", tensor_sizes=(1024,) * 200),
    "sparse-512": Workload("sparse", "ids/s", batch_size=512),
    "sparse-4096": Workload("sparse", "ids/s", batch_size=4096),
    "ctr": Workload("ctr", "samples/s", batch_size=512),
    "tables-26": Workload("collection", "samples/s", batch_size=512),
    "bags-26": Workload("collection", "samples/s", batch_size=512, dim=64, max_bag_length=15),
}


def make_dense_gradient(size: int, rank: int) -> np.ndarray:
    """Return small integers that depend on the index and on `rank`."""
    return ((np.arange(size, dtype=np.int32) % 7 + 1) * (rank + 1)).astype(np.float32)


def make_id_batches(batch_size: int, rank: int) -> np.ndarray:
    """Return Zipf(1.1) ids, disjoint per field. Shape: (BATCH_COUNT, batch_size * FIELD_COUNT)."""
    draws = np.random.default_rng(rank).zipf(1.1, (BATCH_COUNT, batch_size, FIELD_COUNT))
    return (draws % IDS_PER_FIELD + np.arange(FIELD_COUNT) * IDS_PER_FIELD).reshape(BATCH_COUNT, -1)


def make_label_batches(batch_size: int, rank: int) -> np.ndarray:
    """A quarter of the labels are positive, so that even a few steps must lower the loss."""
    return (np.random.default_rng(rank).random((BATCH_COUNT, batch_size)) < 0.25).astype(np.float32)


def make_bag_batches(workload: Workload, rank: int) -> list[BagBatch]:
    """Return bags of 1 to `max_bag_length` Zipf(1.1) ids, for a table per field."""
    rng, batches = np.random.default_rng(rank), []
    for labels in make_label_batches(workload.batch_size, rank):
        lengths = rng.integers(1, workload.max_bag_length + 1, FIELD_COUNT * workload.batch_size)
        batches.append((rng.zipf(1.1, lengths.sum()) % ROWS_PER_TABLE, lengths, labels))
    return batches


def make_initial_network() -> list[np.ndarray]:
    """Return the 416-64-1 network's weights, of shape (inputs, outputs), and biases, by layer."""
    rng = np.random.default_rng(0)
    shapes = [(FIELD_COUNT * EMBEDDING_DIM, HIDDEN_SIZE), (HIDDEN_SIZE,), (HIDDEN_SIZE, 1), (1,)]
    return [rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
