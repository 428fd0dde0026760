"""The job's position in each call of `job.iter_epochs`.

The start of an epoch is a sync point, and so is the end of the last one. The job records the loop
id there, so a new process can skip the finished epochs and still number its loops as the job does.
"""

from typing import Any, NamedTuple, Self

from psstrategy.consistency.leases import LoopId
from psstrategy.errors import MismatchError


class EpochPosition(NamedTuple):
    """The start of `epoch`. It equals `epoch_count` after the last epoch."""

    call_id: LoopId
    """The next loop id when the call began. The call uses that id up."""
    epoch: int
    epoch_count: int
    loop_id: LoopId
    """The next loop id at this position."""
    has_exited: bool = False
    """The position is instead where the script left `epoch` with `break`."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        call_id, loop_id = tuple(record["call"]), tuple(record["position"])
        return cls(call_id, record["epoch"], record["epochs"], loop_id, record["exited"])

    def to_record(self) -> dict[str, Any]:
        return {
            "call": list(self.call_id),
            "epoch": self.epoch,
            "epochs": self.epoch_count,
            "position": list(self.loop_id),
            "exited": self.has_exited,
        }

    @property
    def is_running(self) -> bool:
        return self.epoch < self.epoch_count and not self.has_exited

    def scale_progress(self, epoch_fraction: float) -> float:
        """Convert a fraction of this epoch to a fraction of all epochs."""
        return (self.epoch + epoch_fraction) / self.epoch_count if self.is_running else 1.0


class EpochLedger:
    """`job_record` is that of the restored checkpoint, or empty."""

    def __init__(self, job_record: dict[str, Any]) -> None:
        self.change_count = 0
        """The changes that need a checkpoint."""
        self._start_per_call: dict[LoopId, EpochPosition] = {}
        self._exit_per_call: dict[LoopId, EpochPosition] = {}
        for record in job_record.get("epochs", ()):
            position = EpochPosition.from_record(record)
            positions = self._exit_per_call if position.has_exited else self._start_per_call
            positions[position.call_id] = position
        self._source_call_ids: set[LoopId] = set(map(tuple, job_record.get("source_calls", ())))
        """The calls that contain a `job.read_batches` loop."""
        has_finished = job_record.get("final_step", -1) == job_record.get("step")
        restart_ids = job_record.get("source_calls" if has_finished else "restart_calls", ())
        self._restart_call_ids: set[LoopId] = set(map(tuple, restart_ids))
        """Those that have not been made again since the job last finished."""

    def to_record(self, latest_loop_id: LoopId) -> dict[str, Any]:
        """A `break` is final only if a loop followed it. Otherwise a resume continues the call."""
        latest_id = max([*self._start_per_call, latest_loop_id])
        exits = [
            position for position in self._exit_per_call.values() if position.loop_id <= latest_id
        ]
        records = [position.to_record() for position in (*self._start_per_call.values(), *exits)]
        record = {
            "epochs": records,
            "source_calls": list(map(list, sorted(self._source_call_ids))),
            "restart_calls": list(map(list, sorted(self._restart_call_ids))),
        }
        return {key: value for key, value in record.items() if value}

    def record_source_loop(self, position: EpochPosition) -> None:
        if position.is_running:
            self._source_call_ids.add(position.call_id)

    def restart_finished_call(self, requested: EpochPosition) -> None:
        """Forget the epochs of a finished job's call, so that new files get all of them.

        Each file's own position skips the old ones. Another epoch count extends the call instead.
        """
        if (call_id := requested.call_id) in self._restart_call_ids:
            self._restart_call_ids.remove(call_id)
            start = self._start_per_call.get(call_id)
            if start and start.epoch_count == requested.epoch_count:
                del self._start_per_call[call_id]
                self._exit_per_call.pop(call_id, None)

    def list_call_ids(self) -> list[LoopId]:
        return list(self._start_per_call)

    def get_latest_position(self) -> EpochPosition | None:
        return self._get_position(max(self._start_per_call)) if self._start_per_call else None

    def has_passed(self, loop_id: LoopId) -> bool:
        """Whether an epoch has started after that loop."""
        starts = self._start_per_call
        return bool(starts) and loop_id < starts[max(starts)].loop_id

    def find_position(self, requested: EpochPosition) -> EpochPosition | None:
        """Return the job's position in that call, unless the job has yet to reach `requested`."""
        position = self._get_position(requested.call_id)
        return position if position and position.epoch >= requested.epoch else None

    def record_position(self, position: EpochPosition) -> None:
        """A position that the job has passed is ignored."""
        start = self._start_per_call.get(position.call_id)
        if position.has_exited:
            if start is None or start.epoch <= position.epoch:
                self._exit_per_call.setdefault(position.call_id, position)
        elif start is None or start.epoch < position.epoch:
            self._start_per_call[position.call_id] = position
            self._exit_per_call.pop(position.call_id, None)
            self.change_count += position.epoch > 0

    def reconcile_count(self, requested: EpochPosition, latest_loop_id: LoopId) -> None:
        """Accept another epoch count, unless it contradicts what the job has trained."""
        call_id, count = requested.call_id, requested.epoch_count
        start = self._start_per_call.get(call_id)
        if start is None or start.epoch_count == count:
            return
        if count < start.epoch:
            raise MismatchError(
                f"job.iter_epochs: count={count}, but the job has finished {start.epoch} epochs; "
                "use --init-from to start a new job from its model"
            )
        latest_id = max([*self._start_per_call, latest_loop_id])
        if not start.is_running and latest_id >= start.loop_id:
            raise MismatchError(
                f"job.iter_epochs: count={count} does not match count={start.epoch_count} of a "
                "call that the job has finished, and a later loop has started; use --init-from to "
                "start a new job from its model"
            )
        self._start_per_call[call_id] = start._replace(epoch_count=count)

    def _get_position(self, call_id: LoopId) -> EpochPosition | None:
        return self._exit_per_call.get(call_id) or self._start_per_call.get(call_id)
