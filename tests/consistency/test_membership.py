import json
import random
from collections import Counter

import pytest

from psstrategy.consistency.leases import LoopSpec, SampleLedger
from psstrategy.consistency.membership import Membership
from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait, WaitResult
from psstrategy.errors import MismatchError
from psstrategy.strategy import Mode

EPOCH_SIZE = 37
LOOP_SPEC = LoopSpec(EPOCH_SIZE, 3, shuffle=True, seed=0)
# The data position in a `job` record of format version 1.
VERSION_1_RECORD = {
    "loop": {
        "position": [1, 2],
        "shape": {"samples": 37, "epochs": 3, "shuffle": True, "seed": 0},
        "covered": [0, 100, 104, 111],
    },
    "finished_loops": [[1, 0, 50, 2, False, 7]],
    "pushes_freely": True,
    "pacer": {
        "limits": [16, 512, 128, 2],
        "choice": [64, 3],
        "reference": 32,
        "noise": [1.5, 900.0, 0.25],
        "knee": 700.0,
    },
}


def create_membership(worker_count, mode=Mode.SYNC, record=None):
    ranks = list(range(worker_count))
    membership = Membership.from_record(record or {}, ranks, get_mode_policy(mode))
    for rank in ranks:
        membership.add_member(rank)
    return membership


def create_loop_start(loop_id=(0, 0), spec=LOOP_SPEC, batch_size=4):
    return SyncPointWait(SyncPoint.LOOP_START, loop_id, spec, batch_size)


@pytest.mark.parametrize("mode", [Mode.SYNC, Mode.ASYNC])
def test_each_sample_is_completed_once_when_workers_are_replaced(mode):
    uses_rounds = get_mode_policy(mode).uses_rounds
    for seed in range(200):
        rng, count_per_sample = random.Random(seed), Counter()
        membership, batches_per_rank = create_membership(3, mode), {}
        for rank in range(3):
            membership.record_wait(rank, create_loop_start())
        while membership.member_per_rank:
            for rank, result in membership.release_waiters().items():
                if result.has_batches:
                    batches_per_rank[rank] = []
                else:
                    membership.remove_member(rank, is_finished=True)
            if not batches_per_rank:
                continue
            rank = rng.choice(list(batches_per_rank))
            if rng.random() < 0.05:
                del batches_per_rank[rank]
                membership.add_member(rank)
                membership.record_wait(rank, create_loop_start(batch_size=rng.randint(1, 6)))
            elif batches_per_rank[rank]:
                start, stop = batches_per_rank[rank].pop(0)
                assert start // EPOCH_SIZE == max(stop - 1, start) // EPOCH_SIZE
                membership.ledger.completed_ranges.add(start, stop)
                count_per_sample.update(range(start, stop))
            elif batches := membership.ledger.lease_batches(rank, rng.randint(1, 5), uses_rounds):
                batches_per_rank[rank] = batches
            else:
                del batches_per_rank[rank]
                membership.record_wait(rank, SyncPointWait(SyncPoint.LOOP_END))
        assert count_per_sample == Counter(range(LOOP_SPEC.total_sample_count)), seed


def test_rounds_split_one_large_batch_in_rank_order():
    ledger = SampleLedger((0, 0), LoopSpec(10, 2, False, 0))
    for rank in range(3):
        ledger.add_worker(rank, 3)
    assert ledger.lease_batches(1, 4, uses_rounds=True) == [(3, 6), (0, 0), (13, 16), (0, 0)]
    assert ledger.lease_batches(0, 1, uses_rounds=True) == [(0, 3), (9, 10), (10, 13), (19, 20)]


def test_waiting_worker_is_inactive_and_barrier_ignores_removed_workers():
    membership = create_membership(3)
    membership.record_wait(0, SyncPointWait(SyncPoint.BARRIER))
    assert membership.release_waiters() == {}
    assert [member.is_active for member in membership.list_members()] == [False, True, True]
    assert membership.list_awaited_ranks(0) == [1, 2]
    membership.record_wait(1, SyncPointWait(SyncPoint.BARRIER))
    membership.remove_member(2, is_finished=False)
    assert membership.release_waiters().keys() == {0, 1}


def test_loop_of_one_worker_runs_while_the_others_wait_at_a_barrier():
    membership = create_membership(2)
    membership.record_wait(0, create_loop_start())
    membership.record_wait(1, SyncPointWait(SyncPoint.BARRIER))
    results = membership.release_waiters()
    assert [rank for rank, result in results.items() if result.has_batches] == [0]


def test_late_joiner_passes_completed_sync_points_and_stays_inactive():
    membership = create_membership(1)
    membership.record_wait(0, SyncPointWait(SyncPoint.BARRIER))
    membership.release_waiters()
    membership.add_member(1)
    for wait in (create_loop_start(), SyncPointWait(SyncPoint.BARRIER, (0, 1))):
        membership.record_wait(1, wait)
        assert membership.release_waiters() == {1: WaitResult()}
        assert not membership.list_members()[1].is_active


def test_resumed_loop_may_change_its_epoch_count_but_not_its_sample_count():
    membership = create_membership(1, record=VERSION_1_RECORD)
    membership.record_wait(0, create_loop_start((1, 0), LoopSpec(50, 2, False, 7)))
    with pytest.raises(MismatchError, match="n=38 does not match n=37 of the checkpoint"):
        membership.record_wait(0, create_loop_start((1, 2), LoopSpec(38, 3, True, 0)))
    membership.record_wait(0, create_loop_start((1, 2), LoopSpec(37, 4, True, 0)))
    assert membership.release_waiters()[0].has_batches
    batches = [membership.ledger.lease_batches(0, 1, uses_rounds=True) for _ in range(2)]
    assert batches == [[(100, 104)], [(111, 115)]]


def test_version_1_record_is_written_back_unchanged():
    membership = create_membership(1, record=VERSION_1_RECORD)
    assert json.dumps(membership.to_record()) == json.dumps(VERSION_1_RECORD)
