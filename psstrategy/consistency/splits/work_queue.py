"""The work items that one worker is responsible for."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from psstrategy.consistency.range_set import RangeSet
from psstrategy.consistency.splits.spec import WorkItem, intersect_ranges

_MAX_LEASE_ITEM_COUNT = 64


@dataclass(slots=True)
class _PassQueue:
    items: deque[WorkItem]
    weight: int


class WorkItemQueue:
    """An item is queued until the worker leases it, and leased until its pushes are applied."""

    def __init__(self) -> None:
        self.is_idle = False
        """The worker has no batch left, and nothing has been queued since."""
        self._queues: dict[int, _PassQueue] = {}
        self._leased_items: list[WorkItem] = []
        self._item_count_at_cleanup = 0

    @property
    def has_queued_items(self) -> bool:
        return bool(self._queues)

    @property
    def has_leased_items(self) -> bool:
        return bool(self._leased_items)

    @property
    def is_divisible(self) -> bool:
        """Whether another worker could take over a part."""
        leased = self._leased_items
        return bool(self._queues) or len(leased) > 1 or any(i.entry.is_divisible for i in leased)

    @property
    def needs_cleanup(self) -> bool:
        """Whether calling `remove_completed` now keeps its cost per item constant."""
        return len(self._leased_items) >= 2 * self._item_count_at_cleanup

    def get_pass_indices(self) -> set[int]:
        return {*self._queues, *(item.pass_index for item in self._leased_items)}

    def enqueue(self, items: list[WorkItem]) -> None:
        for item in items:
            if (queue := self._queues.get(item.pass_index)) is None:
                queue = self._queues[item.pass_index] = _PassQueue(deque(), 0)
            queue.items.append(item)
            queue.weight += item.weight
            self.is_idle = False

    def lease(self) -> tuple[list[WorkItem], int]:
        """Return the next items of the earliest pass, and the weight that it still has queued."""
        if not self._queues:
            return [], 0
        pass_index = min(self._queues)
        queue = self._queues[pass_index]
        item_count = min(len(queue.items), _MAX_LEASE_ITEM_COUNT)
        items = [queue.items.popleft() for _ in range(item_count)]
        queue.weight -= sum(item.weight for item in items)
        if not queue.items:
            del self._queues[pass_index]
        self._leased_items += items
        return items, queue.weight

    def remove_completed(self, get_remaining_ranges: Callable[[WorkItem], RangeSet]) -> None:
        self._leased_items = [
            item._replace(ranges=ranges)
            for item in self._leased_items
            if (ranges := intersect_ranges(item.ranges, get_remaining_ranges(item)))
        ]
        self._item_count_at_cleanup = len(self._leased_items)

    def pop_items(self, ranges_per_key: dict[int, RangeSet] | None = None) -> list[WorkItem]:
        """Remove the queued items, and the given leased ranges. None stands for all of them."""
        popped, kept = [], []
        for item in self._leased_items:
            ranges = item.ranges
            if ranges_per_key is not None:
                ranges = intersect_ranges(ranges, ranges_per_key.get(item.key, RangeSet()))
            if ranges:
                popped.append(item._replace(ranges=ranges))
            if rest := item.ranges.difference(ranges):
                kept.append(item._replace(ranges=rest))
        popped += [item for queue in self._queues.values() for item in queue.items]
        self._leased_items, self._queues = kept, {}
        return popped
