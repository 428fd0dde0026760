"""The contents of a heartbeat: timings, metrics and tracked state since the previous one."""

import operator
import time
from collections import deque
from collections.abc import Mapping

from psstrategy.consistency.push_metadata import TrackedSnapshot
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.push_metadata import encode_tracked_snapshot
from psstrategy.transport.messages.telemetry import encode_user_metrics
from psstrategy.usage import count_usable_cores, get_peak_memory_bytes
from psstrategy.worker.session.snapshots import SnapshotRecorder
from psstrategy.worker.step_timer import StepTimer, StepTotals

_MAX_QUEUED_METRICS = 100_000
_MAX_BATCH_SIZE = 2**63


class HeartbeatBuilder:
    """Outlives sessions. The script's thread records, and the heartbeat thread builds."""

    def __init__(
        self, timer: StepTimer, snapshots: SnapshotRecorder, accumulation_steps: int
    ) -> None:
        self._timer, self._snapshots = timer, snapshots
        self._batch_size, self._accumulation_steps = 0, accumulation_steps
        self._metrics: deque[pb.UserMetrics] = deque(maxlen=_MAX_QUEUED_METRICS)
        self._reported_totals = StepTotals()
        self._reported_snapshot: TrackedSnapshot | None = None
        self._wall_time, self._cpu_time = time.perf_counter(), time.process_time()
        self._reported_call_time = timer.last_call_time

    def record_batch_size(self, batch_size: int) -> None:
        """With 0, the mean sample count of a step is reported."""
        self._batch_size = batch_size

    def record_accumulation_steps(self, accumulation_steps: int) -> None:
        self._accumulation_steps = accumulation_steps

    def record_metrics(self, global_step: int, value_per_name: Mapping[str, float]) -> None:
        self._metrics.append(encode_user_metrics(global_step, value_per_name))

    def force_state_report(self) -> None:
        """Make the next heartbeat report the tracked state, even in the middle of a batch."""
        self._snapshots.capture_if_outdated()

    def build_heartbeat(self, session_id: pb.SessionId) -> pb.HeartbeatRequest:
        snapshot, previous_snapshot = self._snapshots.latest_snapshot, self._reported_snapshot
        self._reported_snapshot = snapshot
        call_time, previous_call_time = self._timer.last_call_time, self._reported_call_time
        self._reported_call_time = call_time
        return pb.HeartbeatRequest(
            has_progressed=call_time != previous_call_time,
            session=session_id,
            tracked_state=None
            if snapshot is previous_snapshot
            else encode_tracked_snapshot(snapshot),
            timings=self._pop_timings(),
            metrics=[self._metrics.popleft() for _ in range(len(self._metrics))],
            peak_memory_bytes=get_peak_memory_bytes(),
            core_count=count_usable_cores(),
        )

    def _pop_timings(self) -> pb.StepTimings | None:
        totals, previous_totals = self._timer.totals, self._reported_totals
        previous_wall_time, previous_cpu_time = self._wall_time, self._cpu_time
        self._reported_totals = totals
        self._wall_time, self._cpu_time = time.perf_counter(), time.process_time()
        steps = StepTotals._make(map(operator.sub, totals, previous_totals))
        if not steps.step_count:
            return None
        phases = pb.PhaseSeconds(
            data=steps.data_seconds,
            compute=steps.compute_seconds,
            transfer=steps.transfer_seconds,
            wait=steps.wait_seconds,
        )
        # The steps may cover only a part of the time since the previous heartbeat.
        cpu_load = (self._cpu_time - previous_cpu_time) / (self._wall_time - previous_wall_time)
        batch_size = self._batch_size or max(1, round(steps.sample_count / steps.step_count))
        return pb.StepTimings(
            step_count=steps.step_count,
            sample_count=steps.sample_count,
            phase_seconds=phases,
            cpu_seconds=cpu_load * (phases.data + phases.compute + phases.transfer + phases.wait),
            transferred_bytes=steps.transferred_bytes,
            batch_size=min(batch_size, _MAX_BATCH_SIZE),  # A push's weight has no upper bound.
            accumulation_steps=self._accumulation_steps,
        )
