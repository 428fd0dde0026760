"""Polls the coordinator from a thread, so that a frozen server never blocks the supervisor."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from psstrategy.launch.spec import PollResult
from psstrategy.transport.security import ConnectionConfig

if TYPE_CHECKING:
    from psstrategy.transport.control import JobControl

_ControlCall = tuple[Callable[["JobControl"], Any], Future]

POLL_INTERVAL_SECONDS = 0.25
_FIRST_POLL_DELAY_SECONDS = 0.5


class CoordinatorPoller:
    """Calls `on_result` after each poll: with its result, None if unanswered, or its exception."""

    def __init__(
        self,
        address: str,
        connection_config: ConnectionConfig,
        on_result: Callable[[PollResult | Exception | None], None],
    ) -> None:
        self._absent_ranks: tuple[int, ...] = ()
        self._draining_ranks: tuple[int, ...] = ()
        self._on_result = on_result
        self._calls: queue.SimpleQueue[_ControlCall | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(address, connection_config), daemon=True).start()

    def set_ranks(self, absent_ranks: Iterable[int], draining_ranks: Iterable[int]) -> None:
        """Later polls report these: the job waits for no absent rank, and draining ranks leave."""
        self._absent_ranks, self._draining_ranks = tuple(absent_ranks), tuple(draining_ranks)

    def submit_call(self, function: Callable[["JobControl"], Any]) -> Future:
        """Poll once more, then call `function` on the polling thread."""
        future: Future = Future()
        self._calls.put((function, future))
        return future

    def poll_now(self) -> Future:
        return self.submit_call(lambda control: None)

    def close(self) -> None:
        self._calls.put(None)

    def _run(self, address: str, connection_config: ConnectionConfig) -> None:
        # Importing gRPC earlier would take CPU time from the processes that are starting.
        call = self._wait_for_call(_FIRST_POLL_DELAY_SECONDS)
        from psstrategy.transport.control import JobControl

        with contextlib.closing(JobControl(address, connection_config)) as control:
            while call is not None:
                function, future = call
                self._poll(control)
                try:
                    future.set_result(function(control))
                except Exception as error:
                    future.set_exception(error)
                call = self._wait_for_call(POLL_INTERVAL_SECONDS)

    def _wait_for_call(self, timeout_seconds: float) -> _ControlCall | None:
        """The next submitted call, a no-op after `timeout_seconds`, or None after `close`."""
        try:
            return self._calls.get(timeout=timeout_seconds)
        except queue.Empty:
            return lambda control: None, Future()

    def _poll(self, control: "JobControl") -> None:
        try:
            self._on_result(control.poll(absent=self._absent_ranks, draining=self._draining_ranks))
        except Exception as error:
            self._on_result(error)
