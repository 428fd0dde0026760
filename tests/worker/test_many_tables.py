"""A server processes several large tables on several threads, with the result of one thread."""

import numpy as np

import psstrategy as ps
from psstrategy.worker import SparseTable
from tests.cluster import strategy, train

TABLE_COUNT, ID_COUNT, DIM = 5, 6000, 64


def train_tables(job):
    rng = np.random.default_rng(job.rank)
    tables = [job.sparse(f"t{index}", DIM, ps.optim.Adagrad()) for index in range(TABLE_COUNT)]
    for _ in range(3):
        ids_per_table = {table: rng.integers(3 * ID_COUNT, size=ID_COUNT) for table in tables}
        gradients = {
            table: ps.Rows(ids_per_table[table], np.sin(100 * rows[inverse]))
            for table, (rows, inverse) in SparseTable.pull_unique_rows(ids_per_table).items()
        }
        job.push(gradients)
    return np.stack(list(job.pull(dict.fromkeys(tables, np.arange(ID_COUNT))).values()))


def test_thread_count_does_not_change_the_bits_of_a_sync_job():
    single_threaded = strategy(server={"_rpc_send_thread_num": 1, "_rpc_prefetch_thread_num": 1})
    expected = train(train_tables, single_threaded, workers=2)
    np.testing.assert_array_equal(train(train_tables, workers=2), expected)
