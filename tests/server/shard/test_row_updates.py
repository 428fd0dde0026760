import asyncio

import numpy as np
import pytest

from psstrategy.consistency.commit_scheduler import MemberInfo
from psstrategy.server.shard.shard import Shard
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables import SparseShard
from tests.cluster import strategy
from tests.server.support import create_push, create_row_gradient, create_sparse_spec

MEMBERS = [MemberInfo(rank, rank + 1, is_active=True) for rank in range(2)]


def create_shard(mode):
    settings = strategy(mode).resolve()
    store = TableStore(settings, 0, 1)
    for table_id, name in enumerate(["first", "second"]):
        store.add_table(table_id, create_sparse_spec(name), None)
    shard = Shard(1, settings, store, None)
    shard.resume_commits(MEMBERS)
    return shard


def push_rows(shard, member, row_gradients):
    assert not shard.stage_push(1, create_push(member, row_gradients))
    shard.commit_push(member, 1, (), None)


def read_row(shard, table_id=0):
    output = np.empty(1, np.float32)
    shard.store.look_up_rows(table_id, np.array([5]), output)
    return output[0]


def test_queued_rows_cannot_be_read_and_are_applied_after_the_response():
    async def run_test():
        shard = create_shard("async")
        push_rows(shard, MEMBERS[0], {0: create_row_gradient()})
        with pytest.raises(RuntimeError, match="row updates queued"):
            read_row(shard)
        await asyncio.sleep(0)
        assert read_row(shard) == 1

    asyncio.run(run_test())


@pytest.mark.parametrize("rank", [0, 1])
def test_each_worker_of_a_round_may_reuse_its_buffers_when_its_lease_ends(rank):
    async def run_test():
        shard = create_shard("sync")
        gradients = [create_row_gradient(value=value) for value in (-2, -4)]
        for member, gradient in zip(MEMBERS, gradients, strict=True):
            push_rows(shard, member, {0: gradient})
        shard.end_buffer_lease(rank)
        gradients[rank].values.fill(np.nan)
        shard.flush_row_updates()
        assert read_row(shard) == 3

    asyncio.run(run_test())


def test_failed_flush_keeps_only_the_tables_that_were_not_updated(monkeypatch):
    apply_gradients = SparseShard.apply_gradients

    def fail_for_second_table(table, *arguments):
        if table.spec.name == "second":
            raise MemoryError
        apply_gradients(table, *arguments)

    async def run_test():
        shard = create_shard("async")
        push_rows(shard, MEMBERS[0], {0: create_row_gradient(), 1: create_row_gradient()})
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(SparseShard, "apply_gradients", fail_for_second_table)
            shard.flush_row_updates()
        shard.flush_row_updates()
        assert (read_row(shard, 0), read_row(shard, 1)) == (1, 1)

    asyncio.run(run_test())
