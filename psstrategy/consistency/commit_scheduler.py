"""When one shard applies a push.

Rules:

1. A worker stages a push on every shard. It commits the push only when all shards have staged it,
   and stages the next only when all have applied it.
2. So a push that is applied on any shard is staged on all, and no shard is more than one push of
   any worker behind another shard.
3. Sync applies a round when every active worker has committed. The other modes apply each commit
   separately; half-async delays the commit of a worker that would exceed `max_staleness`.
4. The members change only in a cut: `pause` every shard, `merge_sequence_numbers` of what they
   have applied, `roll_forward` each to the result, then `resume` each. By rule 2 rolling forward
   always succeeds, so after a cut all shards have applied the same pushes, and a fenced worker's
   last push is on all of them or on none.

Messages may be lost, duplicated or delayed. A push's sequence number makes each call idempotent.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

PushT = TypeVar("PushT")


class MemberInfo(NamedTuple):
    """The shards' record of a worker. Incarnation 0 is a worker that has not joined yet."""

    rank: int
    incarnation: int
    is_active: bool
    join_order: int = 0


class FencedError(Exception):
    """The caller's incarnation is no longer a member."""


@dataclass(slots=True)
class _CommitState(Generic[PushT]):
    """One member's pushes on this shard."""

    member: MemberInfo
    worker_step: int = 0
    applied_sequence_number: int = 0
    staged_sequence_number: int = 0
    staged_push: PushT | None = None
    is_committed: bool = False


def merge_sequence_numbers(per_shard: Iterable[Mapping[int, int]]) -> dict[int, int]:
    """Return each rank's maximum over all shards."""
    maximum_per_rank: dict[int, int] = {}
    for sequence_number_per_rank in per_shard:
        for rank, sequence_number in sequence_number_per_rank.items():
            maximum_per_rank[rank] = max(sequence_number, maximum_per_rank.get(rank, 0))
    return maximum_per_rank


def describe_fenced_worker(rank: int, incarnation: int) -> str:
    return f"worker {rank} (incarnation {incarnation}) was fenced and must rejoin"


