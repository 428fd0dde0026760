"""Limits BLAS to one thread. Its idle threads spin-wait, which slows a fit on a busy machine."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_LOCK = threading.RLock()  # The limit is process-wide.


@functools.cache
def _get_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    with _LOCK, _get_controller().limit(limits=1, user_api="blas"):
        yield
