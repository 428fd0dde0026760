import os
import subprocess
import sys

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import MODES, Cluster


@pytest.fixture(params=MODES)
def job(request):
    with Cluster(servers=2) as cluster, cluster.connect(request.param) as job:
        yield job


def test_invalid_gradient_raises_and_changes_nothing(job):
    dense = job.dense("w", np.zeros(3), ps.optim.SGD(lr=1))
    large_dense = job.dense("big", np.zeros(100_000), ps.optim.SGD(lr=1))
    rows = job.sparse("rows", 2, ps.optim.SGD(lr=1))
    valid_gradients = {
        dense: np.ones(3),
        large_dense: np.ones(100_000),
        rows: ps.Rows([1], np.ones((1, 2))),
    }
    for table, invalid_gradient, error_type in [
        (dense, np.ones(1), ValueError),
        (dense, 1.0, ValueError),
        (dense, [1, np.nan, 1], ValueError),
        (dense, [1, 1e300, 1], ValueError),
        (dense, None, TypeError),
        (dense, ["a", "b", "c"], TypeError),
        (dense, ps.Rows([1], [[1]]), TypeError),
        (large_dense, np.r_[np.ones(99_999), np.inf], ValueError),
        (rows, np.ones((1, 2)), TypeError),
        (rows, ps.Rows([1, 2], np.ones((1, 2))), ValueError),
        (rows, ps.Rows([1.5], np.ones((1, 2))), TypeError),
        (rows, ps.Rows([1, 1], np.full((2, 2), 3e38)), ValueError),
    ]:
        with pytest.raises(error_type, match=f"'{table.name}'"):
            job.push(valid_gradients | {table: invalid_gradient})
    for arguments in ({"weight": -1}, {"weight": np.nan}, {"loss": np.ones(2)}, {"loss": "1"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
            job.push(valid_gradients, **arguments)
    with pytest.raises(TypeError, match="not a table of this job"):
        job.push({"w": np.ones(3)})
    job.flush()
    assert not dense.pull().any() and not large_dense.pull().any() and len(rows) == job.step == 0


def test_caller_owns_pushed_and_pulled_arrays(job):
    dense = job.dense("w", np.zeros(16_000), ps.optim.SGD(lr=1))
    large_dense = job.dense("big", np.zeros(100_000), ps.optim.SGD(lr=1))
    rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
    gradient, ids, pulled_and_copied = np.empty(100_000, np.float32), np.empty(1, np.int64), []
    for step in range(6):
        gradient[:], ids[:] = 1, step
        job.push(
            {
                dense: gradient[:16_000],
                large_dense: gradient,
                rows: ps.Rows(ids, gradient[:1, None]),
            }
        )
        gradient[:], ids[:] = np.nan, -1
        pulled = large_dense.pull()
        pulled_and_copied.append((pulled, pulled.copy()))
        dense.pull()[:] = 99
        assert dense.pull().max() <= 0
    job.flush()
    assert all(np.array_equal(*pair) for pair in pulled_and_copied)
    assert {*dense.pull(), *large_dense.pull()} == {-6}
    assert rows.pull(np.arange(-1, 6)).ravel().tolist() == [0] + [-1] * 6


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 3, 4), (300, 100)])
def test_dense_table_accepts_any_shape_and_strides(job, shape):
    initial = np.arange(np.prod(shape, dtype=int), dtype="float32").reshape(shape[::-1]).T
    dense = job.dense("w", initial, ps.optim.SGD(lr=1))
    job.push({dense: -initial})
    job.flush()
    out = np.empty(shape[::-1], np.float32).T
    assert dense.pull(out) is out
    for pulled in (out, dense.pull()):
        assert isinstance(pulled, np.ndarray) and pulled.shape == shape
        np.testing.assert_array_equal(pulled, 2 * initial)


