"""Workers wait beyond `rpc_deadline` for one that keeps pulling."""

import time

import pytest

import psstrategy as ps
from tests.cluster import strategy, train


@pytest.mark.parametrize("blocking_call", [ps.Job.barrier, lambda job: job.push({})])
def test_worker_that_pulls_is_waited_for(blocking_call):
    def script(job):
        table = job.sparse("rows", 1, ps.optim.SGD())
        job.barrier()
        # The duration is what is tested: it exceeds the worker's own timeout of 3 s as well.
        end_time = time.monotonic() + (1.5 if blocking_call is ps.Job.barrier else 3.5)
        while job.rank == 0 and time.monotonic() < end_time:
            table.pull([1])
            time.sleep(0.05)
        blocking_call(job)
        return job.rank

    assert train(script, strategy(rpc_timeout_seconds=1), workers=2, servers=2) == [0, 1]
