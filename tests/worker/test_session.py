"""Sessions: the outcome of an interrupted push, and the lifetime of shared memory."""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.transport.errors import UnreachableError
from psstrategy.worker.protocol_hooks import RequestPhase
from psstrategy.worker.session.manager import PushOutcome
from tests.cluster import MODES, Cluster, strategy
from tests.support.round_trips import is_commit

SIZE = 40_000


def raise_once(job, error_type, is_due):
    """Raise `error_type` at the first protocol event for which `is_due` is true."""

    def raise_if_due(event):
        if is_due(event):
            job.probe.remove_hook(raise_if_due)
            raise error_type

    job.probe.add_hook(raise_if_due)


def match_shard_event(phase, shard_index, commits):
    return lambda event: (
        (event.phase, event.shard_index) == (phase, shard_index)
        and bool(event.request.commit_sequence_number) == commits
    )


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("shard_index", [0, 1])
@pytest.mark.parametrize("phase", [RequestPhase.BEFORE_SEND, RequestPhase.AFTER_RECEIVE])
def test_push_outside_a_loop_is_applied_once_wherever_its_session_ends(phase, shard_index, commits):
    with Cluster(servers=2) as cluster, cluster.connect("half-async") as job:
        table = job.dense("w", np.zeros(SIZE), ps.optim.SGD(lr=1))
        raise_once(job, UnreachableError, match_shard_event(phase, shard_index, commits))
        for gradient in (1, 10):
            job.push({table: np.full(SIZE, gradient)})
        assert (set(table.pull()), job.step, job.probe.session_id.incarnation) == ({-11}, 2, 2)


@pytest.mark.parametrize(
    ("phase", "expected_names"),
    [
        (RequestPhase.BEFORE_SEND, ["DROPPED", "ACCEPTED", "ACCEPTED"]),
        (RequestPhase.AFTER_RECEIVE, ["ACCEPTED", "ACCEPTED"]),
    ],
)
def test_interrupted_push_in_a_loop_is_dropped_unless_it_was_applied(phase, expected_names):
    with ps.connect() as job:
        table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        raise_once(job, UnreachableError, match_shard_event(phase, 0, commits=True))
        outcomes = [job.probe.push_gradients({table: 1.0}) for _ in job.batches(2, 1)]
        assert ([outcome.name for outcome in outcomes], table.pull()) == (expected_names, -2)


def test_push_before_a_finished_loop_is_skipped_by_a_resumed_script(tmp_path):
    for epoch_count, expected_outcome in ((1, PushOutcome.ACCEPTED), (2, PushOutcome.SKIPPED)):
        with ps.connect(checkpoint_dir=tmp_path) as job:
            assert job.probe.push_gradients({}) is expected_outcome
            for _ in job.batches(2, 1, epoch_count):
                job.push({})


@pytest.mark.parametrize("mode", MODES)
def test_rejoin_that_the_script_interrupts_is_completed_by_the_next_call(mode):
    with Cluster() as cluster, cluster.connect(mode) as job:
        table = job.dense("w", np.zeros(SIZE), ps.optim.SGD(lr=1))
        raise_once(job, UnreachableError, lambda event: True)
        raise_once(job, KeyboardInterrupt, lambda event: event.shard_index is None)
        with pytest.raises(KeyboardInterrupt):
            table.pull()
        job.push({table: np.ones(SIZE)})
        job.flush()
        assert set(table.pull()) == {-1}


def test_prefetch_that_the_script_interrupts_still_returns_every_table():
    with ps.connect(strategy("async")) as job:
        tables = [job.sparse(name, 4, ps.optim.SGD()) for name in "ab"]
        expected_rows = tables[1].pull([1, 2])
        job.prefetch({table: [1, 2] for table in tables})
        raise_once(job, KeyboardInterrupt, lambda event: True)
        with pytest.raises(KeyboardInterrupt):
            tables[0].pull([1, 2])
        np.testing.assert_array_equal(tables[1].pull([1, 2]), expected_rows)


@pytest.mark.parametrize("server_count", [1, 2])
def test_row_buffers_are_not_reused_while_a_shard_may_apply_them(server_count):
    def record_locations(event):
        is_send = (event.phase, event.shard_index) == (RequestPhase.AFTER_SEND, 0)
        if is_send and event.request.HasField("staged_push"):
            locations_per_push.append(set(event.request.array_locations))

    locations_per_push, ids = [], np.arange(10_000)
    with Cluster(servers=server_count) as cluster, cluster.connect("half-async") as job:
        table = job.sparse("rows", 8, ps.optim.SGD())
        job.probe.add_hook(record_locations)
        for _ in range(3):
            job.push({table: ps.Rows(ids, np.ones((len(ids), 8)))})
    first, second, third = locations_per_push
    assert first.isdisjoint(second) and first == third


def count_descriptors(file_status):
    """Each of the worker's mappings of a file holds a descriptor, and a server's holds none."""
    count = 0
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.path.samestat(path.stat(), file_status)
    return count


@pytest.fixture
def disabled_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("cause", ["close", "interrupt", "rollback"])
@pytest.mark.parametrize("mode", ["sync", "async", "geo:1"])
def test_ended_session_frees_its_shared_memory_without_garbage_collection(
    mode, cause, tmp_path, disabled_garbage_collector
):
    with Cluster(servers=2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect(mode) as job:
        dense = job.dense("w", np.zeros(SIZE), ps.optim.SGD())
        sparse, ids = job.sparse("rows", 8, ps.optim.SGD()), np.arange(SIZE)
        segment_status = os.fstat(job.probe.shared_memory_segments[0].file_descriptor)
        assert count_descriptors(segment_status)
        for step, _ in enumerate(job.batches(8, 1)):
            if step == 3 and cause == "rollback":
                cluster.restart(1)
            elif step == 3 and cause == "interrupt":
                raise_once(job, UnreachableError, is_commit)
            job.prefetch({sparse: ids})
            job.push({dense: dense.pull(), sparse: ps.Rows(ids, sparse.pull(ids))})
        if cause == "close":
            job.close()
        assert not count_descriptors(segment_status)