class CommitScheduler(Generic[PushT]):
    """Stores staged pushes, and returns them in groups. Each group is one optimizer step.

    The methods that take an `incarnation` raise `FencedError` unless it is a member.
    """

    def __init__(self, uses_rounds: bool, max_staleness: int | None = None) -> None:
        self._uses_rounds = uses_rounds
        self._max_staleness = max_staleness
        self._state_per_rank: dict[int, _CommitState[PushT]] = {}
        self._is_paused = False

    def get_member(self, rank: int, incarnation: int) -> MemberInfo:
        return self._get_state(rank, incarnation).member

    def is_duplicate(self, rank: int, incarnation: int, sequence_number: int) -> bool:
        return sequence_number <= self._get_state(rank, incarnation).staged_sequence_number

    def stage_push(self, rank: int, incarnation: int, sequence_number: int, push: PushT) -> None:
        """Store `push` until its commit. It replaces an earlier push that was not committed."""
        state = self._get_state(rank, incarnation)
        if sequence_number <= state.staged_sequence_number:
            return
        if state.is_committed:
            raise ValueError(
                f"worker {rank} staged push {sequence_number} before push "
                f"{state.staged_sequence_number} was applied"
            )
        state.staged_sequence_number, state.staged_push = sequence_number, push

    def commit_push(self, rank: int, incarnation: int, sequence_number: int) -> PushT | None:
        """Return the push, or None if it is already applied."""
        state = self._get_state(rank, incarnation)
        if sequence_number <= state.applied_sequence_number:
            return None
        if sequence_number != state.staged_sequence_number:
            raise ValueError(f"worker {rank} committed push {sequence_number}, which is not staged")
        state.is_committed = True
        return state.staged_push

    def get_staged_pushes(self) -> dict[int, PushT]:
        """Return the pushes that are not yet applied, by rank."""
        return {
            rank: state.staged_push
            for rank, state in self._state_per_rank.items()
            if state.staged_push is not None
        }

    def is_committed(self, rank: int) -> bool:
        """Whether `rank` has a committed push that is not yet applied."""
        return self._state_per_rank[rank].is_committed

    def pop_ready_groups(self) -> list[list[PushT]]:
        """Remove and return the groups that the shard must apply now, in order."""
        if self._is_paused:
            return []
        states = self._state_per_rank.values()
        if self._uses_rounds:
            if any(state.member.is_active and not state.is_committed for state in states):
                return []
            return self._pop_groups([state for state in states if state.is_committed])
        groups: list[list[PushT]] = []
        while ready_states := [
            state for state in states if state.is_committed and not self._list_stragglers(state, 1)
        ]:
            groups += self._pop_groups(ready_states)
        return groups

    def is_commit_complete(self, rank: int, incarnation: int, sequence_number: int) -> bool:
        """Whether the push is applied, and its worker is within the staleness bound."""
        state = self._get_state(rank, incarnation)
        is_applied = sequence_number <= state.applied_sequence_number
        return is_applied and not self._list_stragglers(state, 0)

    def list_awaited_ranks(self, rank: int) -> list[int]:
        """Return the ranks that the commit of `rank` waits for."""
        if self._uses_rounds:
            return [
                other_rank
                for other_rank, state in self._state_per_rank.items()
                if state.member.is_active and not state.is_committed
            ]
        state = self._state_per_rank.get(rank)
        return self._list_stragglers(state, int(state.is_committed)) if state else []

    def pause(self) -> dict[int, int]:
        """Stop returning ready groups. Returns each rank's last applied sequence number."""
        self._is_paused = True
        return {rank: state.applied_sequence_number for rank, state in self._state_per_rank.items()}

    def roll_forward(self, sequence_number_per_rank: Mapping[int, int]) -> list[list[PushT]]:
        """Remove and return the groups that another shard has applied and this one has not."""
        lagging_states = []
        for rank, state in self._state_per_rank.items():
            sequence_number = sequence_number_per_rank.get(rank, 0)
            if state.applied_sequence_number < sequence_number:
                if state.staged_sequence_number != sequence_number:
                    raise ValueError(
                        f"another shard has applied push {sequence_number} of worker {rank}, "
                        "which is not staged on this shard"
                    )
                lagging_states.append(state)
        return self._pop_groups(lagging_states)

    def resume(self, members: Iterable[MemberInfo]) -> None:
        """End the pause, and fence every incarnation that is not in `members`."""
        previous_states, self._state_per_rank = self._state_per_rank, {}
        members = sorted(members)
        step_per_continuing_rank = {
            member.rank: state.worker_step
            for member in members
            if member.is_active
            and (state := previous_states.get(member.rank))
            and state.member.is_active
        }
        # A reactivated worker starts at the slowest worker's step, so that it blocks no other.
        min_step = min(step_per_continuing_rank.values(), default=0)
        for member in members:
            state = previous_states.get(member.rank)
            if state is None or state.member.incarnation != member.incarnation:
                state = _CommitState(member)
            state.member = member
            state.worker_step = step_per_continuing_rank.get(member.rank, min_step)
            self._state_per_rank[member.rank] = state
        self._is_paused = False

    def _get_state(self, rank: int, incarnation: int) -> _CommitState[PushT]:
        state = self._state_per_rank.get(rank)
        if state is None or state.member.incarnation != incarnation:
            raise FencedError(describe_fenced_worker(rank, incarnation))
        return state

    def _list_stragglers(self, state: _CommitState[PushT], extra_steps: int) -> list[int]:
        """Return the ranks that would exceed `max_staleness` if `state` took `extra_steps`."""
        if self._max_staleness is None:
            return []
        # With a bound of 0 one worker must still step first. It then waits for the others.
        min_step = state.worker_step + extra_steps - max(self._max_staleness, extra_steps)
        return [
            rank
            for rank, other_state in self._state_per_rank.items()
            if other_state.member.is_active and other_state.worker_step < min_step
        ]

    def _pop_groups(self, states: list[_CommitState[PushT]]) -> list[list[PushT]]:
        pushes = [state.staged_push for state in states if state.staged_push is not None]
        for state in states:
            state.applied_sequence_number = state.staged_sequence_number
            state.staged_push, state.is_committed = None, False
            state.worker_step += 1
        return [pushes] if self._uses_rounds and pushes else [[push] for push in pushes]
