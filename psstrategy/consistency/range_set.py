"""Sets of sample indices."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

SampleRange = tuple[int, int]
"""Start and stop, as in `range`."""


def edges_to_ranges(edges: Iterable[int]) -> list[SampleRange]:
    """Convert start, stop, start, stop, ... to pairs."""
    edge_iterator = iter(edges)
    return list(zip(edge_iterator, edge_iterator, strict=False))


class RangeSet:
    """A set of integers, stored as the sorted edges of its disjoint ranges."""

    def __init__(self, ranges: Iterable[SampleRange] = ()) -> None:
        self.edges: list[int] = []
        for start, stop in ranges:
            self.add(start, stop)

    def __iter__(self) -> Iterator[SampleRange]:
        return iter(edges_to_ranges(self.edges))

    def __bool__(self) -> bool:
        return bool(self.edges)

    @property
    def element_count(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def count_below(self, max_stop: int, max_count: int) -> int:
        """Return the number of elements below `max_stop`, or at least `max_count` if it is more."""
        edges, count = self.edges, 0
        for index in range(0, len(edges), 2):
            if count >= max_count or edges[index] >= max_stop:
                break
            count += min(edges[index + 1], max_stop) - edges[index]
        return count

    def add(self, start: int, stop: int) -> None:
        self._set_range(start, stop, is_included=True)

    def remove(self, start: int, stop: int) -> None:
        self._set_range(start, stop, is_included=False)

    def difference(self, other: "RangeSet") -> "RangeSet":
        result = RangeSet(self)
        for start, stop in other:
            result.remove(start, stop)
        return result

    def pop_range(self, max_length: int, max_stop: int) -> SampleRange:
        """Remove and return the lowest contiguous elements. (0, 0) if none is below `max_stop`."""
        if not self.edges or self.edges[0] >= max_stop:
            return (0, 0)
        start = self.edges[0]
        stop = min(start + max_length, self.edges[1], max_stop)
        self.remove(start, stop)
        return start, stop

    def _set_range(self, start: int, stop: int, is_included: bool) -> None:
        if start >= stop:
            return
        start_index, stop_index = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        # An even index is outside all ranges. An edge is needed only where inclusion changes.
        self.edges[start_index:stop_index] = [
            edge
            for edge, index in ((start, start_index), (stop, stop_index))
            if (index % 2 == 0) == is_included
        ]
