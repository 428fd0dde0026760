import random
from dataclasses import dataclass, field, replace

import pytest

from psstrategy.consistency.commit_scheduler import (
    CommitScheduler,
    FencedError,
    MemberInfo,
    merge_sequence_numbers,
)

PUSHES_PER_WORKER = 12


@dataclass
class SimulatedWorker:
    rank: int
    incarnation: int
    sequence_number: int = 0
    value: int = 0
    phase: str = "stage"
    acknowledged_shards: set = field(default_factory=set, compare=False)


class Simulation:
    """Workers, shards and a coordinator on a network that loses, duplicates and reorders messages.

    Each push's value is a distinct power of two, so a shard's sum identifies the applied pushes.
    """

    def __init__(self, seed, uses_rounds, max_staleness):
        self.rng = random.Random(seed)
        self.shard_count = self.rng.randint(1, 3)
        self.schedulers = [
            CommitScheduler(uses_rounds, max_staleness) for _ in range(self.shard_count)
        ]
        self.sum_per_shard = [0] * self.shard_count
        self.groups_per_shard = [[] for _ in range(self.shard_count)]
        self.worker_per_rank = {}
        self.last_incarnation = self.push_count = 0
        self.acknowledged_sum = self.in_doubt_sum = 0
        self.messages, self.remaining_cut_calls = [], []
        for rank in range(self.rng.randint(1, 4)):
            self.start_worker(rank)
        for scheduler in self.schedulers:
            scheduler.resume(self.list_members())

    def start_worker(self, rank):
        self.last_incarnation += 1
        self.worker_per_rank[rank] = worker = SimulatedWorker(rank, self.last_incarnation)
        self.begin_push(worker)

    def begin_push(self, worker):
        self.push_count += 1
        worker.sequence_number += 1
        worker.value, worker.phase = 1 << self.push_count, "stage"
        worker.acknowledged_shards = set()

    def list_members(self):
        workers = self.worker_per_rank.values()
        return [MemberInfo(worker.rank, worker.incarnation, is_active=True) for worker in workers]

    def choose_worker(self):
        return self.rng.choice(list(self.worker_per_rank.values()))

    def send_message(self):
        worker = self.choose_worker()
        self.messages.append((self.rng.randrange(self.shard_count), replace(worker)))

    def deliver_message(self):
        index = self.rng.randrange(len(self.messages))
        shard_index, message = self.messages[index]
        if self.rng.random() < 0.8:  # Otherwise it is duplicated.
            del self.messages[index]
        if self.rng.random() < 0.15:
            return
        scheduler = self.schedulers[shard_index]
        push_id = message.rank, message.incarnation, message.sequence_number
        try:
            if message.phase == "stage":
                scheduler.stage_push(*push_id, message.value)
            else:
                scheduler.commit_push(*push_id)
                self.apply_groups(shard_index, scheduler.pop_ready_groups())
                if not scheduler.is_commit_complete(*push_id):
                    return
        except FencedError:
            return
        if self.rng.random() < 0.85:
            self.acknowledge_message(shard_index, message)

    def acknowledge_message(self, shard_index, message):
        worker = self.worker_per_rank.get(message.rank)
        if worker != message:
            return
        worker.acknowledged_shards.add(shard_index)
        if len(worker.acknowledged_shards) < self.shard_count:
            return
        if worker.phase == "stage" and self.rng.random() < 0.1:
            self.begin_push(worker)  # A shard rejected the push, so it is never committed.
        elif worker.phase == "stage":
            worker.phase, worker.acknowledged_shards = "commit", set()
        else:
            self.acknowledged_sum += worker.value
            self.begin_push(worker)
            if worker.sequence_number > PUSHES_PER_WORKER:
                del self.worker_per_rank[worker.rank]

    def kill_worker(self):
        worker = self.choose_worker()
        self.in_doubt_sum += worker.value if worker.phase == "commit" else 0
        del self.worker_per_rank[worker.rank]
        if self.rng.random() < 0.5:
            self.start_worker(worker.rank)

    def apply_groups(self, shard_index, groups):
        self.groups_per_shard[shard_index] += groups
        self.sum_per_shard[shard_index] += sum(map(sum, groups))

    def advance_cut(self):
        """Make one call of a cut, so that messages arrive between its calls."""
        if not self.remaining_cut_calls:
            self.remaining_cut_calls = [
                (phase, index) for phase in ("pause", "resume") for index in range(self.shard_count)
            ]
            self.pause_results, self.cut_sums, self.cut_members = [], set(), self.list_members()
        phase, shard_index = self.remaining_cut_calls.pop(0)
        scheduler = self.schedulers[shard_index]
        if phase == "pause":
            self.pause_results.append(scheduler.pause())
            return
        sequence_numbers = merge_sequence_numbers(self.pause_results)
        self.apply_groups(shard_index, scheduler.roll_forward(sequence_numbers))
        self.cut_sums.add(self.sum_per_shard[shard_index])
        assert len(self.cut_sums) == 1, "the shards have different pushes in a cut"
        scheduler.resume(self.cut_members)
        self.apply_groups(shard_index, scheduler.pop_ready_groups())

    def run_to_completion(self):
        for _ in range(200_000):
            if not self.worker_per_rank:
                break
            random_value = self.rng.random()
            if random_value < 0.002:
                self.kill_worker()
            elif random_value < 0.05:
                self.advance_cut()
            elif random_value < 0.4 or not self.messages:
                self.send_message()
            else:
                self.deliver_message()
        assert not self.worker_per_rank, "a worker is deadlocked"
        for _ in range(len(self.remaining_cut_calls) + 2 * self.shard_count):
            self.advance_cut()


