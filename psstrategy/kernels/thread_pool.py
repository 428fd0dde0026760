"""Fork-join parallelism for kernels, which release the GIL."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from psstrategy.usage import count_usable_cores

# Waking a thread takes about as long as processing this many floats.
_MIN_FLOATS_PER_THREAD = 1 << 19
# A smaller task spends more time waiting for the GIL than it saves.
_MIN_FLOATS_PER_TASK = 1 << 15
_RANGE_ALIGNMENT = 16

T = TypeVar("T")
# The arguments of `_run_tasks`.
_TaskGroup = tuple[Callable[..., Any], tuple[Any, ...], Iterator[tuple[Any, ...]], SimpleQueue]


class KernelThreadPool:
    """Splits large calls over at most `thread_count` threads, including the calling thread.

    Threads start at the first large call. The pool is thread-safe. After `close`, every call runs
    on the calling thread.
    """

    def __init__(self, thread_count: int) -> None:
        if thread_count < 1:
            raise ValueError(f"thread_count must be at least 1, not {thread_count}")
        self.thread_count = min(thread_count, count_usable_cores())
        self._task_groups: SimpleQueue[_TaskGroup | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self.thread_count = 1
            threads, self._threads = self._threads, []
        for _ in threads:
            self._task_groups.put(None)
        for thread in threads:
            thread.join()

    def iter_prepared(
        self, prepare_item: Callable[[T], object], items: Sequence[T]
    ) -> Generator[T, None, None]:
        """Yield `items` in order, each after `prepare_item`, while pool threads prepare later ones.

        The caller must close the generator if it does not exhaust it.
        """

        def prepare_index(index: int) -> int:
            prepare_item(items[index])
            return index

        tasks, results, received_results = zip(range(len(items))), SimpleQueue[Any](), set[Any]()
        self._submit_tasks((prepare_index, (), tasks, results), len(items))
        try:
            for index, item in enumerate(items):
                while index not in received_results:
                    if results.empty():
                        _run_tasks(prepare_index, (), itertools.islice(tasks, 1), results)
                    received_results.add(result := results.get())
                    if isinstance(result, Exception):
                        raise result
                yield item
        finally:
            cancelled_count = len(list(tasks))
            for _ in range(len(items) - cancelled_count - len(received_results)):
                results.get()

    def _submit_tasks(self, task_group: _TaskGroup, task_count: int) -> None:
        with self._lock:
            for index in range(min(task_count, self.thread_count) - 1):
                if index == len(self._threads):
                    thread = threading.Thread(target=self._run_thread, name="kernel", daemon=True)
                    try:
                        thread.start()
                    except RuntimeError:  # At exit in Python 3.12. The caller runs the tasks.
                        return
                    self._threads.append(thread)
                self._task_groups.put(task_group)

    def _split(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        item_count: int,
        task_count: int,
    ) -> list[Any]:
        range_size = -(-item_count // (task_count * _RANGE_ALIGNMENT)) * _RANGE_ALIGNMENT
        starts = range(0, item_count, range_size)
        ranges = [(start, min(start + range_size, item_count)) for start in starts]
        return self._fork_and_join(function, arguments, ranges, task_count)

    def _fork_and_join(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        tasks: Sequence[tuple[Any, ...]],
        thread_count: int,
    ) -> list[Any]:
        # Any idle thread takes the next task, so a thread that is not scheduled delays nothing.
        result_queue: SimpleQueue[Any] = SimpleQueue()
        task_group = (function, arguments, iter(tasks), result_queue)
        self._submit_tasks(task_group, thread_count)
        _run_tasks(*task_group)
        results = [result_queue.get() for _ in tasks]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _run_thread(self) -> None:
        while task_group := self._task_groups.get():
            _run_tasks(*task_group)
            del task_group  # Its arrays may be views that keep shared memory from being closed.


def _run_tasks(
    function: Callable[..., Any],
    shared_arguments: tuple[Any, ...],
    tasks: Iterator[tuple[int, ...]],
    results: SimpleQueue,
) -> None:
    for task_arguments in tasks:
        try:
            results.put(function(*shared_arguments, *task_arguments))
        except Exception as error:
            results.put(error)


def parallel_for(
    thread_pool: KernelThreadPool | None,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    item_count: int,
    item_cost: int = 1,
) -> list[Any]:
    """Call `function(*arguments, start, stop)` on ranges that partition `0:item_count`.

    Returns the results in any order. One item takes as long to process as `item_cost` floats.
    """
    if thread_pool is not None:
        task_count = min(thread_pool.thread_count, item_count * item_cost // _MIN_FLOATS_PER_THREAD)
        if task_count > 1:
            return thread_pool._split(function, arguments, item_count, task_count)
    return [function(*arguments, 0, item_count)]


def run_in_parallel(
    thread_pool: KernelThreadPool | None,
    function: Callable[..., Any],
    tasks: Sequence[tuple[Any, ...]],
    float_count: int,
) -> None:
    """Call `function(*task)` for independent `tasks`, which together process `float_count` floats.

    If a call raises, the others may or may not have been made, but none is still running.
    """
    thread_count = min(len(tasks), float_count // _MIN_FLOATS_PER_THREAD)
    if thread_pool and thread_count > 1 and float_count >= len(tasks) * _MIN_FLOATS_PER_TASK:
        thread_pool._fork_and_join(function, (), tasks, thread_count)
    else:
        for task in tasks:
            function(*task)
