import numpy as np
import pytest

import psstrategy as ps
from psstrategy.tables import compute_shard_indices
from tests.cluster import Cluster, strategy, train


def push_rows(job, table, ids, gradient):
    job.push({table: ps.Rows(ids, np.full((len(ids), table.dim), gradient))})


def read_server_value(cluster, table):
    out = np.empty(1, np.float32)
    cluster.store().dense.select((table.table_id,)).read(out)
    return out[0]


def test_deltas_are_exchanged_every_k_steps_and_on_leaving():
    with Cluster() as cluster:
        with cluster.connect("geo:4") as job:
            table, history = job.dense("w", 0.0, ps.optim.SGD(lr=1)), []
            for _ in range(5):
                job.push({table: 1.0})
                history.append((table.pull(), read_server_value(cluster, table)))
        assert history == [(-1, 0), (-2, 0), (-3, 0), (-4, -4), (-5, -4)]
        assert read_server_value(cluster, table) == -5


def test_shared_row_gets_the_mean_and_other_rows_the_whole_delta():
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        ids = np.array([0, 1 + job.rank])
        job.barrier()
        push_rows(job, rows, ids, 3 + 3 * job.rank)
        cached_row_count = job.probe.communicator.cached_row_count
        job.barrier()
        return rows.pull(np.arange(4)).ravel().tolist(), cached_row_count

    assert train(script, "geo:5", workers=3, servers=2) == [([-6, -3, -6, -9], 2)] * 3


def test_deltas_on_either_side_of_a_barrier_are_added():
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        for rank in range(2):
            if job.rank == rank:
                push_rows(job, rows, [0], 1)
            job.barrier()
        return rows.pull([0]).item()

    assert train(script, "geo:5", workers=2) == [-2, -2]


def test_row_value_does_not_depend_on_when_in_the_loop_it_was_updated():
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        for batch in job.batches(203, 2):
            push_rows(job, rows, batch, 1)
        return set(rows.pull(np.arange(203)).ravel())

    assert train(script, "geo:7", workers=3, servers=2) == [{-1}] * 3


def test_assigned_row_loses_the_earlier_deltas_of_its_round():
    with (
        Cluster(workers=2) as cluster,
        cluster.connect("geo:1", rank=0) as first_job,
        cluster.connect("geo:1", rank=1) as second_job,
    ):
        first_rows, second_rows = (
            job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0) for job in (first_job, second_job)
        )
        push_rows(first_job, first_rows, [0], 8)
        first_rows.assign_rows([0], [[100.0]])
        push_rows(second_job, second_rows, [0], 1)
        assert second_rows.pull([0]).item() == 99


def test_worker_that_trains_alone_sends_whole_dense_deltas_after_two_exchanges():
    def script(job):
        table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        for _ in range(0 if job.rank else 20):
            job.push({table: 1.0})
        job.barrier()
        return table.pull().item()

    assert train(script, "geo:2", workers=2) == [-18, -18]


@pytest.mark.parametrize("wire_dtype", ["float32", "bfloat16"])
def test_table_whose_steps_replace_its_values_is_replaced_on_the_servers(wire_dtype):
    def script(job):
        variance = job.dense("variance", np.ones(20_000), ps.optim.SGD(lr=1, weight_decay=1))
        job.barrier()
        job.push({variance: np.full(20_000, -0.0123)})
        job.barrier()
        return variance.pull()

    job_strategy = strategy("geo:5", build={"wire_dtype": wire_dtype})
    for values in train(script, job_strategy, workers=3, servers=2):
        np.testing.assert_allclose(values, 0.0123, rtol=1e-5)


