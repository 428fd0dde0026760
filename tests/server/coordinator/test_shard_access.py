"""The coordinator needs nothing of shard 0 but the RPCs of the `Shard` service."""

import asyncio

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.server import ServerOptions, process
from psstrategy.server.coordinator.service import CoordinatorService
from psstrategy.server.coordinator.shard_group import LocalShardStub, RemoteShardStub, ShardGroup
from psstrategy.server.shard.service import ShardService
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.settings import encode_settings
from psstrategy.transport.security import ConnectionConfig, generate_token
from psstrategy.transport.sockets.listener import DataSocketListener
from tests.cluster import Cluster, Counter, strategy
from tests.server.support import create_push
from tests.support.polling import wait_until


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_job_is_exact_when_the_coordinator_calls_shard_0_over_grpc(mode, tmp_path, monkeypatch):
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.Adam(lr=1, betas=(0, 0), eps=1e-30), init_std=0)
        job.track("samples", sample_counter := Counter())
        for step, batch in enumerate(job.batches(200, 4)):
            job.push({rows: ps.Rows(batch, -np.ones((len(batch), 1)))})
            sample_counter.value += len(batch)
            if (job.rank, step) == (0, 0):
                job.save()
                cluster.restart(1)
        return set(rows.pull(np.arange(200)).ravel().round(3)), sample_counter.value

    with Cluster(workers=2, servers=2, checkpoint_dir=str(tmp_path)) as cluster:
        monkeypatch.setattr(
            process,
            "LocalShardStub",
            lambda _: RemoteShardStub(0, cluster.addresses[0], cluster.connection_config),
        )
        cluster.restart(0)
        row_values, sample_counts = zip(*cluster.run(script, mode), strict=True)
        status = cluster.poll()["status"]
    assert row_values == ({1}, {1})
    assert sum(sample_counts) == status["samples"] == status["done_samples"] == 200


@pytest.mark.parametrize("committed_shard_index", [None, 0, 1])
def test_cut_counts_a_push_exactly_if_any_shard_applied_it(committed_shard_index):
    addresses, access = ["127.0.0.1:1", "127.0.0.1:2"], ConnectionConfig(generate_token())
    options = [ServerOptions(index, addresses, 1, access, supervised=True) for index in range(2)]
    settings = encode_settings(strategy().resolve())
    join_request = pb.JoinRequest(client_id=7, worker_count=1, server_count=2, settings=settings)
    loop_start = pb.SyncPointWait(
        sync_point=pb.LOOP_START, loop_spec=pb.LoopSpec(sample_count=8, epoch_count=1), batch_size=4
    )

    async def run_test():
        services = [ShardService(option, None, DataSocketListener(None)) for option in options]
        shards = ShardGroup([LocalShardStub(service.bind_methods()) for service in services])
        coordinator = CoordinatorService(options[0], shards, None, "job", has_launcher=True)

        async def join_and_lease():
            response = await coordinator.join(join_request)
            session = response.session
            await coordinator.wait_at_sync_point(
                pb.WaitAtSyncPointRequest(session=session, wait=loop_start)
            )
            lease = await coordinator.lease_batches(pb.LeaseBatchesRequest(session=session))
            return response.push_count, list(lease.sample_ranges)

        assert await join_and_lease() == (0, [0, 4])
        for shard_index, service in enumerate(services):
            member = service.shard.get_member(0, 1)
            metadata = {"push_count": 1, "sample_ranges": [0, 0, 4]} if shard_index == 0 else {}
            service.shard.stage_push(1, create_push(member, **metadata))
            if shard_index == committed_shard_index:
                service.shard.commit_push(member, 1, (), None)
        return await join_and_lease()

    expected = (0, [0, 4]) if committed_shard_index is None else (1, [4, 8])
    assert asyncio.run(run_test()) == expected


def test_status_names_the_worker_that_a_round_waits_for():
    def find_waiting_worker():
        workers = cluster.poll()["status"]["workers"]
        return next((worker for worker in workers if worker["waiting_at"] == "a push"), None)

    def script(job):
        waiting_worker = wait_until(find_waiting_worker) if job.rank == 1 else None
        job.push({})
        return waiting_worker

    with Cluster(workers=2, servers=2) as cluster:
        _, worker = cluster.run(script)
    assert (worker["rank"], worker["state"], worker["waiting_for"]) == (0, "waiting", [1])
