"""The effect of each strategy key on a running job."""

import contextlib
import os
from itertools import compress

import numpy as np
import psutil
import pytest

import psstrategy as ps
from psstrategy.tables import KernelThreadPool
from psstrategy.transport.security import ConnectionConfig
from psstrategy.worker import WorkerConfig
from tests.cluster import Cluster, reserve_address, strategy, train
from tests.support.polling import wait_until
from tests.support.round_trips import is_commit, record_round_trips


def get_placement(program, sizes, names="abcdefgh"):
    def script(job):
        names_and_sizes = zip(names, sizes, strict=False)
        tables = [job.dense(name, np.zeros(size), ps.optim.SGD()) for name, size in names_and_sizes]
        return [[dense_slice.shard for dense_slice in table.slices] for table in tables]

    return train(script, strategy(program=program), servers=3)[0]


def test_slicing_follows_slice_var_up_and_min_block_size():
    assert get_placement({}, [30_000]) == [[0, 1, 2]]
    assert get_placement({"min_block_size": 15_000}, [30_000]) == [[0, 1]]
    assert get_placement({"slice_var_up": False}, [30_000]) == [[0]]


def test_split_method_is_round_robin_or_by_name():
    assert get_placement({}, [1] * 4) == [[0], [1], [2], [0]]
    by_name = {"split_method": ps.HashName}
    assert get_placement(by_name, [1] * 8) == get_placement(by_name, [1] * 8, "hgfedcba")[::-1]


def test_print_log_prints_the_placement(capsys):
    get_placement({}, [1])
    assert capsys.readouterr().out == ""
    get_placement({"print_log": True}, [1])
    assert "table 'a': [0:1] on server 0" in capsys.readouterr().out


@pytest.mark.parametrize(("wait_port", "message"), [(True, "after 1 s"), (False, "after 0 s")])
def test_wait_port_waits_for_a_server_and_names_it(wait_port, message):
    with contextlib.ExitStack() as stack:
        address = reserve_address(stack)
        with pytest.raises(ps.JobTimeoutError, match=f"{message}, server 0 at {address}"):
            job_strategy = strategy(program={"wait_port": wait_port}, rpc_timeout_seconds=1)
            ps.connect(
                job_strategy, worker_config=WorkerConfig([address], 0, 1, ConnectionConfig("token"))
            )


@pytest.mark.parametrize(("enabled", "expected"), [(False, -5), (True, -3 - (2 + 2 * 2 * -3))])
def test_dc_asgd_corrects_for_the_delay(enabled, expected):
    job_strategy = strategy("half-async", program={"enable_dc_asgd": enabled})
    with (
        Cluster(2) as cluster,
        cluster.connect(job_strategy) as first,
        cluster.connect(job_strategy, 1) as second,
    ):
        first_table, second_table = (
            job.dense("w", 0.0, ps.optim.SGD(lr=1)) for job in (first, second)
        )
        first_table.pull()
        second.push({second_table: 3.0})
        first.push({first_table: 2.0})
        assert first_table.pull() == expected


@pytest.mark.parametrize(
    ("fuse", "expected"), [(True, ["push"]), (False, ["push", "pull dense", "pull dense"])]
)
def test_fusing_returns_dense_values_with_the_push_response(fuse, expected):
    with ps.connect(strategy(build={"fuse_small_tensors": fuse})) as job:
        tables = [job.dense(name, 0.0, ps.optim.SGD(lr=1)) for name in "ab"]
        job.pull(tables)
        round_trips = record_round_trips(job)
        job.push(dict.fromkeys(tables, 1.0))
        assert [table.pull() for table in tables] == [-1, -1]
        assert round_trips == expected


def test_without_memory_optimize_buffers_are_returned_to_the_system():
    def measure_shared_bytes(reuse_pages):
        with ps.connect(strategy(build={"memory_optimize": reuse_pages})) as job:
            for size in (2**23, 2**12):
                table = job.dense(str(size), np.zeros(size), ps.optim.SGD())
                job.push({table: np.zeros(table.shape, np.float32)})
            segments = job.probe.shared_memory_segments
            return sum(os.fstat(segment.file_descriptor).st_blocks for segment in segments) * 512

    assert measure_shared_bytes(False) < 2**20 and measure_shared_bytes(None) >= 2**25


