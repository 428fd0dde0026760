import json
import subprocess
import sys

import numpy as np
import pytest

from psstrategy.tables import SparseShard
from psstrategy.tables.sparse import row_store
from tests.tables.drivers import (
    get_sorted_ids,
    make_sparse_shard,
    pull_rows,
    push_ones,
    sample_normal,
)


def test_prefaulting_threads_do_not_modify_existing_rows(thread_pool):
    serial_table = make_sparse_shard(250)
    parallel_table = SparseShard(serial_table.spec, 0, 1, thread_pool)
    for start in range(0, 50_000, 7001):  # A page ends inside one of these pushes.
        for table in serial_table, parallel_table:
            push_ones(table, range(start, start + 7001))
            table.remove(
                np.arange(start, start + 7001, 9)
            )  # The next push fills the freed slots first.
    assert get_sorted_ids(parallel_table) == get_sorted_ids(serial_table)
    np.testing.assert_array_equal(
        *(pull_rows(table, range(57_000)) for table in (serial_table, parallel_table))
    )


def test_rows_are_preserved_across_growth_over_many_pages(monkeypatch, thread_pool):
    monkeypatch.setattr(row_store, "_MAX_PAGE_BYTES", 1 << 17)
    rng, table = np.random.default_rng(0), make_sparse_shard(2)
    ids = np.r_[0, -1, -(2**63), 2**63 - 1, rng.integers(-(2**63), 2**63, 100_000)]
    values = sample_normal(rng, len(ids), 2)
    for indices in np.array_split(np.arange(len(ids)), 7):
        initial_bytes, growth_bytes = table.nbytes, table.compute_growth_bytes(ids[indices])
        assert growth_bytes <= table.bound_growth_bytes(len(indices))
        table.write_rows(ids[indices], values[indices])
        assert 0 < table.nbytes - initial_bytes <= growth_bytes
    np.testing.assert_array_equal(pull_rows(table, ids, thread_pool), values)
    assert (get_sorted_ids(table), table.compute_growth_bytes(ids)) == (sorted(ids.tolist()), 0)


RESIDENT_MEMORY_SCRIPT = """
import numpy as np, psutil
from tests.tables.drivers import make_sparse_shard, push_ones
def get_rss(): return psutil.Process().memory_info().rss
push_ones(make_sparse_shard(16), np.arange(10_000))
initial_rss, small_tables = get_rss(), [make_sparse_shard(16) for _ in range(26)]
for table in small_tables: push_ones(table, np.arange(100))
small_tables_rss, table = get_rss(), make_sparse_shard(16)
for start in range(0, 1_200_000, 10_000): push_ones(table, np.arange(start, start + 10_000))
print(small_tables_rss - initial_rss, (get_rss() - small_tables_rss) / len(table))
"""


def test_resident_memory_is_at_most_160_bytes_per_row_and_low_for_small_tables():
    output = subprocess.check_output([sys.executable, "-c", RESIDENT_MEMORY_SCRIPT])
    small_tables_bytes, bytes_per_row = map(float, output.split())
    assert small_tables_bytes < 5e6
    assert 128 < bytes_per_row <= 160


# Runs in its own process, so that other tests' threads and allocations do not affect the figures.
ADDRESS_SPACE_SCRIPT = """
import json, resource, numpy as np, psutil
from psstrategy import kernels
from tests.tables.drivers import make_sparse_shard, push_ones
def get_mapped_bytes(): return psutil.Process().memory_info().vms
kernels.warm_up()
resource.setrlimit(resource.RLIMIT_AS, (get_mapped_bytes() + 2**30, resource.RLIM_INFINITY))
initial_bytes, tables = get_mapped_bytes(), [make_sparse_shard(8) for _ in range(200)]
for table in tables: push_ones(table, np.arange(64))
small_table_bytes = (get_mapped_bytes() - initial_bytes) / len(tables)
initial_bytes, table, steps = get_mapped_bytes(), make_sparse_shard(250), []
for start in range(0, 40_000, 100):
    ids, previous_bytes = np.arange(start, start + 100), get_mapped_bytes()
    predicted_bytes = int(table.compute_growth_bytes(ids))
    assert predicted_bytes <= table.bound_growth_bytes(len(ids))
    push_ones(table, ids)
    mapped_bytes = get_mapped_bytes()
    excess_bytes = mapped_bytes - initial_bytes - 3 * table.nbytes
    steps.append((mapped_bytes - previous_bytes - predicted_bytes, excess_bytes))
print(json.dumps([small_table_bytes, *map(max, zip(*steps))]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_address_space_is_proportional_to_rows_and_its_growth_is_predicted():
    output = subprocess.check_output([sys.executable, "-c", ADDRESS_SPACE_SCRIPT])
    small_table_bytes, max_unpredicted_bytes, max_excess_bytes = json.loads(output)
    assert small_table_bytes < 150_000
    # The tolerance covers Python's own allocator, which maps 1 MiB at a time.
    assert max(max_unpredicted_bytes, max_excess_bytes) < 2**21


@pytest.mark.parametrize("dim", [1, 65_536])
def test_rows_on_both_sides_of_every_page_boundary_are_distinct(monkeypatch, dim):
    monkeypatch.setattr(row_store, "_MAX_PAGE_BYTES", 16 * (8 + 8 * dim))
    table, values = make_sparse_shard(dim), sample_normal(np.random.default_rng(0), 50, dim)
    for row_id in range(50):
        table.write_rows(np.array([row_id]), values[row_id])
    np.testing.assert_array_equal(pull_rows(table, range(50)), values)
