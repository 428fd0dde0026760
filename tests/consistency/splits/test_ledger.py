import json
import random
from collections import Counter, deque

import pytest

from psstrategy.consistency.splits.ledger import SplitLedger
from psstrategy.consistency.splits.position import SourcePosition
from psstrategy.consistency.splits.spec import ENTRY_END, ListingEntry, PassId, SourceSpec

ROW_COUNT = 16
ROW_STRIDE = ENTRY_END // ROW_COUNT


def make_entries(sizes, is_divisible=True, first_id=0):
    return [ListingEntry(first_id + i, 7, size, is_divisible) for i, size in enumerate(sizes)]


def make_ledger(entries, ranks, position=None, in_rounds=True, repetition=0, **fields):
    spec = SourceSpec(entries, PassId(0, 0, repetition), 1, True, 0, False)._replace(**fields)
    ledger = SplitLedger(spec, SourcePosition() if position is None else position, in_rounds)
    for rank in ranks:
        ledger.admit(rank)
    return ledger


def save_and_restore(position):
    return SourcePosition.from_record(json.loads(json.dumps(position.to_record())))


def split_into_pushes(items):
    """Return (row or None, item range) pairs, for entries with `ROW_COUNT` evenly spaced rows."""
    pushes = []
    for item in items:
        for start, stop in item.ranges:
            while start < stop:
                end = min(stop, (start // ROW_STRIDE + 1) * ROW_STRIDE)
                row = (item.entry.entry_id, item.pass_index, start // ROW_STRIDE)
                pushes.append((None if start % ROW_STRIDE else row, (item.key, start, end)))
                start = end
    return pushes


def lease_all(ledger, rank):
    return [item for items in iter(lambda: ledger.lease(rank).items, []) for item in items]


def train_all(ledger):
    rows = []
    for rank in ledger.ranks:
        for row, item_range in split_into_pushes(lease_all(ledger, rank)):
            ledger.record_applied(item_range)
            rows += [row] if row else []
    return rows


class LedgerSimulation:
    """Workers that read ahead and queue their pushes, under a seeded schedule of faults."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.in_rounds, self.pass_count = rng.random() < 0.5, rng.randint(1, 3)
        self.entries, self.trained = [], Counter()
        self.add_files(rng.randint(0, 12))
        self.position = SourcePosition()
        self.save_checkpoint()
        self.start_loop()

    def add_files(self, count):
        for _ in range(count):
            size, is_divisible = self.rng.choice([1, 50, 10**10]), self.rng.random() < 0.7
            self.entries += make_entries([size], is_divisible, len(self.entries))

    def start_loop(self):
        ranks = range(self.rng.randint(1, 4))
        self.ledger = make_ledger(
            self.entries,
            ranks,
            self.position,
            self.in_rounds,
            pass_count=self.pass_count,
            seed=self.rng.randrange(2),
        )
        self.leased = {rank: deque() for rank in ranks}
        self.in_flight = {rank: deque() for rank in ranks}

    def save_checkpoint(self):
        self.checkpoint = save_and_restore(self.position), self.trained.copy()

    def roll_back(self):
        self.position, self.trained = self.checkpoint
        self.save_checkpoint()
        self.add_files(self.rng.randrange(2))
        self.start_loop()

    def kill_worker(self):
        if self.leased:
            rank = self.rng.choice(list(self.leased))
            del self.leased[rank], self.in_flight[rank]
            self.ledger.reclaim(rank)

    def add_worker(self):
        rank = min(set(range(len(self.leased) + 1)) - set(self.leased))
        self.leased[rank], self.in_flight[rank] = deque(), deque()
        self.ledger.admit(rank)

    def follow_directory(self):
        self.add_files(1)
        self.ledger.add_entries(self.entries)

    def step_worker(self):
        if not self.leased:
            self.add_worker()
        rank, ledger = self.rng.choice(list(self.leased)), self.ledger
        leased, in_flight = self.leased[rank], self.in_flight[rank]
        if self.rng.random() < 0.1 and ledger.should_return(rank):
            ledger.return_ranges(rank, [value for _, values in leased for value in values])
            leased.clear()
        if len(leased) < 3:
            leased += split_into_pushes(ledger.lease(rank).items)
        if leased:
            in_flight.append(leased.popleft())
        else:
            ledger.mark_idle(rank)
        while in_flight and self.rng.random() < 0.6:
            row, item_range = in_flight.popleft()
            ledger.record_applied(item_range)
            self.trained.update([row] if row else [])


@pytest.mark.parametrize("seed", range(120))
def test_every_row_is_trained_once_per_pass_under_faults(seed):
    simulation = LedgerSimulation(seed)
    events = [
        simulation.step_worker,
        simulation.save_checkpoint,
        simulation.roll_back,
        simulation.kill_worker,
        simulation.add_worker,
        simulation.follow_directory,
    ]
    for event in simulation.rng.choices(events, [200, 6, 2, 3, 3, 1], k=400):
        event()
        assert 0 <= simulation.ledger.progress <= 1
    for _ in range(20_000):
        if simulation.ledger.is_complete:
            break
        simulation.step_worker()
    assert simulation.trained == {
        (entry.entry_id, pass_index, row): 1
        for entry in simulation.entries
        for pass_index in range(simulation.pass_count)
        for row in range(ROW_COUNT)
    }
    assert simulation.ledger.progress == pytest.approx(1, abs=1e-3)
    assert simulation.position.to_record()["partial_passes"] == []


def test_one_large_file_is_shared_equally():
    ledger = make_ledger(make_entries([10**9]), range(4))
    assert [ledger.lease(rank).items[0].ranges.element_count for rank in range(4)] == [
        ENTRY_END // 4
    ] * 4


def test_small_files_are_not_cut():
    ledger = make_ledger(make_entries(range(1000, 1010)), range(3))
    assert sorted(len(lease_all(ledger, rank)) for rank in range(3)) == [3, 3, 4]


def test_unshuffled_files_are_trained_in_listing_order_by_all_workers():
    ledger = make_ledger(make_entries([100] * 6), range(2), shuffle=False)
    indices = [[item.entry_index for item in lease_all(ledger, rank)] for rank in range(2)]
    assert indices == [[0, 2, 4], [1, 3, 5]]


def test_items_do_not_depend_on_which_worker_asks_first():
    def get_items(ranks):
        ledger = make_ledger(make_entries(range(1, 300)), range(3), pass_count=2)
        return {rank: split_into_pushes(lease_all(ledger, rank)) for rank in ranks}

    assert get_items([0, 1, 2]) == get_items([2, 0, 1])


def test_restored_sync_loop_gives_each_worker_the_rest_of_its_items():
    entries, position = make_entries([5, 90, 7, 30, 400, 11, 60]), SourcePosition()
    ledger = make_ledger(entries, range(3), position, pass_count=2)
    pushes = [split_into_pushes(lease_all(ledger, rank)) for rank in range(3)]
    for worker_pushes in pushes:
        for _, item_range in worker_pushes[:9]:
            ledger.record_applied(item_range)
    restored = make_ledger(entries, range(3), save_and_restore(position), pass_count=2)
    for rank in range(3):
        assert split_into_pushes(lease_all(restored, rank)) == pushes[rank][9:]


@pytest.mark.parametrize("in_rounds", [True, False])
def test_work_moves_to_an_idle_worker_unless_that_would_change_sync_results(in_rounds):
    ledger = make_ledger(make_entries([100, 100]), range(2), in_rounds=in_rounds)
    lease_all(ledger, 0), lease_all(ledger, 1)
    ledger.mark_idle(1)
    assert ledger.should_return(0) != in_rounds
    ledger.admit(2)
    assert ledger.should_return(0)


def test_grown_listing_trains_only_new_entries_and_a_later_pass_trains_all():
    position = SourcePosition()
    train_all(make_ledger(make_entries([10] * 3), [0], position, pass_count=2))
    position = save_and_restore(position)
    entries = make_entries([10] * 4, first_id=1)  # Entry 0 has been deleted.
    rows = train_all(make_ledger(entries, [0, 1], position, pass_count=2))
    assert Counter(row[0] for row in rows) == {3: 2 * ROW_COUNT, 4: 2 * ROW_COUNT}
    assert make_ledger(entries, [0], position, pass_count=2).is_complete
    rows = train_all(make_ledger(entries, [0], position, repetition=2))
    assert Counter(row[0] for row in rows) == dict.fromkeys([1, 2, 3, 4], ROW_COUNT)


def test_only_an_entry_with_trained_rows_counts_as_changed_after_a_restore():
    entries, position = make_entries([10, 10]), SourcePosition()
    make_ledger(entries, [0], position).record_applied([0, 0, 5])
    changed = [entry._replace(fingerprint=8) for entry in entries]
    ledger = make_ledger([], [0], save_and_restore(position))
    assert ledger.find_changed_entries(changed) == [0]


def test_partly_trained_entry_keeps_its_row_order_when_the_seed_changes():
    entries, position = make_entries([10, 10]), SourcePosition()
    ledger = make_ledger(entries, [0], position)
    order_seed = ledger.lease(0).items[0].order_seed
    ledger.record_applied([0, 0, 5])
    items = lease_all(make_ledger(entries, [0], position, shuffle=False), 0)
    assert [item.order_seed for item in items] == [order_seed, 0]


def test_abandoned_pass_is_not_resumed():
    entries, position = make_entries([10, 10]), SourcePosition()
    make_ledger(entries, [0], position).abandon()
    assert make_ledger(entries, [0], position).is_complete
    assert not make_ledger(entries, [0], position, repetition=1).is_complete


def test_record_grows_by_less_than_16_bytes_for_each_trained_file():
    rng, position = random.Random(0), SourcePosition()
    entries = [ListingEntry(rng.getrandbits(64), rng.getrandbits(24), 9, True) for _ in range(2000)]
    ledger = make_ledger(entries, range(3), position)
    for rank in range(3):
        for item in lease_all(ledger, rank):
            ledger.record_applied([item.key, 0, ENTRY_END])
    assert len(json.dumps(position.to_record())) < 16 * len(entries)
    assert make_ledger(entries, [0], save_and_restore(position)).is_complete
