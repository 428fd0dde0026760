"""Which worker reads which rows in an evaluation pass, `job.read_batches(training=False)`.

Rules:

1. The workers that wait at the start of a pass when no member is active are its participants. So
   one worker may evaluate alone, and a pass has no loop id.
2. Each participant waits again after its share. The script's results die with a worker, so the
   whole share of a lost participant is divided among the waiting ones.
3. A worker that arrives after the start gets no rows, unless all participants are lost.
4. Every wait carries the worker's plan, so a rollback of the coordinator loses nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.splits.assignment import assign_items, order_items
from psstrategy.consistency.splits.spec import ALL_OFFSETS, ListingEntry, WorkItem


class EvaluationId(NamedTuple):
    loop_id: LoopId
    """Of the script's next loop."""
    source_digest: int
    call_index: int
    """Counts the passes over this source at `loop_id` from 1. It is 0 inside a training loop,
    where a replacement has not made the earlier calls."""

    @property
    def is_outside_loop(self) -> bool:
        return self.call_index > 0


class EvaluationRound(NamedTuple):
    """Divides the shares of the lost workers, or in the first round all rows."""

    lost_ids: tuple[int, ...]
    reader_ids: tuple[int, ...]


class EvaluationPlan(NamedTuple):
    plan_id: int
    entries: Sequence[ListingEntry]
    rounds: tuple[EvaluationRound, ...] = ()
    """Empty in a worker's proposal, with which it begins a pass."""

    @property
    def participant_ids(self) -> set[int]:
        """Without those that a round has declared lost."""
        lost_ids = {worker_id for round_ in self.rounds for worker_id in round_.lost_ids}
        return set(self.rounds[0].reader_ids) - lost_ids if self.rounds else set()

    def list_shares(self, worker_id: int, order_seeds: Sequence[int]) -> list[list[WorkItem]]:
        """Return the worker's items in each round. `order_seeds` has one element per pass."""
        items = [
            item
            for pass_index, seed in enumerate(order_seeds)
            for item in order_items(
                [WorkItem(e, i, pass_index, seed, ALL_OFFSETS) for i, e in enumerate(self.entries)],
                seed,
            )
        ]
        shares, items_per_worker = [], defaultdict[int, list[WorkItem]](list)
        for lost_ids, reader_ids in self.rounds:
            items += [item for lost_id in lost_ids for item in items_per_worker.pop(lost_id, ())]
            assignment = dict(zip(reader_ids, assign_items(items, len(reader_ids)), strict=True))
            for reader_id, reader_items in assignment.items():
                items_per_worker[reader_id] += reader_items
            shares.append(assignment.get(worker_id, []))
            items = []
        return shares


class EvaluationCall(NamedTuple):
    """The worker has read its shares of all rounds of `plan`."""

    evaluation_id: EvaluationId
    worker_id: int
    """Random, and the same in all sessions of a process."""
    plan: EvaluationPlan
    previous_plan_id: int
    """Of the worker's previous pass, which it may have left by `break`."""


class EvaluationPlanner:
    """A worker is released with a plan. If that has no new round, its pass has ended."""

    def __init__(self) -> None:
        self._finished_worker_ids: set[int] = set()
        """Their scripts have ended, so their shares are not read again."""
        self._call_per_rank: dict[int, EvaluationCall] = {}
        self._result_per_rank: dict[int, EvaluationPlan] = {}
        self._plan_per_id: dict[EvaluationId, EvaluationPlan] = {}
        """The passes outside loops since the latest loop."""

    def record_call(self, rank: int, call: EvaluationCall) -> None:
        self._call_per_rank[rank] = call
        self._result_per_rank[rank] = call.plan
        if call.plan.rounds:
            self._record_plan(call.evaluation_id, call.plan)

    def remove_member(self, rank: int, is_finished: bool) -> None:
        """A worker counts as lost until it declares a call in its next session."""
        self._result_per_rank.pop(rank, None)
        if (call := self._call_per_rank.pop(rank, None)) and is_finished:
            self._finished_worker_ids.add(call.worker_id)

    def get_call(self, rank: int) -> EvaluationCall:
        if rank not in self._call_per_rank:
            raise ValueError(f"worker {rank} has not declared an evaluation pass")
        return self._call_per_rank[rank]

    def get_result(self, rank: int) -> EvaluationPlan:
        return self._result_per_rank.get(rank, self.get_call(rank).plan)

    def is_participant(self, rank: int) -> bool:
        return self.get_call(rank).worker_id in self.get_result(rank).participant_ids

    def resolve_calls(self, ranks: Collection[int]) -> list[int]:
        """Return those of the waiting `ranks` that continue. No member may be active."""
        calls_per_id: defaultdict[EvaluationId, dict[int, EvaluationCall]] = defaultdict(dict)
        for rank in sorted(ranks):
            call = self._call_per_rank[rank]
            calls_per_id[call.evaluation_id][rank] = call
        # A worker that has left one pass by `break` waits until the others reach its next pass.
        unfinished_ids = [
            evaluation_id
            for evaluation_id, calls in calls_per_id.items()
            if any(call.plan.rounds for call in calls.values())
        ]
        first_loop_id = min(evaluation_id.loop_id for evaluation_id in calls_per_id)
        live_ids = self._finished_worker_ids | {c.worker_id for c in self._call_per_rank.values()}
        released_ranks = []
        for evaluation_id in unfinished_ids or calls_per_id:
            if unfinished_ids or evaluation_id.loop_id == first_loop_id:
                plan, pass_ranks = self._advance_pass(calls_per_id[evaluation_id], live_ids)
                self._record_plan(evaluation_id, plan)
                self._result_per_rank.update(dict.fromkeys(pass_ranks, plan))
                released_ranks += pass_ranks
        return released_ranks

    def _advance_pass(
        self, calls: dict[int, EvaluationCall], live_ids: set[int]
    ) -> tuple[EvaluationPlan, list[int]]:
        first_call = next(iter(calls.values()))
        plans = [call.plan for call in calls.values()]
        plans += filter(None, [self._plan_per_id.get(first_call.evaluation_id)])
        plan = max(plans, key=lambda candidate: len(candidate.rounds))
        if not plan.participant_ids & live_ids:
            reader_ids = tuple(call.worker_id for call in calls.values())
            return first_call.plan._replace(rounds=(EvaluationRound((), reader_ids),)), list(calls)
        calls = {r: call for r, call in calls.items() if call.previous_plan_id != plan.plan_id}
        if ranks := [r for r, call in calls.items() if len(call.plan.rounds) < len(plan.rounds)]:
            return plan, ranks
        if lost_ids := tuple(sorted(plan.participant_ids - live_ids)):
            reader_ids = tuple(call.worker_id for call in calls.values())
            plan = plan._replace(rounds=(*plan.rounds, EvaluationRound(lost_ids, reader_ids)))
        return plan, list(calls)

    def _record_plan(self, evaluation_id: EvaluationId, plan: EvaluationPlan) -> None:
        plans = self._plan_per_id
        is_current = len(plan.rounds) >= len(plans.get(evaluation_id, plan).rounds)
        if evaluation_id.is_outside_loop and is_current:
            self._plan_per_id = {
                key: value for key, value in plans.items() if key.loop_id >= evaluation_id.loop_id
            } | {evaluation_id: plan}
