"""Numbers the job's steps, and summarizes push metadata in reports for the coordinator."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from psstrategy.consistency.range_set import RangeSet
from psstrategy.consistency.splits.spec import join_item_ranges, split_sample_ranges
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.telemetry import StepRow, encode_step

_MAX_TRACKED_STATE_COUNT = 3


@dataclass(slots=True)
class _WorkerSummary:
    push_count: int = 0
    step_count: int = 0
    sample_count: float = 0
    tracked_states: list[pb.TrackedState] = field(default_factory=list)
    data_position: pb.DataPosition | None = None
    batch_push_counts: pb.BatchPushCounts | None = None


class ProgressReporter:
    """Runs on shard 0, which receives the metadata. A report is kept until it is acknowledged."""

    def __init__(self, counters: pb.StepCounters, uses_rounds: bool) -> None:
        self.global_step, self.worker_step = counters.global_step, counters.worker_step
        self._sample_count = counters.sample_count
        self._applied_group_count = 0
        self._uses_rounds = uses_rounds
        self._steps: list[StepRow] = []
        self._completed_ranges = RangeSet()
        self._summary_per_incarnation: defaultdict[int, _WorkerSummary] = defaultdict(
            _WorkerSummary
        )
        self._last_sequence_number = 0
        self._unacknowledged_reports: deque[pb.ProgressReport] = deque()

    def record_staged_push(self, push: StagedPush) -> None:
        if push.metadata.HasField("tracked_state"):
            states = self._summary_per_incarnation[push.member.incarnation].tracked_states
            states.append(push.metadata.tracked_state)
            # The coordinator needs a state only for the push count of a report. For the previous
            # report that is the first state, and for the next report one of the last two.
            if len(states) > _MAX_TRACKED_STATE_COUNT:
                del states[1]

    def record_applied_group(self, pushes: list[StagedPush]) -> None:
        self._applied_group_count += 1
        for push in pushes:
            metadata = push.metadata
            summary = self._summary_per_incarnation[push.member.incarnation]
            # Geo's push of its final residual has no push count.
            summary.push_count = max(summary.push_count, metadata.push_count)
            summary.step_count += len(metadata.sample_counts)
            summary.sample_count += sum(metadata.sample_counts)
            if metadata.HasField("data_position"):
                summary.data_position = metadata.data_position
            if metadata.HasField("batch_push_counts"):
                summary.batch_push_counts = metadata.batch_push_counts
            for start, stop in join_item_ranges(metadata.sample_ranges):
                self._completed_ranges.add(start, stop)
        if not self._uses_rounds:
            self._record_push_steps(pushes[0].metadata)
        elif weighted_pushes := [push for push in pushes if push.weight > 0]:
            self._record_round_step(weighted_pushes)

    def read_reports(self, acknowledged_sequence_number: int) -> list[pb.ProgressReport]:
        """Return the later reports, which together cover every push up to now."""
        reports = self._unacknowledged_reports
        while reports and reports[0].sequence_number <= acknowledged_sequence_number:
            reports.popleft()
        if self._summary_per_incarnation:
            reports.append(self._pop_report())
        return list(reports)

    def _pop_report(self) -> pb.ProgressReport:
        self._last_sequence_number += 1
        report = pb.ProgressReport(
            sequence_number=self._last_sequence_number,
            counters=pb.StepCounters(
                global_step=self.global_step,
                worker_step=self.worker_step,
                sample_count=self._sample_count,
            ),
            applied_group_count=self._applied_group_count,
            steps=map(encode_step, self._steps),
            sample_ranges=split_sample_ranges(self._completed_ranges),
        )
        for incarnation, summary in self._summary_per_incarnation.items():
            report.workers.add(
                incarnation=incarnation,
                push_count=summary.push_count,
                step_count=summary.step_count,
                sample_count=summary.sample_count,
                tracked_states=summary.tracked_states,
                data_position=summary.data_position,
                batch_push_counts=summary.batch_push_counts,
            )
        self._steps, self._completed_ranges = [], RangeSet()
        self._summary_per_incarnation.clear()
        return report

    def _record_round_step(self, pushes: list[StagedPush]) -> None:
        self.worker_step += 1
        loss_sum = loss_weight = round_sample_count = 0.0
        for push in pushes:
            metadata = push.metadata
            for loss, sample_count in zip(metadata.losses, metadata.sample_counts, strict=False):
                round_sample_count += sample_count
                if not math.isnan(loss):
                    loss_sum += loss * push.weight
                    loss_weight += push.weight
        mean_loss = loss_sum / loss_weight if loss_weight else math.nan
        self._record_step(mean_loss, round_sample_count, staleness=0)

    def _record_push_steps(self, metadata: pb.PushMetadata) -> None:
        self.worker_step = max(self.worker_step, metadata.worker_step)
        staleness = max(0, self.global_step - metadata.observed_global_step)
        for loss, sample_count in zip(metadata.losses, metadata.sample_counts, strict=False):
            self._record_step(loss, sample_count, staleness)

    def _record_step(self, loss: float, sample_count: float, staleness: int) -> None:
        self.global_step += 1
        self._sample_count += sample_count
        optional_loss = None if math.isnan(loss) else loss
        self._steps.append(
            (self.global_step, optional_loss, self._sample_count, time.time(), staleness)
        )
