"""The background tasks and waits of one generation, which all end with it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from psstrategy.errors import CheckpointError
from psstrategy.transport.errors import SessionInterruptedError

T = TypeVar("T")

_logger = logging.getLogger("psstrategy")


class TaskScope:
    """When a task raises, `on_failure` gets the error and must close the scope.

    A `CheckpointError` is exempt, because training continues after a failed checkpoint. Once the
    scope is closed, every wait raises the reason.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()
        self._close_reason: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    def start_task(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finish_task)
        if self._close_reason.done():
            task.cancel()
        return task

    async def run_task(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the coroutine's result. It continues if the caller's RPC is cancelled."""
        return await self.wait_for_result(self.start_task(coroutine))

    async def wait_for_result(self, future: asyncio.Future[T]) -> T:
        await self.wait_for_any([future])
        return future.result()

    async def wait_for_any(
        self, futures: Iterable[asyncio.Future[Any]], timeout_seconds: float | None = None
    ) -> None:
        """Return when one of `futures` is done, or after the timeout. Cancels none of them."""
        await asyncio.wait(
            [*futures, self._close_reason],
            timeout=timeout_seconds,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if self._close_reason.done():
            raise self._close_reason.result()

    async def sleep(self, seconds: float) -> None:
        await self.wait_for_any([], seconds)

    def close(self, reason: Exception) -> None:
        if not self._close_reason.done():
            self._close_reason.set_result(reason)
        for task in self._tasks:
            task.cancel()

    def _finish_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if not isinstance(error, Exception) or isinstance(error, CheckpointError):
            return
        if not isinstance(error, SessionInterruptedError):
            _logger.error("the coordinator failed", exc_info=error)
        if not self._close_reason.done():
            self._on_failure(error)
