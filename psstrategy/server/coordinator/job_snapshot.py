"""The coordinator's part of a checkpoint: the manifest's `job` record and its list of tables."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from psstrategy.consistency.membership import Membership
from psstrategy.consistency.row_writes import RowWriteLedger
from psstrategy.errors import CheckpointError
from psstrategy.server.coordinator.catalog import Catalog, CatalogEntry
from psstrategy.server.coordinator.progress import JobProgress, ProgressReader
from psstrategy.server.coordinator.tracked_states import TrackedStateIndex
from psstrategy.server.coordinator.workers import WorkerRegistry
from psstrategy.server.ranks import format_awaited_ranks
from psstrategy.strategy import Settings


class StateVersion(NamedTuple):
    """Counters that never decrease. The job's state changes only if one of them does."""

    applied_group_count: int
    tracked_state_change_count: int
    table_count: int
    row_write_count: int
    position_change_count: int


class JobSnapshot(NamedTuple):
    version: StateVersion
    tables: list[CatalogEntry]
    partial_record: dict[str, Any]
    """The `job` record without the tracked states, which workers may not have reported yet."""
    state_future_per_rank: dict[int, asyncio.Future[str]]


@dataclass(frozen=True)
class JobSnapshotter:
    """Merges the `to_record` results of the components that a checkpoint restores."""

    settings: Settings
    catalog: Catalog
    membership: Membership
    workers: WorkerRegistry
    tracked_states: TrackedStateIndex
    progress: JobProgress
    progress_reader: ProgressReader
    row_write_ledger: RowWriteLedger

    def get_version(self) -> StateVersion:
        return StateVersion(
            self.progress.applied_group_count,
            self.tracked_states.change_count,
            len(self.catalog.list_initialized_tables()),
            self.row_write_ledger.applied_count,
            self.membership.position_change_count,
        )

    async def read_version(self) -> StateVersion:
        """Return a version that covers every push applied before this call."""
        await self.progress_reader.refresh_progress()
        return self.get_version()

    def get_global_step(self) -> int:
        return self.progress.counters.global_step

    def create_snapshot(self) -> JobSnapshot:
        """Call inside a cut."""
        partial_record = {
            **self.progress.to_record(),
            "mode": self.settings.mode.value,
            **self.workers.to_record(),
            **self.membership.to_record(),
            **self.catalog.to_record(),
            **self.row_write_ledger.to_record(),
        }
        return JobSnapshot(
            self.get_version(),
            self.catalog.list_initialized_tables(),
            partial_record,
            self.tracked_states.request_states(),
        )

    async def complete_record(self, snapshot: JobSnapshot) -> dict[str, Any]:
        """Wait for the snapshot's tracked states, and return its `job` record."""
        futures, timeout_seconds = snapshot.state_future_per_rank, self.settings.rpc_timeout_seconds
        await self.progress_reader.wait_for_states(futures.values(), timeout_seconds)
        if missing_ranks := [rank for rank, future in futures.items() if not future.done()]:
            raise CheckpointError(
                f"{format_awaited_ranks(missing_ranks)} did not end a batch within "
                f"{timeout_seconds:g} s, so its tracked state is unknown"
            )
        state_per_rank = {rank: future.result() for rank, future in futures.items()}
        return snapshot.partial_record | self.tracked_states.to_record(state_per_rank)
