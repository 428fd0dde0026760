import gc
import threading
import weakref

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import CheckpointDirectory
from tests.cluster import Cluster


@pytest.fixture
def disable_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("is_writing_checkpoint", [False, True])
def test_rollback_frees_the_tables_before_it_restores_them(
    is_writing_checkpoint, tmp_path, monkeypatch, disable_garbage_collector
):
    write_part, restore = CheckpointDirectory.write_part, CheckpointDirectory.restore
    is_writing, has_restored, live_counts = threading.Event(), threading.Event(), []

    def write_after_restore(*arguments):
        is_writing.set()
        has_restored.wait(30)
        return write_part(*arguments)

    def count_and_restore(*arguments, **keywords):
        if keywords["shard_index"] == 0:
            live_counts.append(sum(reference() is not None for reference in references))
            has_restored.set()
        return restore(*arguments, **keywords)

    with (
        Cluster(servers=2, checkpoint_dir=str(tmp_path), checkpoint_every=0.05) as cluster,
        cluster.connect() as job,
    ):
        weight = job.dense("weight", np.zeros(40_000), ps.optim.SGD(lr=1))
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        job.push({weight: np.ones(40_000), rows: ps.Rows(np.arange(9), np.ones((9, 1)))})
        job.save()
        store = cluster.store()  # Like a traceback, this reference outlives the generation.
        references = [weakref.ref(store.dense), weakref.ref(store.get_sparse_shard(1))]
        monkeypatch.setattr(CheckpointDirectory, "restore", count_and_restore)
        if is_writing_checkpoint:
            monkeypatch.setattr(CheckpointDirectory, "write_part", write_after_restore)
            job.sparse("new", 1, ps.optim.SGD())
            assert is_writing.wait(30)
        cluster.restart(1)
        assert set(weight.pull()) == set(rows.pull(np.arange(9)).ravel()) == {-1}
    assert live_counts == [0]