@pytest.mark.parametrize(("dtype", "wire_value"), [("bfloat16", 1.0), ("float16", 1 + 2**-10)])
def test_wire_dtype_rounds_the_traffic_but_not_the_servers_values(dtype, wire_value):
    with ps.connect(strategy(build={"wire_dtype": dtype})) as job:
        dense = job.dense("w", [4096.25], ps.optim.SGD(lr=1))
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        job.push({dense: [1 + 2**-10], rows: ps.Rows([1], [[1 + 2**-10]])})
        assert (dense.pull(), rows.pull(1)) == (4096, -wire_value)
        job.flush()
        assert dense.pull() == np.float32(4096.25 - wire_value)
        with pytest.raises(ValueError, match=f"too large for wire_dtype {dtype}"):
            job.push({dense: [3.4e38]})


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_values_beyond_float16_range_are_pulled_as_float32(mode):
    with ps.connect(strategy(mode, build={"wire_dtype": "float16"})) as job:
        dense = job.dense("w", [0.0, 1.0], ps.optim.SGD(lr=1))
        for _ in range(4):
            job.push({dense: [-32_768, 0]})
            assert dense.pull()[0] % 32_768 == 0
        job.flush()
        assert dense.pull().tolist() == [131_072, 1]


def test_async_pulls_of_many_tables_return_independent_arrays():
    with ps.connect(strategy("async")) as job:
        tables = [job.dense(f"w{n}", np.full(3, n), ps.optim.SGD(lr=0)) for n in range(10)]
        for _ in range(8):
            out = np.empty(3, np.float32)
            pulled = [*(table.pull() for table in tables[:-1]), tables[-1].pull(out)]
            assert pulled[-1] is out
            assert [set(values) for values in pulled] == [{n} for n in range(10)]
            for values in pulled:
                values += 100
            job.push({table: np.ones(3) for table in tables})


def connect_async(**keys):
    return ps.connect(
        strategy("async", trainer={f"communicator_{key}": value for key, value in keys.items()})
    )


