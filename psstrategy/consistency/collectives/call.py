"""A worker's call of a collective, and the result that all its participants get."""

from typing import NamedTuple

GATHER = "gather"
"""The operation that returns every payload. All others are reductions."""


class CollectiveId(NamedTuple):
    """Identifies a collective in every worker and in a replacement. Sorts in script order."""

    position: tuple[int, ...]
    """The id of the next loop, also inside a loop."""
    is_outside_loop: bool
    call_index: int
    """Counted from 0 whenever an earlier field changes."""


class CollectiveCall(NamedTuple):
    collective_id: CollectiveId
    call_id: int
    """Random, and the same when the call is repeated after a fault."""
    operation: str
    payload: bytes
    may_be_replay: bool
    """The process has not yet shown that it is at the job's position in the script."""


class CollectiveResult(NamedTuple):
    collective_id: CollectiveId
    operation: str
    call_id_per_rank: dict[int, int]
    """The participants, in rank order."""
    payloads: tuple[bytes, ...]
    """One for each participant, or one for a reduction. Empty if there is an `error`."""
    absent_ranks: tuple[int, ...] = ()
    """The live workers that waited at another sync point."""
    error: str = ""

    def has_call(self, call: CollectiveCall) -> bool:
        return call.call_id in self.call_id_per_rank.values()
