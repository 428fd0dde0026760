from hypothesis import given
from hypothesis import strategies as st

from psstrategy.consistency.range_set import RangeSet

OPERATIONS = st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(0, 30)))


@given(OPERATIONS)
def test_range_set_matches_a_set_of_integers(operations):
    ranges, expected = RangeSet(), set()
    for is_addition, start, stop in operations:
        (ranges.add if is_addition else ranges.remove)(start, stop)
        expected = (expected.union if is_addition else expected.difference)(range(start, stop))
        assert {index for bounds in ranges for index in range(*bounds)} == expected
        assert ranges.element_count == len(expected)
        assert ranges.edges == sorted(set(ranges.edges))


def test_pop_range_stops_at_a_gap_at_max_length_and_at_max_stop():
    ranges = RangeSet([(0, 3), (5, 20)])
    assert [ranges.pop_range(4, 10) for _ in range(4)] == [(0, 3), (5, 9), (9, 10), (0, 0)]