@pytest.mark.parametrize("wire_dtype", ["bfloat16", "float16"])
def test_wire_dtype_halves_the_traffic_and_its_rounding_errors_do_not_accumulate(wire_dtype):
    gradient, ids = np.float32(1.0034), np.arange(20)

    def script(job):
        table = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
        rows = job.sparse("rows", 64, ps.optim.SGD(lr=1), init_std=0)
        for _ in range(40):
            row_gradient = ps.Rows(ids, np.full((20, 64), gradient))
            job.push({table: np.full(20_000, gradient), rows: row_gradient})
        traffic_bytes = job.probe.communicator.traffic_totals[0]
        job.barrier()
        return np.append(table.pull(), rows.pull(ids)), traffic_bytes

    ((values, traffic_bytes),) = train(script, strategy("geo:1", build={"wire_dtype": wire_dtype}))
    ((_, float32_bytes),) = train(script, "geo:1")
    np.testing.assert_allclose(values, -40 * gradient, rtol=2e-6)
    assert traffic_bytes < 0.55 * float32_bytes


@pytest.mark.parametrize("max_age", [None, 1000])
@pytest.mark.parametrize(
    "optimizer",
    [
        ps.optim.Adagrad(lr=1, lr_decay=0.1, initial_accumulator_value=0.5),
        ps.optim.Adam(lr=0.1, amsgrad=True),
        ps.optim.SGD(lr=0.1, momentum=0.9),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_resume_on_other_servers_restores_the_optimizer_state(optimizer, max_age, tmp_path):
    def train_until(epoch_count, server_count, **options):
        def script(job):
            table = job.dense("w", np.zeros(20_000), optimizer)
            rows = job.sparse("rows", 3, optimizer, max_age=max_age)
            for batch in job.batches(15, 1, epochs=epoch_count):
                ids = np.array([batch[0], 20, 21 + batch[0] % 3])
                gradients = np.linspace(-1, 2, 20_000) + table.pull(), rows.pull(ids) + 1
                job.push({table: gradients[0], rows: ps.Rows(ids, gradients[1])})
            return np.append(table.pull(), rows.pull(np.arange(24)))

        return train(script, "geo:5", servers=server_count, **options)[0]

    train_until(1, server_count=2, checkpoint_dir=str(tmp_path))
    resumed_values = train_until(2, server_count=1, checkpoint_dir=str(tmp_path))
    np.testing.assert_allclose(resumed_values, train_until(2, server_count=1), atol=1e-5)


def test_leaving_after_a_complete_window_saves_the_optimizer_state(tmp_path):
    def script(job, step_count):
        table = job.dense("w", 0.0, ps.optim.Adagrad(lr=1))
        for _ in range(step_count):
            job.push({table: -1.0})
        return table.pull().item()

    train(lambda job: script(job, 3), "geo:1", checkpoint_dir=str(tmp_path))
    (value,) = train(lambda job: script(job, 2), "geo:1", checkpoint_dir=str(tmp_path))
    assert value == pytest.approx(sum(step**-0.5 for step in range(1, 6)))


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_optimizer_state_is_sent_during_training_only_with_checkpoints(has_checkpoints, tmp_path):
    options = {"checkpoint_dir": str(tmp_path)} if has_checkpoints else {}
    with Cluster(servers=2, **options) as cluster, cluster.connect("geo:2") as job:
        rows, ids = job.sparse("rows", 1, ps.optim.Adagrad()), np.array([7])
        for _ in range(40):
            push_rows(job, rows, ids, 1)
        shard = cluster.store(compute_shard_indices(ids, 2)[0]).get_sparse_shard(rows.table_id)
        assert shard.read_optimizer_state(ids).item() == (32 if has_checkpoints else 0)


def test_l2_on_a_rare_row_has_the_strength_that_it_has_in_sync():
    def script(job):
        optimizer = ps.optim.Adagrad(lr=0.1, weight_decay=1)
        rows = job.sparse("rows", 1, optimizer, initializer=ps.Initializer.constant(1))
        for step in range(12):
            push_rows(job, rows, [job.rank] if step % 2 == 0 else [2 + job.rank], -1.5)
        job.barrier()
        return rows.pull(np.arange(4))

    geo_rows, sync_rows = (train(script, mode, workers=2)[0] for mode in ("geo:4", "sync"))
    np.testing.assert_allclose(geo_rows, sync_rows, rtol=1e-5)
