"""The job's steps, samples and completed batches, from shard 0's progress reports."""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import Any

from psstrategy.consistency.membership import Membership
from psstrategy.consistency.partial_batches import PartialBatchDetector
from psstrategy.consistency.splits.spec import join_item_ranges
from psstrategy.server.coordinator.shard_group import METADATA_SHARD_INDEX, ShardGroup
from psstrategy.server.coordinator.task_scope import TaskScope
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.server.coordinator.tracked_states import TrackedStateIndex
from psstrategy.server.coordinator.workers import WorkerRegistry
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.positions import decode_data_position, decode_push_counts
from psstrategy.transport.rpc import methods

_READ_INTERVAL_SECONDS = 0.1
_MIN_READ_INTERVAL_SECONDS = 0.001


def decode_step_counters(job_record: dict[str, Any]) -> pb.StepCounters:
    return pb.StepCounters(
        global_step=job_record.get("step", 0),
        worker_step=job_record.get("clock", 0),
        sample_count=job_record.get("samples", 0),
    )


class JobProgress:
    """Merges each report into the counters, the sample ledger and the workers' records."""

    def __init__(
        self,
        job_record: dict[str, Any],
        membership: Membership,
        workers: WorkerRegistry,
        tracked_states: TrackedStateIndex,
        telemetry: TelemetryBuffer,
    ) -> None:
        self.counters = decode_step_counters(job_record)
        self.applied_group_count = 0
        self.loss: float | None = None
        self.partial_batches = PartialBatchDetector(job_record)
        self._last_activity_time = time.monotonic()
        self._membership, self._workers = membership, workers
        self._tracked_states, self._telemetry = tracked_states, telemetry
        self._last_step_timestamp = time.time()

    def to_record(self) -> dict[str, Any]:
        return {
            "step": self.counters.global_step,
            "clock": self.counters.worker_step,
            "samples": round(self.counters.sample_count),
            **self.partial_batches.to_record(),
        }

    def get_idle_seconds(self) -> float:
        """Return the time since a worker last pulled, pushed or arrived at a sync point."""
        return time.monotonic() - self._last_activity_time

    def record_activity(self) -> None:
        self._last_activity_time = time.monotonic()

    def merge_report(self, report: pb.ProgressReport) -> None:
        for summary in report.workers:
            worker = self._workers.get_record(summary.incarnation)
            for state in summary.tracked_states:
                self._tracked_states.record_state(worker, state, is_ordered=True)
            worker.progress.record_pushes(summary)
            if position := decode_data_position(summary.data_position):
                self._membership.positions.record_push(worker.rank, position)
                self.partial_batches.exit_loop(summary.incarnation)
            elif summary.step_count or summary.HasField("batch_push_counts"):
                counts = decode_push_counts(summary.batch_push_counts)
                self.partial_batches.record_pushes(summary.incarnation, counts)
        if source_loop := self._membership.sources.current:
            source_loop.ledger.record_applied(report.sample_ranges)
        elif ledger := self._membership.ledger:
            for start, stop in join_item_ranges(report.sample_ranges):
                ledger.completed_ranges.add(start, stop)
        if report.steps:
            self._record_steps(report.steps)
        self.counters.CopyFrom(report.counters)
        if report.applied_group_count > self.applied_group_count:
            self.applied_group_count = report.applied_group_count
            self.record_activity()
            self._tracked_states.discard_lost_workers()

    def _record_steps(self, steps: Sequence[pb.StepRecord]) -> None:
        self._telemetry.record_steps(steps)
        losses = (step.loss for step in reversed(steps) if step.HasField("loss"))
        self.loss = next(losses, self.loss)
        if (ledger := self._membership.ledger) and (controller := ledger.batch_size_controller):
            # The interval between two rounds includes every cost of a step.
            sample_count, timestamp = self.counters.sample_count, self._last_step_timestamp
            for step in steps:
                step_sample_count = round(step.sample_count - sample_count)
                controller.record_step_time(step_sample_count, step.timestamp - timestamp)
                sample_count, timestamp = step.sample_count, step.timestamp
        self._last_step_timestamp = steps[-1].timestamp


class ProgressReader:
    """Feeds `JobProgress`, which lags shard 0 by up to `_READ_INTERVAL_SECONDS`.

    Call `refresh_progress` before a decision that depends on the applied pushes.
    """

    def __init__(
        self, generation_id: int, shards: ShardGroup, tasks: TaskScope, progress: JobProgress
    ) -> None:
        self._generation_id, self._shards, self._tasks = generation_id, shards, tasks
        self._progress = progress
        self._last_sequence_number = 0
        tasks.start_task(self._read_periodically())

    async def refresh_progress(self) -> None:
        """Merge every push that shard 0 staged or applied before this call."""
        await self._tasks.run_task(self.read_reports())

    async def wait_for_states(
        self, futures: Collection[asyncio.Future[str]], timeout_seconds: float
    ) -> None:
        """Return when all requested tracked states are known, or after the timeout."""
        deadline, interval_seconds = time.monotonic() + timeout_seconds, _MIN_READ_INTERVAL_SECONDS
        while pending_futures := [future for future in futures if not future.done()]:
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                return
            # A state may arrive with a worker's next push, so read more often than usual.
            await self._tasks.wait_for_any(
                pending_futures, min(interval_seconds, remaining_seconds)
            )
            await self.refresh_progress()
            interval_seconds = min(2 * interval_seconds, _READ_INTERVAL_SECONDS)

    async def read_reports(self) -> None:
        """`refresh_progress` for a task of the generation's scope."""
        request = pb.ReadProgressRequest(
            generation=self._generation_id, acknowledged_sequence_number=self._last_sequence_number
        )
        response = await self._shards.call_shard(
            METADATA_SHARD_INDEX, methods.READ_PROGRESS, request
        )
        for report in response.reports:
            if report.sequence_number > self._last_sequence_number:  # Concurrent reads overlap.
                self._last_sequence_number = report.sequence_number
                self._progress.merge_report(report)

    async def _read_periodically(self) -> None:
        while True:
            await asyncio.sleep(_READ_INTERVAL_SECONDS)
            await self.read_reports()
