from tests.kernels.conftest import thread_pool as thread_pool
