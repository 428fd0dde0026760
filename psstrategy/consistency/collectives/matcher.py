"""Decides which calls form a collective, and what each caller gets.

Rules:

1. A call that a completed collective includes gets that result again.
2. A worker that is catching up gets the result of the completed collective with its id. Since it
   sees the values that the other workers saw, it takes the same branches of the script.
3. When no worker is active, the calls that come first in the script form a collective. Workers
   that wait elsewhere do not take part, so they block no other worker.
4. A late joiner takes part if its id is equal. No worker waits for it, and it waits for no loop.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from psstrategy.consistency.collectives.call import GATHER, CollectiveCall, CollectiveResult
from psstrategy.consistency.collectives.history import MAX_SEGMENT_BYTES, CollectiveHistory
from psstrategy.consistency.collectives.reduction import reduce_payloads
from psstrategy.errors import MismatchError

MAX_GATHER_BYTES = 1 << 30


class MemberView(NamedTuple):
    """The membership queries that the matching rules need."""

    call_per_rank: Mapping[int, CollectiveCall]
    current_ranks: Set[int]
    """All members but the late joiners."""
    passed_ranks: Set[int]
    """The callers whose next loop, or a later one, the job has begun."""
    awaited_ranks: Set[int]
    """The current members, and those that have reconnected."""
    waiting_ranks: Set[int]
    """At any sync point."""
    is_loop_running: bool

    def has_reached_job(self, rank: int, result: CollectiveResult) -> bool:
        """Whether the others must wait for this caller from now on, if it is a late joiner."""
        call = self.call_per_rank[rank]
        is_current = call.collective_id.is_outside_loop and rank not in self.passed_ranks
        return is_current and result.has_call(call)


class CollectiveMatcher:
    def __init__(self) -> None:
        self.history = CollectiveHistory()

    def resolve_calls(self, members: MemberView) -> dict[int, CollectiveResult]:
        """Return the results of the calls that can return now, by rank."""
        result_per_rank, pending_call_per_rank = {}, {}
        for rank, call in sorted(members.call_per_rank.items()):
            if result := self._resolve_lagging_call(members, rank, call):
                result_per_rank[rank] = result
            else:
                pending_call_per_rank[rank] = call
        still_waiting_ranks = members.waiting_ranks - result_per_rank.keys()
        if pending_call_per_rank and members.awaited_ranks <= still_waiting_ranks:
            call_per_rank = _select_first_calls(pending_call_per_rank, members.current_ranks)
            result = _combine_calls(call_per_rank, members.current_ranks)
            self.history.add_result(result)
            result_per_rank |= dict.fromkeys(call_per_rank, result)
        return result_per_rank

    def _resolve_lagging_call(
        self, members: MemberView, rank: int, call: CollectiveCall
    ) -> CollectiveResult | None:
        history, collective_id = self.history, call.collective_id
        is_late_joiner = rank not in members.current_ranks
        if result := history.find_result(call, is_replay=is_late_joiner or call.may_be_replay):
            return result
        if not is_late_joiner:
            return None
        if not collective_id.is_outside_loop:  # It was fenced, so its batch is stale.
            return _combine_alone(rank, call)
        is_passed = rank in members.passed_ranks
        if history.has_evicted and (is_passed or history.has_later_result(collective_id)):
            error = (
                "this worker replaces a lost one and calls a collective whose result the job no "
                f"longer has: it keeps the first and the last {MAX_SEGMENT_BYTES >> 20} MiB of "
                "results. Take the epochs from job.iter_epochs, so that finished ones are skipped"
            )
            return CollectiveResult(collective_id, call.operation, {}, (), error=error)
        return _combine_alone(rank, call) if is_passed and members.is_loop_running else None


def _combine_alone(rank: int, call: CollectiveCall) -> CollectiveResult:
    return _combine_calls({rank: call}, {rank})


def _select_first_calls(
    call_per_rank: dict[int, CollectiveCall], current_ranks: Set[int]
) -> dict[int, CollectiveCall]:
    """Current workers match with any index, since a worker without a batch skips calls."""
    id_per_rank = {rank: call.collective_id for rank, call in call_per_rank.items()}
    first_id = min(id_per_rank.values())
    ranks = [rank for rank, other_id in id_per_rank.items() if other_id[:-1] == first_id[:-1]]
    current_ids = (id_per_rank[rank] for rank in ranks if rank in current_ranks)
    expected_id = max(current_ids, default=first_id)
    return {
        rank: call_per_rank[rank]
        for rank in ranks
        if rank in current_ranks or id_per_rank[rank] == expected_id
    }


def _combine_calls(
    call_per_rank: dict[int, CollectiveCall], current_ranks: Set[int]
) -> CollectiveResult:
    calls = list(call_per_rank.values())
    result = CollectiveResult(
        max(call.collective_id for call in calls),
        calls[0].operation,
        {rank: call.call_id for rank, call in call_per_rank.items()},
        (),
    )
    if not current_ranks.isdisjoint(call_per_rank):
        result = result._replace(absent_ranks=tuple(sorted(current_ranks - call_per_rank.keys())))
    try:
        return result._replace(payloads=_combine_payloads(call_per_rank))
    except ValueError as error:
        return result._replace(error=str(error))


def _combine_payloads(call_per_rank: dict[int, CollectiveCall]) -> tuple[bytes, ...]:
    (first_rank, first_call), *other_items = call_per_rank.items()
    for rank, call in other_items:
        if call.operation != first_call.operation:
            raise MismatchError(
                f"worker {first_rank} called {describe_operation(first_call.operation)} and "
                f"worker {rank} {describe_operation(call.operation)}"
            )
    payload_per_rank = {rank: call.payload for rank, call in call_per_rank.items()}
    if first_call.operation != GATHER:
        return (reduce_payloads(first_call.operation, payload_per_rank),)
    if (size_bytes := sum(map(len, payload_per_rank.values()))) > MAX_GATHER_BYTES:
        raise ValueError(
            f"the arrays of all workers take {size_bytes:,} bytes, over the limit of "
            f"{MAX_GATHER_BYTES:,}: gather them in parts, or reduce a histogram"
        )
    return tuple(payload_per_rank.values())


def describe_operation(operation: str) -> str:
    return "all_gather" if operation == GATHER else f"all_reduce(op={operation!r})"
