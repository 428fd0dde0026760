"""Divides the entries of one pass among workers, as a function of the entries alone."""

import base64
import heapq
import zlib
from collections import defaultdict
from typing import Any

import numpy as np

from psstrategy.consistency.range_set import RangeSet
from psstrategy.consistency.splits.spec import (
    ENTRY_END,
    UNSHUFFLED,
    WEIGHT_PER_BYTE,
    WorkItem,
    hash_integers,
    intersect_ranges,
)

Assignment = list[list[WorkItem]]
"""The items of each worker, in training order."""

# Two workers decode the row group in which an entry is cut, so a small imbalance is cheaper.
_MAX_IMBALANCE_WEIGHT = (8 << 20) * WEIGHT_PER_BYTE
_MAX_IMBALANCE_DIVISOR = 4


def order_items(items: list[WorkItem], order_seed: int) -> list[WorkItem]:
    """Shuffle `items`. Any subset of them keeps its relative order."""
    if order_seed == UNSHUFFLED:
        return items
    return sorted(items, key=lambda item: hash_integers(order_seed, item.entry.entry_id))


def assign_items(items: list[WorkItem], worker_count: int, first_worker: int = 0) -> Assignment:
    """Give each item to the least loaded worker, cutting at most `worker_count - 1` times."""
    weights = [item.weight for item in items]
    quota = -(-sum(weights) // worker_count)
    tolerance = min(quota // _MAX_IMBALANCE_DIVISOR, _MAX_IMBALANCE_WEIGHT)
    assignment: Assignment = [[] for _ in range(worker_count)]
    loads = [(0, order) for order in range(worker_count)]
    for item, weight in zip(items, weights, strict=True):
        while item.ranges:
            load, order = loads[0]
            worker_items, capacity = assignment[(first_worker + order) % worker_count], quota - load
            if not (item.entry.is_divisible and capacity > 0 and weight > capacity + tolerance):
                worker_items.append(item)
                heapq.heapreplace(loads, (load + weight, order))
                break
            head, tail = _cut_ranges(
                item.ranges, -(-item.ranges.element_count * capacity // weight)
            )
            worker_items.append(item._replace(ranges=head))
            heapq.heapreplace(loads, (quota, order))
            item, weight = item._replace(ranges=tail), weight - capacity
    return assignment


def _cut_ranges(ranges: RangeSet, head_size: int) -> tuple[RangeSet, RangeSet]:
    head = RangeSet()
    for start, stop in ranges:
        head.add(start, min(stop, start + head_size - head.element_count))
    return head, ranges.difference(head)


def encode_assignment(assignment: Assignment, entry_count: int) -> dict[str, Any]:
    """Record the owner of each entry, from which a restored job continues with the same batches."""
    owners = np.zeros(entry_count, "<u2")
    cuts = []
    for worker_index, items in enumerate(assignment):
        for item in items:
            edges = item.ranges.edges
            if edges == [0, ENTRY_END]:
                owners[item.entry_index] = worker_index
            else:
                cuts.append([item.entry_index, worker_index, edges[0], edges[-1]])
    return {"owners": base64.b64encode(zlib.compress(owners.tobytes(), 1)).decode(), "cuts": cuts}


def restore_assignment(
    record: dict[str, Any], items: list[WorkItem], worker_count: int
) -> Assignment:
    """Give what remains of the recorded items to the same workers."""
    owners = np.frombuffer(zlib.decompress(base64.b64decode(record["owners"])), "<u2")
    cuts_per_entry = defaultdict(list)
    for entry_index, worker_index, start, stop in record["cuts"]:
        cuts_per_entry[entry_index].append((worker_index, RangeSet([(start, stop)])))
    assignment: Assignment = [[] for _ in range(worker_count)]
    for item in items:
        if item.entry_index not in cuts_per_entry:
            assignment[owners[item.entry_index]].append(item)
        for worker_index, bounds in cuts_per_entry.get(item.entry_index, ()):
            if ranges := intersect_ranges(item.ranges, bounds):
                assignment[worker_index].append(item._replace(ranges=ranges))
    return assignment
