"""Selects the tracked state that a checkpoint saves, and that a joining worker loads."""

import asyncio
from typing import Any

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.membership import Membership
from psstrategy.server.coordinator.worker_record import WorkerProgress, WorkerRecord
from psstrategy.transport.generated import psstrategy_pb2 as pb


class TrackedStateIndex:
    """For each rank, the worker that reported a state last. The states are in its record."""

    def __init__(self, membership: Membership, job_record: dict[str, Any]) -> None:
        self.change_count = 0
        self._membership = membership
        self._restored_state_per_rank: dict[int, str] = {
            int(rank): state for rank, state in job_record.get("tracked", {}).items()
        }
        self._source_per_rank: dict[int, WorkerProgress] = {}
        self._loop_start: tuple[LoopId, pb.LoopStartState] | None = None
        self._state_per_epoch_start: dict[LoopId, str] = {}

    def to_record(self, state_per_rank: dict[int, str]) -> dict[str, Any]:
        """`state_per_rank` has the results of `request_states`. If empty, the restored are kept."""
        states = state_per_rank or self._restored_state_per_rank
        return {"tracked": {str(rank): state for rank, state in states.items()}}

    def record_state(self, worker: WorkerRecord, state: pb.TrackedState, is_ordered: bool) -> None:
        """If `is_ordered`, the states of the worker's earlier pushes must be recorded already."""
        if state.serialized_state:
            self.change_count += worker.progress.record_state(state, is_ordered)
            self._source_per_rank[worker.rank] = worker.progress

    def discard_lost_workers(self) -> None:
        """Call when the job has advanced, which makes the state of a lost worker outdated."""
        self._source_per_rank = {
            rank: source
            for rank, source in self._source_per_rank.items()
            if source.has_session or source.is_finished
        }

    def request_states(self) -> dict[int, asyncio.Future[str]]:
        """Return each rank's state at its current push count, once that is reported."""
        return {rank: source.request_state() for rank, source in self._source_per_rank.items()}

    def find_donor(self, joiner_rank: int) -> WorkerProgress | None:
        """For a late joiner: the connected worker that joined first, or else its predecessor."""
        sources, members = self._source_per_rank, self._membership.member_per_rank
        donor_rank = min(
            (
                rank
                for rank, source in sources.items()
                if rank != joiner_rank and source.has_session
            ),
            key=lambda rank: (members[rank].join_order, rank),
            default=joiner_rank,
        )
        return sources.get(donor_rank) or next(iter(sources.values()), None)

    def get_starting_state(self, rank: int, is_late_joiner: bool) -> str:
        """Return the best known state for a worker to continue from, without waiting."""
        if is_late_joiner and (donor := self.find_donor(rank)):
            return donor.get_nearest_state(donor.push_count)
        states = self._restored_state_per_rank
        return states.get(rank) or (states[min(states)] if states else "")

    def record_loop_start(self, loop_id: LoopId, state: pb.LoopStartState) -> None:
        """Keep the state of the first worker that starts the loop, for late joiners."""
        if self.get_loop_start_state(loop_id) is None:
            self._loop_start = loop_id, state

    def record_epoch_start(self, loop_id: LoopId, state: pb.LoopStartState) -> None:
        """Keep the first worker's state for the running epoch, and for the one that it requests."""
        states = self._state_per_epoch_start
        states.setdefault(loop_id, state.tracked_state)
        self._state_per_epoch_start = {key: states[key] for key in sorted(states)[-2:]}

    def get_epoch_start_state(self, loop_id: LoopId) -> str:
        return self._state_per_epoch_start.get(loop_id, "")

    def get_loop_start_state(self, loop_id: LoopId) -> pb.LoopStartState | None:
        if self._loop_start is None:
            return None
        latest_loop_id, state = self._loop_start
        return state if latest_loop_id == loop_id else None
