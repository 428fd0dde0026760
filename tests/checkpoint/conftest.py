import secrets

import pytest

from psstrategy.checkpoint import CheckpointDirectory, writer
from tests.checkpoint.sharded_model import ShardedModel


@pytest.fixture(autouse=True)
def use_small_files(monkeypatch):
    """Make small tables span several blocks and files, as large tables do."""
    monkeypatch.setattr(writer, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(writer, "FILE_BYTES", 16384)


@pytest.fixture
def directory(tmp_path):
    return CheckpointDirectory(tmp_path)


@pytest.fixture
def model():
    return ShardedModel().train_step(range(600))


@pytest.fixture
def memory_url():
    return f"memory://{secrets.token_hex(8)}/job"
