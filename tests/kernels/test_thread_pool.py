import contextlib
import time

import pytest

from psstrategy.kernels.thread_pool import KernelThreadPool, parallel_for


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("item_count", [0, 1, 40])
def test_iter_prepared_yields_in_order_after_preparing_each_item_once(thread_count, item_count):
    prepared_items = []

    def prepare_item(item):
        time.sleep(0.002 * (item % 3 == 0))  # Makes the tasks finish out of order.
        prepared_items.append(item)

    with contextlib.closing(KernelThreadPool(thread_count)) as thread_pool:
        items = thread_pool.iter_prepared(prepare_item, range(item_count))
        yielded_items = [item for item in items if item in prepared_items]
    assert yielded_items == sorted(prepared_items) == list(range(item_count))


def test_closing_iter_prepared_waits_for_running_tasks_and_cancels_the_rest(thread_pool):
    started_items, finished_items = [], []

    def prepare_item(item):
        started_items.append(item)
        time.sleep(0.01)
        finished_items.append(item)

    with contextlib.closing(thread_pool.iter_prepared(prepare_item, range(1000))) as items:
        next(items)
    finished_at_close = sorted(finished_items)
    thread_pool.close()
    assert finished_at_close == sorted(started_items) == list(range(len(started_items)))
    assert len(started_items) < 1000


def test_iter_prepared_propagates_exceptions(thread_pool):
    with pytest.raises(ZeroDivisionError):
        list(thread_pool.iter_prepared(lambda item: 1 / (item - 7), range(20)))


def collect_ranges(thread_pool):
    return sorted(parallel_for(thread_pool, lambda *bounds: bounds, (), 10**6, item_cost=2))


def test_parallel_for_partitions_the_range_and_runs_inline_after_close(thread_pool):
    assert collect_ranges(thread_pool) == [(0, 333_344), (333_344, 666_688), (666_688, 10**6)]
    thread_pool.close()
    assert collect_ranges(thread_pool) == [(0, 10**6)]


def test_parallel_for_propagates_exceptions(thread_pool):
    with pytest.raises(ZeroDivisionError):
        parallel_for(thread_pool, lambda start, stop: 1 / start, (), 10**6, item_cost=2)


def test_zero_thread_count_is_rejected():
    with pytest.raises(ValueError, match="thread_count must be at least 1, not 0"):
        KernelThreadPool(0)
