"""Wait for a condition that another thread or process makes true."""

import time
from collections.abc import Callable
from typing import Any


def wait_until(
    condition: Callable[[], Any], timeout_seconds: float = 90, interval_seconds: float = 0.05
) -> Any:
    """Poll `condition` and return its first truthy result, or raise TimeoutError."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout_seconds} s")
        time.sleep(interval_seconds)
    return result
