"""Executors that keep working while the interpreter exits, when a job saves its last checkpoint.

Python 3.12.0 to 3.12.2 start no thread after the main script has ended.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
T = TypeVar("T")


class InlineExecutor(Executor):
    """Runs each task in `submit`."""

    def submit(
        self,
        function: Callable[Parameters, T],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def start_thread_pool(thread_count: int, name: str) -> ThreadPoolExecutor:
    """Start all threads now. Raises RuntimeError if the interpreter cannot start one."""
    executor, started_event = ThreadPoolExecutor(thread_count, name), threading.Event()
    try:
        for _ in range(thread_count):
            executor.submit(started_event.wait)  # A thread is added only if all others are busy.
    finally:
        started_event.set()
    return executor


def create_executor(thread_count: int, name: str) -> Executor:
    """A thread pool, or an `InlineExecutor` if the interpreter cannot start threads."""
    try:
        return start_thread_pool(thread_count, name)
    except RuntimeError:
        return InlineExecutor()
