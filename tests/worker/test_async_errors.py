"""In async, a push that the servers reject is reported by a later call, and costs no other push."""

import numpy as np
import psutil
import pytest

import psstrategy as ps
from tests.cluster import Cluster, strategy


@pytest.mark.parametrize("queue_size", [1, 8])
def test_only_rejected_pushes_are_lost(queue_size):
    limit_mb = psutil.Process().memory_info().rss // 2**20 * 10 // 9 + 150
    job_strategy = strategy(
        "async",
        trainer={"communicator_send_queue_size": queue_size},
        server={"memory_limit_mb": limit_mb},
    )
    push_count, row_count, errors = 60, 2000, []
    values = np.ones((row_count, 256), np.float32)
    with Cluster() as cluster, cluster.connect(job_strategy) as job:
        counter = job.dense("counter", np.zeros(1), ps.optim.SGD(lr=1))
        rows = job.sparse("rows", 256, ps.optim.Adam())

        def record_memory_error(function, *arguments):
            try:
                function(*arguments)
            except ps.ServerMemoryError as error:
                errors.append(error)

        for index in range(push_count):
            ids = np.arange(row_count) + index * row_count
            record_memory_error(job.push, {rows: ps.Rows(ids, values)})
            record_memory_error(job.push, {counter: -np.ones(1)})
        record_memory_error(job.flush)
        rejected_count = sum(int(error.__notes__[0].split()[3]) for error in errors)
        assert rejected_count > 0
        assert len(rows) == (push_count - rejected_count) * row_count
        assert counter.pull() == [push_count]
