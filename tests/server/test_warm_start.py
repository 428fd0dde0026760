import shutil
from pathlib import Path

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.worker import WorkerConfig
from tests.cluster import MODES, Cluster, strategy, train

IDS = np.arange(-20, 20) * 977
WIDTH = 3 * 8192
SLICED = strategy(program={"min_block_size": 8192})


def declare_model(job, width=WIDTH, **sparse_options):
    weight = job.dense("layer.weight", np.linspace(0, 1, width), ps.optim.Adam(lr=0.1))
    return weight, job.sparse("users", 4, ps.optim.Adam(lr=0.1), **sparse_options)


def push_step(job, weight, users):
    job.push({weight: weight.pull() ** 2 - 0.1, users: ps.Rows(IDS, users.pull(IDS) - 0.3)})


def read_model(weight, users):
    return np.concatenate([weight.pull(), users.pull(IDS).ravel()])


def train_model(job, step_count):
    tables = declare_model(job)
    for _ in range(step_count):
        push_step(job, *tables)
    return read_model(*tables)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("monday"))
    train(lambda job: train_model(job, 3), SLICED, servers=2, checkpoint_dir=directory)
    return directory


@pytest.fixture(scope="module")
def expected():
    """By step count, the model of a job that is never interrupted."""
    return {count: train(lambda job, n=count: train_model(job, n))[0] for count in (3, 5)}


