"""The coordinator's state from a start or a rollback to the next rollback."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from psstrategy.consistency.membership import Membership
from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.consistency.row_writes import RowWriteLedger
from psstrategy.server.coordinator.checkpointer import CheckpointCoordinator
from psstrategy.server.coordinator.cut import CutCoordinator
from psstrategy.server.coordinator.job_snapshot import JobSnapshotter
from psstrategy.server.coordinator.progress import JobProgress, ProgressReader
from psstrategy.server.coordinator.restore import InitialState
from psstrategy.server.coordinator.shard_group import ShardGroup
from psstrategy.server.coordinator.shard_monitor import ShardMonitor
from psstrategy.server.coordinator.task_scope import TaskScope
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.server.coordinator.tracked_states import TrackedStateIndex
from psstrategy.server.coordinator.workers import WorkerRegistry

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory


class Generation:
    """Creates the components that own that state. It has no logic, and no component refers to it.

    When a shard is lost, `on_failure` gets the error and must close `tasks`.
    """

    def __init__(
        self,
        initial_state: InitialState,
        expected_ranks: list[int],
        shards: ShardGroup,
        directory: "CheckpointDirectory | None",
        telemetry: TelemetryBuffer,
        on_failure: Callable[[Exception], None],
    ) -> None:
        job_record = initial_state.job_record
        self.id, self.initial_state = initial_state.generation_id, initial_state
        self.settings, self.catalog = initial_state.settings, initial_state.catalog
        self.policy = get_mode_policy(self.settings.mode)
        self.tasks = TaskScope(on_failure)
        self.membership = Membership.from_record(job_record, expected_ranks, self.policy)
        self.workers = WorkerRegistry(self.membership, job_record)
        self.tracked_states = TrackedStateIndex(self.membership, job_record)
        self.progress = JobProgress(
            job_record, self.membership, self.workers, self.tracked_states, telemetry
        )
        self.shard_monitor = ShardMonitor(
            self.id, shards, self.tasks, self.progress.get_idle_seconds
        )
        self.progress_reader = ProgressReader(self.id, shards, self.tasks, self.progress)
        self.cuts = CutCoordinator(
            self.id, shards, self.tasks, self.membership, self.workers, self.progress_reader
        )
        self.row_write_ledger = RowWriteLedger(job_record)
        snapshotter = JobSnapshotter(
            self.settings,
            self.catalog,
            self.membership,
            self.workers,
            self.tracked_states,
            self.progress,
            self.progress_reader,
            self.row_write_ledger,
        )
        self.checkpoints = CheckpointCoordinator(
            directory, initial_state, shards, self.tasks, self.cuts, snapshotter, telemetry
        )
