"""A worker's side of a job.

A gradient goes from `job` through `session.manager` (recovery), `client.packer` (validation and
layout) and the mode's communicator to `client.shard_client`, which stages and commits it. Imports
point one way: `job`, `loops`, `session`, `communicators`, `client`, and the other modules.
"""

from psstrategy.worker.config import WorkerConfig
from psstrategy.worker.job import Job
from psstrategy.worker.table_handles import DenseTable, Rows, SparseTable, Table
from psstrategy.worker.unique_rows import DeferredRows, UniqueRows

__all__ = [
    "DeferredRows",
    "DenseTable",
    "Job",
    "Rows",
    "SparseTable",
    "Table",
    "UniqueRows",
    "WorkerConfig",
]