@pytest.fixture
def give_source_to_servers(source, monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_INIT_FROM", source)


@pytest.mark.usefixtures("give_source_to_servers")
@pytest.mark.parametrize("server_count", [1, 2, 3])
def test_training_continues_bitwise_with_optimizer_state(expected, server_count):
    def script(job):
        assert job.step == 0
        return train_model(job, 2)

    (model,) = train(script, SLICED, servers=server_count)
    np.testing.assert_array_equal(model, expected[5])


@pytest.mark.usefixtures("give_source_to_servers")
@pytest.mark.parametrize("mode", MODES)
def test_every_worker_starts_from_source(expected, mode):
    for model in train(lambda job: train_model(job, 0), mode, 2, 2):
        np.testing.assert_array_equal(model, expected[3])


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_embedded_job_starts_from_checkpoint_or_export(source, expected, tmp_path, kind, caplog):
    path = max(Path(source).glob("checkpoint-*"))
    if kind == "export":
        export_checkpoint(source, path := tmp_path / "model.safetensors")
    with ps.connect(init_from=path) as job:
        np.testing.assert_array_equal(train_model(job, 0), expected[3])
    assert f"warm start from {path} (step 3)" in caplog.text
    assert ("new optimizer state" in caplog.text) == (kind == "export")


def test_model_changes_keep_other_tables_and_are_listed(source, expected, caplog):
    def fail_import():
        raise AssertionError("initial_rows must not be called for a warm-started table")

    with ps.connect(init_from=source, init_exclude=["layer.*", "typo"]) as job:
        weight, users = declare_model(job, width=2 * WIDTH, max_rows=100, initial_rows=fail_import)
        items = job.sparse("items", 2, ps.optim.SGD(), initial_rows=lambda: [([7], [[1, 2]])])
        assert (weight.is_new, users.is_new, items.is_new) == (True, False, True)
        assert weight.pull()[[0, -1]].tolist() == [0, 1] and items.pull([7]).tolist() == [[1, 2]]
        for _ in range(2):
            push_step(job, weight, users)
        np.testing.assert_array_equal(users.pull(IDS).ravel(), expected[5][WIDTH:])
    assert caplog.messages[1:] == [
        "--init-exclude 'typo' matches no table of the source",
        "table 'layer.weight' starts from initial values (excluded)",
        "table 'items' starts from initial values (not in the source)",
    ]


def test_rows_beyond_added_max_rows_are_dropped_and_counted(source, caplog):
    with ps.connect(init_from=source) as job:
        assert len(declare_model(job, max_rows=30)[1]) == 30
    assert caplog.messages[1] == "table 'users' keeps 30 of the source's 40 rows (max_rows)"


def test_undeclared_source_table_is_listed(source, caplog):
    with ps.connect(init_from=source) as job:
        job.push({job.dense("layer.weight", np.zeros(WIDTH), ps.optim.Adam()): np.ones(WIDTH)})
    assert caplog.messages[1].startswith("table 'users' of --init-from is not declared")


def test_corrected_command_continues_interrupted_warm_start(source, expected, tmp_path):
    options = {"init_from": source, "checkpoint_dir": tmp_path}
    with ps.connect(**options) as job:
        job.dense("layer.weight", np.zeros(WIDTH), ps.optim.Adam())
        with pytest.raises(ps.MismatchError, match=r"dim 8.*dim 4.*--init-exclude 'users'"):
            job.sparse("users", 8, ps.optim.Adam())
    without_source = pytest.raises(ps.MismatchError, match="has not loaded table 'users'")
    with without_source, ps.connect(checkpoint_dir=tmp_path) as job:
        declare_model(job)
    with ps.connect(**options) as job:
        np.testing.assert_array_equal(train_model(job, 2), expected[5])


def test_own_checkpoint_wins_and_needs_no_source(source, expected, tmp_path, caplog):
    options = {"init_from": tmp_path / "source", "checkpoint_dir": tmp_path / "own"}
    with pytest.raises(ps.CheckpointError, match="source"):
        ps.connect(**options)
    shutil.copytree(source, tmp_path / "source")
    with ps.connect(**options) as job:
        train_model(job, 2)
    shutil.rmtree(tmp_path / "source")
    with ps.connect(**options) as job:
        np.testing.assert_array_equal(train_model(job, 0), expected[5])
    assert "own checkpoint, which takes precedence" in caplog.text


@pytest.mark.usefixtures("give_source_to_servers")
@pytest.mark.parametrize("server_index", [0, 1])
@pytest.mark.parametrize("has_partial_checkpoint", [False, True])
def test_rollback_loads_source_again(expected, tmp_path, server_index, has_partial_checkpoint):
    with (
        Cluster(1, 2, checkpoint_dir=str(tmp_path)) as cluster,
        cluster.connect() as job,
    ):
        weight = job.dense("layer.weight", np.zeros(WIDTH), ps.optim.Adam(lr=0.1))
        if has_partial_checkpoint:
            job.save()
        users = job.sparse("users", 4, ps.optim.Adam(lr=0.1))
        for index, _ in enumerate(job.batches(2, 1)):
            push_step(job, weight, users)
            if index == 0:
                cluster.restart(server_index)
        np.testing.assert_array_equal(read_model(weight, users), expected[5])


def test_table_declared_during_training_is_loaded_and_saved(source, expected, tmp_path):
    with ps.connect(init_from=source, checkpoint_dir=tmp_path) as job:
        other = job.sparse("other", 1, ps.optim.SGD())
        job.push({other: ps.Rows(np.arange(1000), np.ones((1000, 1)))})
        job.save()
        declare_model(job)
    with ps.connect(init_from=tmp_path) as job:
        np.testing.assert_array_equal(train_model(job, 2), expected[5])


def test_corrupt_source_file_is_named(source, tmp_path):
    shutil.copytree(source, tmp_path / "source")
    for path in tmp_path.glob("source/*/shard-*"):
        path.write_bytes(bytes(path.stat().st_size))
    with (
        pytest.raises(ps.CheckpointError, match=r"cannot load table 'layer.weight'.*shard-"),
        ps.connect(init_from=tmp_path / "source") as job,
    ):
        declare_model(job)


def test_source_above_memory_limit_is_refused(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        job.sparse("users", 4, ps.optim.Adam()).assign_rows(IDS, np.ones((40, 4)))
    with (
        pytest.raises(ps.CheckpointError, match=r"40 rows.*memory_limit_mb"),
        ps.connect(strategy(server={"memory_limit_mb": 1}), init_from=tmp_path) as job,
    ):
        declare_model(job)


def connect_worker(cluster, rank, **options):
    config = WorkerConfig(cluster.addresses, rank, cluster.workers, cluster.connection_config)
    return ps.connect(strategy("async"), worker_config=config, **options)


def test_launched_servers_take_source_from_workers_that_agree(source, expected):
    with Cluster(1, 2) as cluster, connect_worker(cluster, 0, init_from=source) as job:
        with pytest.raises(ps.MismatchError, match="init_from or init_exclude of worker 1"):
            connect_worker(cluster, 1)
        np.testing.assert_array_equal(train_model(job, 0), expected[3])


def test_server_without_launcher_reads_no_path_from_worker(source):
    with (
        Cluster(supervised=False) as cluster,
        pytest.raises(ps.MismatchError, match="every server"),
    ):
        connect_worker(cluster, 0, init_from=source)


@pytest.mark.parametrize("options", [{"init_from": " "}, {"init_exclude": [1]}])
def test_invalid_argument_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ps.connect(**options)
