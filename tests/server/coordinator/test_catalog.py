import numpy as np

import psstrategy as ps
from tests.cluster import Cluster


def test_uneven_tensors_and_aligned_ids_are_balanced_over_four_servers():
    with Cluster(servers=4) as cluster:
        with cluster.connect() as job:
            for index, size in enumerate([1_000_000] + [100] * 200):
                job.dense(str(index), np.zeros(size), ps.optim.SGD())
            rows = job.sparse("rows", 16, ps.optim.SGD())
            job.push({rows: ps.Rows(np.arange(40_000) * 4, np.ones((40_000, 16)))})
        tables_per_server = [server["tables"] for server in cluster.poll()["status"]["servers"]]
    row_counts = [tables.pop("rows")["rows"] for tables in tables_per_server]
    dense_bytes = [sum(table["bytes"] for table in tables.values()) for tables in tables_per_server]
    np.testing.assert_allclose(row_counts, [10_000] * 4, rtol=0.05)
    np.testing.assert_allclose(dense_bytes, [1_020_000] * 4, rtol=0.05)