@pytest.mark.parametrize(
    ("merge_count", "is_summed", "send_count", "expected"),
    [(1, 1, 20, -210), (20, 1, 1, -210), (20, 0, 1, -10.5)],
)
def test_merged_pushes_are_summed_or_averaged(merge_count, is_summed, send_count, expected):
    with connect_async(
        max_merge_var_num=merge_count, is_sgd_optimizer=is_summed, send_wait_times=3000
    ) as job:
        round_trips = record_round_trips(job)
        dense, rows = (
            job.dense("w", 0.0, ps.optim.SGD(lr=1)),
            job.sparse("r", 1, ps.optim.SGD(1), 0),
        )
        for step in range(1, 21):
            job.push({dense: step, rows: ps.Rows([step % 3], [[step]])})
        job.flush()
        assert round_trips.count("push") == send_count
        assert dense.pull() == pytest.approx(expected) == rows.pull([0, 1, 2]).sum()


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_pushes_with_different_rates_are_not_merged(first_is_empty):
    with connect_async(max_merge_var_num=20, send_queue_size=20, send_wait_times=3000) as job:
        dense = job.dense("w", 0.0, ps.optim.SGD(lr=lambda step: (step - first_is_empty) // 4 + 1))
        if first_is_empty:
            job.push({})
        for _ in range(12):
            job.push({dense: 1.0})
        job.flush()
        assert dense.pull() == -24


@pytest.mark.parametrize("seed", range(4))
def test_merged_pushes_to_changing_tables_each_keep_their_rate(seed):
    rng = np.random.default_rng(seed)
    is_pushed = rng.random((60, 4)) < [0.8, 0.8, 0.4, 0.4]
    gradients = rng.integers(-9, 10, (60, 4)) * is_pushed
    rates = np.arange(60)[:, None] // [7, 60, 3, 60] + 1

    def script(job):
        optimizers = [ps.optim.SGD(lr=lambda step, n=n: rates[min(step, 59), n]) for n in range(4)]
        large, small = (
            job.dense("a", np.zeros(30_000), optimizers[0]),
            job.dense("b", 0.0, optimizers[1]),
        )
        sparse = [job.sparse(f"r{n}", 1, optimizers[n], 0) for n in (2, 3)]
        for table_mask, (large_value, small_value, *row_values) in zip(
            is_pushed, gradients, strict=True
        ):
            step_gradients = (
                np.full(30_000, large_value),
                small_value,
                *(ps.Rows(range(9), np.full((9, 1), value)) for value in row_values),
            )
            job.push(
                dict(
                    compress(zip([large, small, *sparse], step_gradients, strict=True), table_mask)
                )
            )
        job.flush()
        pulled = large.pull(), small.pull(), *(table.pull(range(9)) for table in sparse)
        return [set(values.flat) for values in pulled]

    keys = {"communicator_max_merge_var_num": 8, "communicator_send_wait_times": 3000}
    totals = train(script, strategy("async", trainer=keys), servers=3)[0]
    assert totals == [{-total} for total in (rates * gradients).sum(0)]


def test_pushes_that_wait_to_be_merged_share_one_copy_of_a_dense_table():
    with connect_async(max_merge_var_num=40, send_queue_size=40, send_wait_times=3000) as job:
        gradient = np.ones(2**21, np.float32)
        dense, process = job.dense("w", 0 * gradient, ps.optim.SGD(lr=1)), psutil.Process()
        initial_rss = process.memory_info().rss
        for _ in range(39):
            job.push({dense: gradient})
        assert process.memory_info().rss - initial_rss < 10 * gradient.nbytes
        job.flush()
        assert set(dense.pull()[::999]) == {-39}


def test_partial_merge_group_is_sent_after_send_wait_times():
    with connect_async(max_merge_var_num=20, send_wait_times=0) as job:
        round_trips = record_round_trips(job)
        job.push({})
        assert wait_until(lambda: round_trips) == ["push"]


def test_partial_merge_group_is_not_sent_before_send_wait_times():
    with connect_async(max_merge_var_num=20, send_wait_times=3000) as job:
        rows, round_trips = job.sparse("rows", 1, ps.optim.SGD()), record_round_trips(job)
        job.push({})
        for _ in range(200):  # Each round trip lets the sender thread run.
            rows.pull([0])
        assert "push" not in round_trips


def test_push_blocks_while_the_queue_is_full():
    def record_unapplied_count(event):
        if is_commit(event):
            wait_until(lambda: unapplied_counts or communicator.unapplied_push_count >= 4)
            unapplied_counts.append(communicator.unapplied_push_count)

    with connect_async(send_queue_size=3) as job:
        communicator, unapplied_counts = job.probe.communicator, []
        job.probe.add_hook(record_unapplied_count)
        for _ in range(50):
            job.push({})
    assert max(unapplied_counts) == 4  # One is in flight.


@pytest.mark.parametrize(
    ("in_background", "interval", "expected_values", "pull_count"),
    [(1, 1, [-1, -2, -3, -4], 1), (1, 2, [0, -2, -2, -4], 1), (0, 2, [0, -2, -2, -4], 3)],
)
def test_dense_values_are_refreshed_as_configured(
    in_background, interval, expected_values, pull_count
):
    with connect_async(
        independent_recv_thread=in_background, min_send_grad_num_before_recv=interval
    ) as job:
        dense, history = job.dense("w", 0.0, ps.optim.SGD(lr=1)), []
        round_trips = record_round_trips(job)
        dense.pull()
        for _ in range(4):
            job.push({dense: 1.0})
            wait_until(
                lambda: not job.probe.communicator.unapplied_push_count, interval_seconds=0.001
            )
            history.append(dense.pull())
        assert (history, round_trips.count("pull dense")) == (expected_values, pull_count)


@pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("key", "kernel"),
    [
        ("communicator_thread_pool_size", "copy_finite"),
        ("_rpc_send_thread_num", "step_slices"),
        ("_rpc_get_thread_num", "copy_slices"),
        ("_rpc_prefetch_thread_num", "_lookup"),
    ],
)
def test_thread_count_limits_only_its_own_kernel(key, kernel, monkeypatch):
    split_kernels, split = set(), KernelThreadPool._split

    def record_kernel(thread_pool, function, *arguments):
        split_kernels.add(function.__name__)
        return split(thread_pool, function, *arguments)

    monkeypatch.setattr(KernelThreadPool, "_split", record_kernel)
    config = "server" if key.startswith("_") else "trainer"
    with ps.connect(strategy(**{config: {key: 1}})) as job:
        dense = job.dense("w", np.zeros(2**23, np.float32), ps.optim.SGD())
        job.push({dense: dense.pull()})
        job.sparse("rows", 64, ps.optim.SGD()).pull(np.arange(100_000))
    assert split_kernels == {"copy_finite", "step_slices", "copy_slices", "_lookup"} - {kernel}


@pytest.mark.parametrize("mode", ["sync", "async", "geo:1"])
def test_server_at_its_memory_limit_rejects_new_rows_and_continues(mode):
    limit_mb = psutil.Process().memory_info().rss // 2**20 * 10 // 9 + 200
    job_strategy = strategy(mode, server={"memory_limit_mb": limit_mb})
    with Cluster(servers=2) as cluster, cluster.connect(job_strategy) as job:
        dense = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
        rows = job.sparse("rows", 256, ps.optim.Adam())
        values, push_count = np.ones((2000, 256), np.float32), 0
        with pytest.raises(ps.ServerMemoryError, match=r"server \d .* table 'rows'"):
            for push_count in range(1000):
                ids = np.arange(2000) + 2000 * push_count
                job.push({dense: np.ones(20_000), rows: ps.Rows(ids, values)})
                job.flush()
        assert len(rows) == 2000 * push_count
        if mode == "geo:1":  # The rows' deltas are still unsent, so the final flush fails too.
            with pytest.raises(ps.ServerMemoryError):
                job.close()
            return
        job.push({dense: np.ones(20_000), rows: ps.Rows([0], values[:1])})
        job.flush()
        assert set(dense.pull()) == {-push_count - 1}