def test_every_int64_is_an_id_and_pull_stores_no_row(job):
    rows = job.sparse("rows", 3, ps.optim.SGD(lr=1))
    ids = np.array([[0, -1], [2**63 - 1, -(2**63)]])
    initial_rows = rows.pull(ids)
    assert (
        initial_rows.shape == (2, 2, 3)
        and rows.pull([]).shape == (0, 3)
        and rows.pull(5).shape == (3,)
    )
    assert len(rows) == 0
    job.push({rows: ps.Rows(ids.view(np.uint64), np.ones((2, 2, 3)))})
    job.push({rows: ps.Rows([], [])})
    job.flush()
    np.testing.assert_allclose(
        rows.pull(ids, np.empty((3, 2, 2), "float32").T), initial_rows - 1, 1e-6
    )
    assert len(rows) == 4 and rows.usage().bytes > 4 * 12
    with pytest.raises(ValueError, match="shape"):
        rows.pull(ids, np.empty((4, 3), "float32"))


def test_invalid_declarations_name_the_table():
    with ps.connect() as job:
        job.dense("w", [0.0], ps.optim.SGD())
        for declare in (
            lambda: job.dense("w", [0.0], ps.optim.SGD()),
            lambda: job.dense("v", [np.nan], ps.optim.SGD()),
            lambda: job.dense("v", [0.0], "sgd"),
            lambda: job.dense("v", [0.0], ps.optim.RowWiseAdagrad()),
            lambda: job.sparse("v", 0, ps.optim.SGD()),
        ):
            with pytest.raises((ValueError, TypeError), match=r"table '[vw]'"):
                declare()
        with pytest.raises(ValueError, match="needs a checkpoint directory"):
            job.save()
    with pytest.raises(ps.JobError, match="closed"):
        job.flush()


def test_64_mb_tensor_works_over_every_transport(monkeypatch):
    for transport in ("auto", "tcp", "grpc"):
        monkeypatch.setenv("PSSTRATEGY_TRANSPORT", transport)
        values = np.arange(2**24, dtype=np.float32)
        with ps.connect() as job:
            dense = job.dense("w", values, ps.optim.SGD(lr=0.5))
            job.push({dense: values})
            np.testing.assert_array_equal(dense.pull(), values / 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_job_is_unusable_in_forked_child_and_usable_in_parent():
    with ps.connect() as job:
        dense = job.dense("w", [1.0], ps.optim.SGD(lr=1))
        if (child_pid := os.fork()) == 0:
            try:
                dense.pull()
            except ps.JobError as error:
                os._exit(0 if "forked" in str(error) else 1)
            os._exit(1)
        assert os.waitpid(child_pid, 0)[1] == 0
        job.push({dense: [1.0]})
        assert dense.pull() == 0


@pytest.mark.parametrize("name", ["PSSTRATEGY_RANK", "PSSTRATEGY_WORKERS", "PSSTRATEGY_SERVERS"])
def test_incomplete_environment_is_an_error(name, monkeypatch):
    monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match="must be set too"):
        ps.connect()


def test_launcher_strategy_overrides_the_argument(monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_STRATEGY", "geo:7")
    with ps.connect(ps.StrategyFactory.create_async_strategy()) as job:
        assert job.strategy == ps.StrategyFactory.create_geo_strategy(7)


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="no threads start at exit")
def test_unclosed_job_saves_its_queued_pushes_at_exit(tmp_path):
    script = (
        "import sys, psstrategy as ps\n"
        "strategy = ps.StrategyFactory.create_async_strategy()\n"
        "job = ps.connect(strategy, checkpoint_dir=sys.argv[1])\n"
        "job.push({job.dense('w', 0.0, ps.optim.SGD(lr=1)): 3.0})\n"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    with ps.connect(checkpoint_dir=tmp_path) as job:
        assert job.dense("w", 0.0, ps.optim.SGD(lr=1)).pull() == -3


def test_too_many_ids_are_rejected_before_any_allocation():
    with ps.connect() as job, pytest.raises(ValueError, match="'rows': one call takes at most"):
        job.sparse("rows", 1024, ps.optim.SGD()).pull(np.broadcast_to(0, (2**30 + 1,)))
