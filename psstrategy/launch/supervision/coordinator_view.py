"""The launcher's copy of the job state that the coordinator reports."""

import time
from collections import deque
from typing import Any, NamedTuple

from psstrategy.launch.spec import JobStatus
from psstrategy.launch.supervision.process import ManagedProcess

_RATE_WINDOW_SECONDS = 3.0
# Long enough to include the pauses between epochs.
_TIME_LEFT_WINDOW_SECONDS = 600.0


class _ProgressSample(NamedTuple):
    time: float
    global_step: int
    sample_count: int


class TimeLeftEstimator:
    """Extrapolates the fraction done, from when it first grew or last fell."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()

    def record_fraction(self, timestamp: float, fraction: float | None) -> None:
        samples, fraction = self._samples, fraction or 0.0
        if samples and (fraction < samples[-1][1] or fraction == samples[0][1]):
            samples.clear()
        samples.append((timestamp, fraction))
        while timestamp - samples[0][0] > _TIME_LEFT_WINDOW_SECONDS:
            samples.popleft()

    def estimate_seconds(self) -> float | None:
        if len(self._samples) < 2:
            return None
        (first_time, first_fraction), (last_time, fraction) = self._samples[0], self._samples[-1]
        if fraction == first_fraction:
            return None
        return (1 - fraction) * (last_time - first_time) / (fraction - first_fraction)


class CoordinatorView:
    def __init__(self) -> None:
        self.has_checkpoint = False  # Stays true when a replacement server reports none.
        self._status: JobStatus = {
            **dict.fromkeys(("loss", "mode", "total_samples", "done_samples", "checkpoint")),
            "fraction_done": None,
            "state": "starting",
            "step": 0,
            "samples": 0,
        }
        self._entries: dict[tuple[str, int], dict[str, Any]] = {}
        self._progress_samples: deque[_ProgressSample] = deque()
        self._time_left = TimeLeftEstimator()

    @property
    def has_started(self) -> bool:
        """Whether a worker has joined."""
        return bool(self._status.get("generation"))

    @property
    def has_failed(self) -> bool:
        return self._status["state"] == "failed"

    @property
    def global_step(self) -> int:
        return self._status["step"]

    @property
    def failure_reason(self) -> str:
        return self._status["error"] if self._status["state"] == "failed" else ""

    @property
    def has_unsaved_steps(self) -> bool:
        checkpoint = self._status["checkpoint"]
        return (checkpoint["step"] if checkpoint else 0) < self.global_step

    def update(self, status: JobStatus) -> None:
        self.has_checkpoint |= status["checkpoint"] is not None
        self._entries = {("server", entry["index"]): entry for entry in status["servers"]}
        self._entries |= {("worker", entry["rank"]): entry for entry in status["workers"]}
        if not status["generation"]:  # No worker has joined this server, so it has no progress.
            return
        samples = self._progress_samples
        if status["generation"] != self._status.get("generation"):
            samples.clear()
        self._status = status
        now = time.monotonic()
        self._time_left.record_fraction(now, status["fraction_done"])
        samples.append(_ProgressSample(now, status["step"], status["samples"]))
        while len(samples) > 2 and now - samples[1].time > _RATE_WINDOW_SECONDS:
            samples.popleft()

    def get_entry(self, process: ManagedProcess) -> dict[str, Any] | None:
        """The latest entry for the index or rank of `process`. It may describe a predecessor."""
        return self._entries.get((process.role, process.index))

    def build_status(self, processes: list[ManagedProcess]) -> JobStatus:
        """The coordinator's status, with recent rates and an entry for each of `processes`."""
        status = {**self._status, **self._compute_rates(), "servers": [], "workers": []}
        status["seconds_left"] = self._time_left.estimate_seconds()
        for process in sorted(processes, key=lambda process: process.index):
            status[f"{process.role}s"].append(process.to_status(self.get_entry(process)))
        return status

    def _compute_rates(self) -> dict[str, float]:
        step_rate = sample_rate = 0.0
        if len(self._progress_samples) > 1:
            first, last = self._progress_samples[0], self._progress_samples[-1]
            elapsed_seconds = time.monotonic() - first.time
            step_rate = (last.global_step - first.global_step) / elapsed_seconds
            sample_rate = (last.sample_count - first.sample_count) / elapsed_seconds
        return {"steps_per_second": step_rate, "samples_per_second": sample_rate}
