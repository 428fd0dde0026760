import pytest

from psstrategy.kernels.thread_pool import KernelThreadPool


@pytest.fixture
def thread_pool():
    thread_pool = KernelThreadPool(3)
    thread_pool.thread_count = 3  # Overrides the limit to the usable cores.
    yield thread_pool
    thread_pool.close()
