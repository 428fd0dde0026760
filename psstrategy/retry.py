"""Retries of an idempotent operation, blocking or on an event loop."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    """Which errors are retried, how often, and after what delay.

    The operation always runs once. No retry follows an attempt that fails after `timeout_seconds`,
    but a running attempt is not interrupted. When the retries end, the last error is raised.
    """

    is_retryable: Callable[[Exception], bool]
    delay_seconds: float
    max_retries: float = math.inf
    timeout_seconds: float = math.inf
    backoff_factor: float = 1.0
    """Multiplies the delay after each retry, up to `max_delay_seconds`."""
    max_delay_seconds: float = math.inf
    skip_first_delay: bool = False


class _RetryState:
    """The progress of one call through its policy."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._deadline = time.monotonic() + policy.timeout_seconds
        self._retry_count = 0
        self._delay_seconds = policy.delay_seconds

    def get_next_delay(self, error: Exception) -> float | None:
        """The seconds to wait before the next attempt, or None if `error` is final."""
        policy = self._policy
        is_exhausted = self._retry_count >= policy.max_retries or time.monotonic() >= self._deadline
        if is_exhausted or not policy.is_retryable(error):
            return None
        self._retry_count += 1
        if policy.skip_first_delay and self._retry_count == 1:
            return 0.0
        delay_seconds = min(self._delay_seconds, policy.max_delay_seconds)
        self._delay_seconds = delay_seconds * policy.backoff_factor
        return delay_seconds


def call_with_retries(
    operation: Callable[[], T], policy: RetryPolicy, before_retry: Callable[[], None] | None = None
) -> T:
    """Return the result of `operation`. `before_retry` runs after each delay, as to reconnect."""
    state = _RetryState(policy)
    while True:
        try:
            return operation()
        except Exception as error:
            if (delay_seconds := state.get_next_delay(error)) is None:
                raise
        time.sleep(delay_seconds)
        if before_retry:
            before_retry()


async def await_with_retries(
    operation: Callable[[], Awaitable[T]],
    policy: RetryPolicy,
    before_retry: Callable[[], Awaitable[None]] | None = None,
) -> T:
    """The asyncio form of `call_with_retries`."""
    state = _RetryState(policy)
    while True:
        try:
            return await operation()
        except Exception as error:
            if (delay_seconds := state.get_next_delay(error)) is None:
                raise
        await asyncio.sleep(delay_seconds)
        if before_retry:
            await before_retry()
