import itertools

import numpy as np
import pytest

from psstrategy.checkpoint import CheckpointDirectory, export_checkpoint, load_export
from psstrategy.checkpoint.inspection import inspect_checkpoints
from psstrategy.checkpoint.storage import Storage
from psstrategy.errors import CheckpointError
from tests.checkpoint.sharded_model import ShardedModel


class PruningJob:
    """Replaces all checkpoints before each read operation whose index `should_prune` selects."""

    def __init__(self, url, patch, should_prune):
        self.directory, self.model = CheckpointDirectory(url), ShardedModel(1).train_step(range(9))
        self.prune_count, self._is_saving = 0, False
        self._should_prune, self._operation_indices = should_prune, itertools.count()
        self.model.save_checkpoint(self.directory)
        self.model.train_step([]).save_checkpoint(self.directory, changed_only=True)
        for name in ("list_directory", "read_bytes", "read_with_checksum"):
            patch.setattr(Storage, name, self._wrap_method(getattr(Storage, name)))

    def _wrap_method(self, method):
        def prune_and_call(*args):
            if not self._is_saving and self._should_prune(next(self._operation_indices)):
                self._is_saving = True
                for _ in range(2):
                    self.model.save_checkpoint(self.directory)
                self._is_saving = False
                self.prune_count += 1
            return method(*args)

        return prune_and_call


def check_inspect(url, model):
    document = inspect_checkpoints(url)
    assert document["newest_sound"]
    assert not any(report["damage"] for report in document["checkpoints"])
    assert not document["unrecognized"]


def check_export(url, model):
    result = export_checkpoint(url)
    assert not result.skipped
    assert np.array_equal(load_export(result.path).dense["w"].ravel(), model.read_dense("w")[0])


@pytest.mark.parametrize("check_reader", [check_inspect, check_export])
def test_pruning_before_any_read_is_not_reported_as_corruption(
    memory_url, monkeypatch, check_reader
):
    for operation_index in itertools.count():
        url = f"{memory_url}/{operation_index}"
        with monkeypatch.context() as patch:
            job = PruningJob(url, patch, operation_index.__eq__)
            check_reader(url, job.model)
        if not job.prune_count:
            break
    assert operation_index > 8


def test_reader_that_cannot_keep_up_reports_pruning(memory_url, monkeypatch):
    PruningJob(memory_url, monkeypatch, lambda operation_index: True)
    with pytest.raises(CheckpointError, match=r"prunes the checkpoints .* faster"):
        inspect_checkpoints(memory_url)
