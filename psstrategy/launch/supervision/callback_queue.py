"""Moves work from background threads to the supervisor's thread, which owns all state."""

import contextlib
import queue
from collections.abc import Callable


class CallbackQueue:
    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, callback: Callable[[], None]) -> None:
        """Thread-safe."""
        self._callbacks.put(callback)

    def run_pending(self, timeout_seconds: float = 0) -> None:
        """Wait up to `timeout_seconds` for a callback, then run all that are queued."""
        with contextlib.suppress(queue.Empty):
            self._callbacks.get(timeout=timeout_seconds)()
            while True:
                self._callbacks.get_nowait()()
