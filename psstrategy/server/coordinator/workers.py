"""The workers of one generation."""

from collections.abc import Iterable
from typing import Any

from psstrategy.consistency.commit_scheduler import describe_fenced_worker
from psstrategy.consistency.membership import Membership
from psstrategy.consistency.sync_point import WaitResult
from psstrategy.server.coordinator.worker_record import Departure, WorkerProgress, WorkerRecord
from psstrategy.transport.errors import SupersededError
from psstrategy.transport.generated import psstrategy_pb2 as pb

_MAX_SAVED_CLIENT_COUNT = 4096


class WorkerRegistry:
    """Indexes the `WorkerRecord`s, and is the only caller that adds or removes members.

    The shards learn of a change in the next cut.
    """

    def __init__(self, membership: Membership, job_record: dict[str, Any]) -> None:
        self.latest_record_per_rank: dict[int, WorkerRecord] = {}
        self._membership = membership
        self._record_per_incarnation: dict[int, WorkerRecord] = {}
        self._progress_per_client_id: dict[int, WorkerProgress] = {}
        self._restored_push_count_per_client_id: dict[int, int] = {
            int(client_id): push_count
            for client_id, push_count in job_record.get("marks", {}).items()
        }

    def to_record(self) -> dict[str, Any]:
        push_counts = self._restored_push_count_per_client_id | {
            client_id: progress.push_count
            for client_id, progress in self._progress_per_client_id.items()
        }
        saved_client_ids = list(push_counts)[-_MAX_SAVED_CLIENT_COUNT:]
        return {
            "workers": len(self.latest_record_per_rank),
            "marks": {str(client_id): push_counts[client_id] for client_id in saved_client_ids},
        }

    def has_client(self, client_id: int) -> bool:
        return client_id in self._progress_per_client_id

    def is_client_lost(self, client_id: int) -> bool:
        progress = self._progress_per_client_id[client_id]
        return not (progress.has_session or progress.is_finished)

    def has_members(self) -> bool:
        """Whether any worker has a session or is expected."""
        return bool(self._membership.member_per_rank)

    def list_member_ranks(self) -> list[int]:
        return list(self._membership.member_per_rank)

    def get_record(self, incarnation: int) -> WorkerRecord:
        """Return the record of a current or past session."""
        return self._record_per_incarnation[incarnation]

    def find_connected(self, rank: int) -> WorkerRecord | None:
        worker = self.latest_record_per_rank.get(rank)
        return worker if worker and not worker.departure else None

    def get_connected(self, session: pb.SessionId) -> WorkerRecord:
        """Raises `SupersededError` if the session has ended."""
        worker = self.find_connected(session.rank)
        if worker is None or worker.member.incarnation != session.incarnation:
            raise SupersededError(describe_fenced_worker(session.rank, session.incarnation))
        return worker

    def add_worker(self, request: pb.JoinRequest) -> WorkerRecord:
        """Begin a session. The rank must have no other."""
        rank, client_id = request.rank, request.client_id
        if client_id not in self._progress_per_client_id:
            push_count = self._restored_push_count_per_client_id.get(client_id, 0)
            self._progress_per_client_id[client_id] = WorkerProgress(push_count)
        progress = self._progress_per_client_id[client_id]
        progress.begin_session()
        member = self._membership.add_member(rank, request.barrier_count)
        member.is_rejoin = request.is_rejoin
        worker = WorkerRecord(rank, client_id, request.host, request.pid, member, progress)
        previous = self.latest_record_per_rank.get(rank)
        is_same_process = previous and (previous.host, previous.pid) == (worker.host, worker.pid)
        if previous and is_same_process and previous.departure == "left":
            worker.next_loop_id = previous.next_loop_id  # The script has called `connect` again.
        self._membership.positions.add_rank(rank, worker.next_loop_id)
        self._membership.history.record_join(request.is_rejoin, request.has_checkpoint)
        self.latest_record_per_rank[rank] = worker
        self._record_per_incarnation[member.incarnation] = worker
        return worker

    def remove_worker(self, worker: WorkerRecord, departure: Departure, is_finished: bool) -> None:
        worker.departure = departure
        self._membership.remove_member(worker.rank, is_finished)
        worker.progress.end_session(is_finished)
        worker.end_wait(WaitResult())

    def remove_expected(self, ranks: Iterable[int]) -> bool:
        """Remove those of `ranks` that have not joined. Returns whether there were any."""
        members = self._membership.member_per_rank
        expected_ranks = [
            rank for rank in ranks if rank in members and not members[rank].incarnation
        ]
        for rank in expected_ranks:
            self._membership.remove_member(rank, is_finished=False)
        return bool(expected_ranks)
