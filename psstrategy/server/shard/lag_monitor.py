"""How long the event loop has been unresponsive: busy, stopped, swapped out or without a core."""

import asyncio

_PROBE_INTERVAL_SECONDS = 0.05
_TIMER_TOLERANCE_SECONDS = 0.002
_IDLE_TIMEOUT_SECONDS = 1.0


class EventLoopLagMonitor:
    """Sums the delays of a periodic timer, which runs only while `read_lag_seconds` is called."""

    def __init__(self) -> None:
        self._lag_seconds = self._stop_time = 0.0
        self._next_probe_time: float | None = None

    def read_lag_seconds(self) -> float:
        self._stop_time = asyncio.get_running_loop().time() + _IDLE_TIMEOUT_SECONDS
        if self._next_probe_time is None:
            self._run_probe()
        return self._lag_seconds

    def _run_probe(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        if self._next_probe_time is not None:
            self._lag_seconds += max(now - self._next_probe_time - _TIMER_TOLERANCE_SECONDS, 0)
        self._next_probe_time = now + _PROBE_INTERVAL_SECONDS if now < self._stop_time else None
        if self._next_probe_time is not None:
            loop.call_at(self._next_probe_time, self._run_probe)
