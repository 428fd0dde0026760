"""The coordinator's state for one worker."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

from psstrategy.consistency.epochs import EpochPosition
from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.membership import MemberState
from psstrategy.consistency.sync_point import WaitResult
from psstrategy.transport.generated import psstrategy_pb2 as pb

Departure = Literal["left", "lost"]
"""The worker's state in the job's status, after its session has ended."""


class WorkerProgress:
    """The applied pushes and tracked states of one `ps.connect` call, over all its sessions.

    A checkpoint needs the tracked state at `push_count`. The worker reports that state only at
    the end of its batch, so a checkpoint may wait for it. Training never does.
    """

    def __init__(self, push_count: int) -> None:
        self.push_count = push_count
        """Its applied pushes, and its batches that ended without a push."""
        self.step_count = 0
        self.sample_count = 0.0
        self.has_session = False
        self.is_finished = False
        """Its last session ended because its script did."""
        self._state_per_push_count: dict[int, str] = {}
        self._last_ordered_push_count = -1
        self._state_requests: list[tuple[int, asyncio.Future[str]]] = []

    def begin_session(self) -> None:
        # A worker that rejoins continues from `push_count`, so later states are stale.
        self._state_per_push_count = {
            push_count: state
            for push_count, state in self._state_per_push_count.items()
            if push_count <= self.push_count
        }
        self.has_session, self._last_ordered_push_count = True, -1

    def end_session(self, is_finished: bool) -> None:
        self.has_session, self.is_finished = False, is_finished
        self._resolve_state_requests()

    def record_pushes(self, summary: pb.ProgressReport.Worker) -> None:
        self.push_count = max(self.push_count, summary.push_count)
        self.step_count += summary.step_count
        self.sample_count += summary.sample_count

    def record_state(self, state: pb.TrackedState, is_ordered: bool) -> bool:
        """Return whether the state is new.

        `is_ordered` means that no earlier state can follow. A heartbeat is unordered, because it
        may overtake the states in queued pushes.
        """
        states = self._state_per_push_count
        is_new = states.get(state.push_count) != state.serialized_state
        states[state.push_count] = state.serialized_state
        if is_ordered:
            self._last_ordered_push_count = state.push_count
        self._resolve_state_requests()
        applied_push_counts = sorted(count for count in states if count <= self.push_count)
        for push_count in applied_push_counts[:-1]:
            del states[push_count]
        return is_new

    def get_nearest_state(self, push_count: int) -> str:
        """Return the state at `push_count`, or else the last one before it, or else any."""
        states = self._state_per_push_count
        candidates = [count for count in states if count <= push_count] or list(states)
        return states[max(candidates)] if candidates else ""

    def request_state(self) -> asyncio.Future[str]:
        """Resolves to the state at the current `push_count`, or the nearest if none can arrive."""
        future = asyncio.get_running_loop().create_future()
        self._state_requests.append((self.push_count, future))
        self._resolve_state_requests()
        return future

    def _resolve_state_requests(self) -> None:
        pending_requests = []
        for push_count, future in self._state_requests:
            can_arrive = self.has_session and push_count >= self._last_ordered_push_count
            if can_arrive and push_count not in self._state_per_push_count:
                pending_requests.append((push_count, future))
            else:
                future.set_result(self.get_nearest_state(push_count))
        self._state_requests = pending_requests


@dataclass(eq=False)
class WorkerRecord:
    """One session. `member` is the object that `Membership` updates."""

    rank: int
    client_id: int
    host: str
    pid: int
    member: MemberState
    progress: WorkerProgress
    departure: Departure | None = None
    next_loop_id: LoopId = (0, 0)
    epoch: EpochPosition | None = None
    has_skipped_source_loop: bool = False
    """Its latest loop was a `job.read_batches` that the job had finished."""
    has_requested_loop: bool = False
    skipped_sample_count: int = 0
    """The `n` of its latest `job.batches` loop, if the job had passed that loop."""
    wait_result: asyncio.Future[WaitResult] | None = None
    """Pending while the worker waits at a sync point."""
    heartbeat_stream_count: int = 0
    batch_size: int | None = None
    core_count: int = 0
    peak_memory_bytes: int = 0
    phase_seconds: pb.PhaseSeconds = field(default_factory=pb.PhaseSeconds)

    def end_wait(self, result: WaitResult) -> None:
        if self.wait_result is not None:
            self.wait_result.set_result(result)
            self.wait_result = None

    def record_heartbeat(self, heartbeat: pb.HeartbeatRequest) -> None:
        self.peak_memory_bytes, self.core_count = heartbeat.peak_memory_bytes, heartbeat.core_count
        if heartbeat.HasField("timings"):
            seconds = heartbeat.timings.phase_seconds
            self.phase_seconds.data += seconds.data
            self.phase_seconds.compute += seconds.compute
            self.phase_seconds.transfer += seconds.transfer
            self.phase_seconds.wait += seconds.wait
            self.batch_size = heartbeat.timings.batch_size
