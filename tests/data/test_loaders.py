import os
import random
import signal
import subprocess
import sys
import threading
import types

import numpy as np
import psutil
import pyarrow as pa
import pytest

from psstrategy.data.loaders.pool import LoaderPool, serialize_transform
from psstrategy.data.pipeline import BatchPipeline, Transform
from tests.data.support import LocalLoop, RangeSource
from tests.support.polling import wait_until

ROWS = pa.record_batch({"id": [1, 2]})


@pytest.fixture(scope="module")
def pool():
    pool = LoaderPool(2)
    yield pool
    pool.close()


def run_transform(pool, function):
    return pool.submit(serialize_transform(function, {}), ROWS, 0).result()


def make_pipeline(function, pool=None):
    loop = LocalLoop(RangeSource([20, 13, 40]), 8)
    transform = Transform(function, 0, pool, serialize_transform(function, {}))
    return BatchPipeline(loop.catalog, 8, True, lambda: loop.ledger.lease(0), transform)


def test_results_and_their_random_numbers_do_not_depend_on_the_process_count(pool):
    def add_noise(rows):
        return rows["id"].to_pylist(), np.random.rand(), random.random()

    def get_results(pool):
        np.random.seed(5)
        results = [value for _, value in iter(make_pipeline(add_noise, pool).read_batch, None)]
        return results, np.random.rand()

    results, _ = expected = get_results(None)
    assert get_results(pool) == expected
    assert len({noise for _, noise, _ in results}) == len(results) == 10


def test_read_ahead_is_returned_with_the_unread_ranges(pool):
    pipelines = make_pipeline(len), make_pipeline(len, pool)
    offset_counts = []
    for pipeline in pipelines:
        pipeline.read_batch()
        item_ranges = pipeline.pop_remaining_ranges()
        offset_counts.append(sum(item_ranges[2::3]) - sum(item_ranges[1::3]))
    assert offset_counts[0] == offset_counts[1] > 0


def test_tensors_come_back_as_tensors(pool):
    torch = pytest.importorskip("torch")
    result = run_transform(
        pool,
        lambda rows: {
            "id": torch.tensor(rows["id"].to_pylist())[1:],
            "half": torch.ones(2, dtype=torch.bfloat16),
            "pid": os.getpid(),
        },
    )
    assert torch.equal(result["id"].add_(1), torch.tensor([3]))
    assert result["half"].dtype == torch.bfloat16
    assert result["pid"] != os.getpid()


@pytest.mark.parametrize("has_pool", [False, True])
def test_error_keeps_its_type_and_names_the_split(pool, has_pool):
    pipeline = make_pipeline(lambda rows: rows["label"], pool if has_pool else None)
    with pytest.raises(KeyError, match=r"(?s)label.*in transform, on a batch that starts in \(\d"):
        pipeline.read_batch()


def test_error_that_cannot_be_pickled_keeps_its_message(pool):
    def fail(rows):
        raise ValueError("bad row", threading.Lock())

    with pytest.raises(RuntimeError, match=r"ValueError.*bad row"):
        run_transform(pool, fail)


def test_killed_process_is_replaced_and_a_batch_that_always_kills_is_an_error(pool, tmp_path):
    def kill_once(rows):
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return len(rows)

    assert run_transform(pool, kill_once) == 2
    with pytest.raises(RuntimeError, match=r"loader process died 3 times.*exit status 7"):
        run_transform(pool, lambda rows: os._exit(7))


def test_transform_that_cannot_be_pickled_is_rejected_unless_it_has_a_substitute(pool):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="loader_workers=0"):
        serialize_transform(lambda rows: lock.rank, {})
    substitutes = {type(lock): types.SimpleNamespace(rank=3)}
    assert (
        pool.submit(serialize_transform(lambda rows: lock.rank, substitutes), ROWS, 0).result() == 3
    )


SCRIPT = """
import collections, os, pyarrow
from psstrategy.data.loaders.pool import LoaderPool, serialize_transform

Pair = collections.namedtuple("Pair", "pid size")
pool, rows = LoaderPool(1), pyarrow.record_batch({"id": [1]})
transform = serialize_transform(lambda rows: Pair(os.getpid(), len(rows)), {})
pair = pool.submit(transform, rows, 0).result()
assert type(pair) is Pair

def spin(rows):
    print(os.getpid())
    while True:
        pass

pool.submit(serialize_transform(spin, {}), rows, 0).result()
"""


def test_script_needs_no_main_guard_and_a_busy_loader_exits_with_its_killed_worker(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE
    ) as worker:
        loader = psutil.Process(int(worker.stdout.readline()))
        worker.kill()

    def has_exited():
        try:
            return loader.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(has_exited, 30)