@pytest.mark.parametrize(
    ("uses_rounds", "max_staleness"), [(True, None), (False, None), (False, 0), (False, 2)]
)
def test_sums_are_exact_with_lost_duplicated_and_reordered_messages(uses_rounds, max_staleness):
    for seed in range(150):
        simulation = Simulation(seed, uses_rounds, max_staleness)
        simulation.run_to_completion()
        first_groups = simulation.groups_per_shard[0]
        values = [value for group in first_groups for value in group]
        assert len(set(values)) == len(values), seed
        assert set(simulation.sum_per_shard) == {sum(values)}, seed
        assert sum(values) & ~simulation.in_doubt_sum == simulation.acknowledged_sum, seed
        if uses_rounds:
            assert all(groups == first_groups for groups in simulation.groups_per_shard), seed


def stage_and_commit(scheduler, rank, sequence_number):
    scheduler.stage_push(rank, 1, sequence_number, (rank, sequence_number))
    scheduler.commit_push(rank, 1, sequence_number)
    return scheduler.pop_ready_groups()


def create_scheduler(ranks, **options):
    scheduler = CommitScheduler(**options)
    scheduler.resume([MemberInfo(rank, 1, is_active=True) for rank in ranks])
    return scheduler


def test_round_is_in_rank_order_and_lists_the_awaited_ranks():
    scheduler = create_scheduler([2, 0, 1], uses_rounds=True)
    assert stage_and_commit(scheduler, 2, 1) == stage_and_commit(scheduler, 0, 1) == []
    assert scheduler.list_awaited_ranks(2) == [1]
    assert stage_and_commit(scheduler, 1, 1) == [[(0, 1), (1, 1), (2, 1)]]


def test_worker_at_max_staleness_waits_for_the_slowest():
    scheduler = create_scheduler([0, 1], uses_rounds=False, max_staleness=2)
    groups = [stage_and_commit(scheduler, 0, sequence_number) for sequence_number in (1, 2, 3)]
    assert groups == [[[(0, 1)]], [[(0, 2)]], []]
    assert scheduler.list_awaited_ranks(0) == [1]
    assert stage_and_commit(scheduler, 1, 1) == [[(1, 1)], [(0, 3)]]


def test_unstaged_push_cannot_be_committed():
    with pytest.raises(ValueError, match="not staged"):
        create_scheduler([0], uses_rounds=False).commit_push(0, 1, 1)
