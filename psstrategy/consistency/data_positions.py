"""How far each rank has come with the script's own data loader.

Nobody can reassign the samples behind pushes outside a loop, so each rank must finish its own. The
script between two sync points is a segment, which the next loop id identifies. A rank lags until it
has passed the last segment in which any rank pushed. The job waits for a lagging rank's
replacement, and fails if there will be none.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from psstrategy.consistency.leases import LoopId

ALLOW_REPEATS_ADVICE = "call job.allow_repeats() to accept repeated or skipped samples"

_FINISHED_LOOP_ID: LoopId = (2**53, 0)


class DataPosition(NamedTuple):
    """The fields are those of the .proto's `DataPosition`."""

    loop_id: LoopId
    worker_count: int = 0
    loader_state: str = ""


class PositionLedger:
    """`job_record` is that of the restored checkpoint, or empty."""

    def __init__(self, job_record: dict[str, Any], expected_ranks: Iterable[int]) -> None:
        self.allows_repeats = False
        self.change_count = 0
        """The changes that need a checkpoint, apart from pushes."""
        record = job_record.get("loaders", {})
        self._position_per_rank = {
            int(rank): _decode_position(position)
            for rank, position in record.get("ranks", {}).items()
        }
        self._last_push = _decode_position(record["last_push"]) if record else None
        self._unfinished_ranks = {*expected_ranks, *self._position_per_rank}

    def to_record(self) -> dict[str, Any]:
        if self._last_push is None:
            return {}
        ranks = {
            str(rank): _encode_position(self._position_per_rank.get(rank, DataPosition((0, 0))))
            for rank in {*self._unfinished_ranks, *self._position_per_rank}
        }
        return {"loaders": {"last_push": _encode_position(self._last_push), "ranks": ranks}}

    def get_position(self, rank: int) -> DataPosition | None:
        return self._position_per_rank.get(rank)

    def get_unfinished_segment(self) -> DataPosition | None:
        return self._last_push if self.list_lagging_ranks() else None

    def list_lagging_ranks(self) -> list[int]:
        if self.allows_repeats or (last_push := self._last_push) is None:
            return []
        return sorted(
            rank
            for rank in self._unfinished_ranks
            if rank < last_push.worker_count
            and self._position_per_rank.get(rank, last_push).loop_id <= last_push.loop_id
        )

    def add_rank(self, rank: int, next_loop_id: LoopId) -> None:
        """A rank that has finished in this generation and connects again continues its script."""
        position = self._position_per_rank.get(rank)
        has_finished = position and position.loop_id == _FINISHED_LOOP_ID
        if has_finished and rank not in self._unfinished_ranks:
            self._position_per_rank[rank] = DataPosition(next_loop_id)
        self._unfinished_ranks.add(rank)

    def record_push(self, rank: int, position: DataPosition) -> None:
        """A script that allows repeats reports a `worker_count` of 0."""
        self._position_per_rank[rank] = position
        self.allows_repeats |= not position.worker_count
        if self._last_push is None or self._last_push.loop_id <= position.loop_id:
            self._last_push = position._replace(loader_state="")

    def record_arrival(self, rank: int, position: DataPosition) -> None:
        """At a sync point. A process that is replaying the script changes nothing."""
        previous = self._position_per_rank.get(rank)
        if previous is None or previous.loop_id < position.loop_id:
            self.change_count += rank in self.list_lagging_ranks()
            self._position_per_rank[rank] = position

    def record_finish(self, rank: int, has_trained: bool) -> None:
        """A script that only reads the model keeps the position for a later resume."""
        if has_trained:
            self.record_arrival(rank, DataPosition(_FINISHED_LOOP_ID))
        self._unfinished_ranks.discard(rank)

    def clear(self) -> None:
        """The job has finished, so the loaders of another launch start anew."""
        self.change_count += self._last_push is not None
        self._position_per_rank, self._last_push = {}, None


def _encode_position(position: DataPosition) -> dict[str, Any]:
    loop_id, worker_count, loader_state = position
    return {"position": list(loop_id), "workers": worker_count, "state": loader_state}


def _decode_position(record: dict[str, Any]) -> DataPosition:
    return DataPosition(tuple(record["position"]), record["workers"], record["state"])
