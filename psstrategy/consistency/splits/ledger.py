"""Which worker trains which rows in one call of `job.read_batches`.

Rules:

1. Each untrained offset of an assigned pass is in the work queue of exactly one worker.
2. An offset is trained when a push that names it is applied, or when a worker reports that no row
   is mapped to it.
3. A pass is assigned to all workers at once, so a worker's items do not depend on timing.
4. When a worker is idle, the others return the rows that they have not passed to their scripts,
   and these are assigned again. That does depend on timing, so a sync loop does it only after its
   set of workers has changed, or with `follow`.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from psstrategy.consistency.range_set import RangeSet
from psstrategy.consistency.splits import assignment
from psstrategy.consistency.splits.position import SourcePosition
from psstrategy.consistency.splits.spec import (
    ENTRY_END,
    ListingEntry,
    SourceSpec,
    WorkItem,
    hash_integers,
    iter_item_ranges,
    parse_item_key,
)
from psstrategy.consistency.splits.work_queue import WorkItemQueue


class SplitLease(NamedTuple):
    items: list[WorkItem]
    """All of one pass."""
    queued_weight: int
    """What the worker has in that pass after `items`."""
    share_weight: int
    """One worker's share of a whole pass."""


class _Backlog(NamedTuple):
    """Entries that were listed together, and the first of their passes that is not assigned."""

    entry_indices: range
    pass_index: int


