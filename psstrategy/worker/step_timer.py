"""The time that a worker spends in each phase of its steps."""

from time import perf_counter
from typing import NamedTuple

TrafficTotals = tuple[int, float]
"""A session's transferred bytes, and the seconds that its commits waited for other workers."""


class StepTotals(NamedTuple):
    """Sums over complete steps."""

    step_count: int = 0
    sample_count: float = 0
    data_seconds: float = 0
    compute_seconds: float = 0
    transfer_seconds: float = 0
    wait_seconds: float = 0
    transferred_bytes: int = 0


class StepTimer:
    """Splits a step into phases at the calls that it makes.

    The time from a push to the next pull is data, and from there to the next push is compute,
    unless `begin_phase` says otherwise. The time inside calls is transfer, except what the servers
    report as a wait for other workers. A step that contains a barrier, a save or a rejoin is
    discarded.
    """

    def __init__(self) -> None:
        self.totals = StepTotals()
        self.has_pulled = False
        """In the current step."""
        self._phase_start_time = perf_counter()
        self._is_step_valid = False
        self._data_seconds = self._compute_seconds = self._call_seconds = 0.0
        self._traffic_totals: TrafficTotals = (0, 0.0)

    @property
    def last_call_time(self) -> float:
        """When a pull, a push or a lease last began or ended."""
        return self._phase_start_time

    def begin_call(self, is_push: bool = False) -> None:
        now = perf_counter()
        if self.has_pulled or is_push:
            self._compute_seconds += now - self._phase_start_time
        else:
            self._data_seconds += now - self._phase_start_time
        self._phase_start_time = now

    def end_call(self, is_pull: bool = False) -> None:
        now = perf_counter()
        self._call_seconds += now - self._phase_start_time
        self._phase_start_time = now
        self.has_pulled |= is_pull

    def begin_phase(self, is_compute: bool) -> None:
        """A data phase also ends at the next pull."""
        self.begin_call()
        self.has_pulled = is_compute

    def end_step(self, sample_count: float, traffic_totals: TrafficTotals) -> None:
        """End the call of a push, and with it the step."""
        self.end_call()
        if self._is_step_valid:
            totals, previous_traffic = self.totals, self._traffic_totals
            wait_seconds = min(traffic_totals[1] - previous_traffic[1], self._call_seconds)
            # One assignment, because the heartbeat thread reads it.
            self.totals = StepTotals(
                totals.step_count + 1,
                totals.sample_count + sample_count,
                totals.data_seconds + self._data_seconds,
                totals.compute_seconds + self._compute_seconds,
                totals.transfer_seconds + self._call_seconds - wait_seconds,
                totals.wait_seconds + wait_seconds,
                totals.transferred_bytes + traffic_totals[0] - previous_traffic[0],
            )
        self._data_seconds = self._compute_seconds = self._call_seconds = 0.0
        self._traffic_totals, self._is_step_valid, self.has_pulled = traffic_totals, True, False

    def discard_step(self) -> None:
        self._is_step_valid = False