class SplitLedger:
    def __init__(self, spec: SourceSpec, position: SourcePosition, in_rounds: bool) -> None:
        self.spec = spec._replace(entries=())
        self._position = position
        self._is_static = in_rounds and not spec.follow
        self._entries: list[ListingEntry] = []
        self._fingerprints: dict[int, int] = {}
        self._backlogs: deque[_Backlog] = deque()
        self._work_queues: dict[int, WorkItemQueue] = {}
        self._unassigned_items: list[WorkItem] = []
        self._assignment_keys: dict[int, str] = {}
        self._assigned_pass_count = 0
        self._pass_weight = self._trained_weight = 0
        self.add_entries(spec.entries)

    @property
    def ranks(self) -> list[int]:
        return sorted(self._work_queues)

    @property
    def progress(self) -> float:
        """The trained fraction of all passes, by size."""
        total_weight = self._pass_weight * self.spec.pass_count
        return min(1.0, self._trained_weight / total_weight) if total_weight else 1.0

    @property
    def is_complete(self) -> bool:
        for work_queue in self._work_queues.values():
            work_queue.remove_completed(self._get_remaining_ranges)
        return (
            not self._unassigned_items
            and not any(
                self.has_work(rank) or work_queue.has_leased_items
                for rank, work_queue in self._work_queues.items()
            )
            and not self._backlogs
        )

    @property
    def is_idle(self) -> bool:
        """No worker has a batch left. Some gradients may still be accumulating."""
        return all(work_queue.is_idle for work_queue in self._work_queues.values())

    def has_work(self, rank: int) -> bool:
        return bool(self._backlogs) or self._work_queues[rank].has_queued_items

    def find_changed_entries(self, entries: Iterable[ListingEntry]) -> list[int]:
        """Return the ids of `entries` that differ from what was trained or is being trained."""
        return [
            entry.entry_id
            for entry in entries
            if self._position.has_changed(entry)
            or self._fingerprints.get(entry.entry_id, entry.fingerprint) != entry.fingerprint
        ]

    def add_entries(self, entries: Iterable[ListingEntry]) -> None:
        """Extend the listing by the `entries` that it lacks."""
        spec, start_index = self.spec, len(self._entries)
        first_pass_index = spec.pass_count
        for entry in entries:
            if entry.entry_id in self._fingerprints:
                continue
            self._entries.append(entry)
            self._fingerprints[entry.entry_id] = entry.fingerprint
            completed_count = self._position.count_completed_passes(
                entry, spec.first_pass, spec.pass_count
            )
            first_pass_index = min(first_pass_index, completed_count)
            self._pass_weight += entry.get_weight()
            self._trained_weight += completed_count * entry.get_weight()
            for pass_id, partial in self._position.get_partial_passes(entry).items():
                if spec.first_pass <= pass_id < spec.first_pass.advance(spec.pass_count):
                    untrained_weight = entry.get_weight(
                        ENTRY_END - partial.completed_ranges.element_count
                    )
                    self._trained_weight += entry.get_weight() - untrained_weight
        if first_pass_index < spec.pass_count:
            entry_indices = range(start_index, len(self._entries))
            self._backlogs.append(_Backlog(entry_indices, first_pass_index))

    def admit(self, rank: int) -> None:
        if self._assigned_pass_count:
            self._allow_rebalancing()
        self._work_queues[rank] = WorkItemQueue()
        items, self._unassigned_items = self._unassigned_items, []
        self._reassign(items, [rank])

    def reclaim(self, rank: int) -> None:
        """Reassign the worker's untrained items. None of its pushes may be in doubt."""
        work_queue = self._work_queues.pop(rank)
        work_queue.remove_completed(self._get_remaining_ranges)
        self._is_static = False
        if self._work_queues:
            self._reassign(work_queue.pop_items(), self.ranks)
        else:
            self._unassigned_items += work_queue.pop_items()

    def abandon(self) -> None:
        """The script has left the loop, so no resume trains the rest of these passes."""
        if not self.spec.follow and not self.is_complete:
            next_pass = self.spec.first_pass.advance(self.spec.pass_count)
            for entry in self._entries:
                self._position.skip_to_pass(entry, next_pass)
        self._allow_rebalancing()

    def lease(self, rank: int) -> SplitLease:
        work_queue = self._work_queues[rank]
        if work_queue.needs_cleanup:
            work_queue.remove_completed(self._get_remaining_ranges)
        while self._backlogs and not work_queue.has_queued_items:
            self._assign_next_pass()
        items, queued_weight = work_queue.lease()
        return SplitLease(items, queued_weight, self._pass_weight // len(self._work_queues))

    def mark_idle(self, rank: int) -> None:
        self._work_queues[rank].is_idle = not self.has_work(rank)

    def should_return(self, rank: int) -> bool:
        """Whether the worker should call `return_ranges`, so that an idle worker gets a part."""
        if self._is_static or self._work_queues[rank].is_idle or not self._get_idle_ranks():
            return False
        self._work_queues[rank].remove_completed(self._get_remaining_ranges)
        return self._work_queues[rank].is_divisible

    def return_ranges(self, rank: int, item_ranges: Iterable[int]) -> None:
        """Share the worker's queue and the leased `item_ranges` between it and the idle workers."""
        ranges_per_key: defaultdict[int, RangeSet] = defaultdict(RangeSet)
        for key, start, stop in iter_item_ranges(item_ranges):
            ranges_per_key[key].add(start, stop)
        self._allow_rebalancing()
        ranks = sorted({rank, *self._get_idle_ranks()})
        self._reassign(self._work_queues[rank].pop_items(ranges_per_key), ranks)

    def record_applied(self, item_ranges: Iterable[int]) -> None:
        for key, start, stop in iter_item_ranges(item_ranges):
            pass_index, entry_index = parse_item_key(key)
            entry, pass_id = self._entries[entry_index], self.spec.first_pass.advance(pass_index)
            order_seed = self.spec.get_order_seed(pass_index)
            completed = self._position.record_range(entry, pass_id, order_seed, start, stop)
            is_complete = completed.edges == [0, ENTRY_END]
            if entry.is_divisible or is_complete:
                self._trained_weight += entry.get_weight(stop - start)
            if is_complete:
                self._position.compact(entry, self.spec.first_pass)

    def _get_remaining_ranges(self, item: WorkItem) -> RangeSet:
        pass_id = self.spec.first_pass.advance(item.pass_index)
        return self._position.get_remaining_ranges(item.entry, pass_id)

    def _get_idle_ranks(self) -> list[int]:
        return [rank for rank, work_queue in self._work_queues.items() if work_queue.is_idle]

    def _allow_rebalancing(self) -> None:
        self._is_static = False
        self._position.assignments.clear()

    def _reassign(self, items: list[WorkItem], ranks: Sequence[int]) -> None:
        self._enqueue(assignment.assign_items(items, len(ranks)), ranks)

    def _enqueue(self, items_per_worker: assignment.Assignment, ranks: Sequence[int]) -> None:
        for rank, items in zip(ranks, items_per_worker, strict=True):
            self._work_queues[rank].enqueue(items)

    def _assign_next_pass(self) -> None:
        entry_indices, pass_index = self._backlogs.popleft()
        if pass_index + 1 < self.spec.pass_count:
            self._backlogs.appendleft(_Backlog(entry_indices, pass_index + 1))
        self._assigned_pass_count += 1
        items, ranks = self._list_untrained_items(entry_indices, pass_index), self.ranks
        # With fewer indivisible entries than workers, each pass starts at another worker.
        first_worker = entry_indices.start + pass_index * len(entry_indices)
        if not self._is_static or len(ranks) == 1:
            self._enqueue(assignment.assign_items(items, len(ranks), first_worker), ranks)
            return
        key, records = self._make_assignment_key(pass_index), self._position.assignments
        if key in records:
            items_per_worker = assignment.restore_assignment(records[key], items, len(ranks))
        else:
            items_per_worker = assignment.assign_items(items, len(ranks), first_worker)
            records[key] = assignment.encode_assignment(items_per_worker, len(self._entries))
        self._enqueue(items_per_worker, ranks)
        self._assignment_keys[pass_index] = key
        self._remove_completed_assignments()

    def _list_untrained_items(self, entry_indices: range, pass_index: int) -> list[WorkItem]:
        pass_id = self.spec.first_pass.advance(pass_index)
        order_seed = self.spec.get_order_seed(pass_index)
        items = []
        for index in entry_indices:
            entry = self._entries[index]
            if ranges := self._position.get_remaining_ranges(entry, pass_id):
                partial = self._position.get_partial_passes(entry).get(pass_id)
                item_seed = partial.order_seed if partial else order_seed
                items.append(WorkItem(entry, index, pass_index, item_seed, ranges))
        return assignment.order_items(items, order_seed)

    def _make_assignment_key(self, pass_index: int) -> str:
        pass_id = self.spec.first_pass.advance(pass_index)
        order_seed = self.spec.get_order_seed(pass_index)
        return f"{hash_integers(*pass_id, order_seed, *self.ranks, *self._fingerprints):016x}"

    def _remove_completed_assignments(self) -> None:
        open_passes = set(
            chain.from_iterable(queue.get_pass_indices() for queue in self._work_queues.values())
        )
        for pass_index in self._assignment_keys.keys() - open_passes:
            self._position.assignments.pop(self._assignment_keys.pop(pass_index), None)
