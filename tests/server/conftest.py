import pytest


@pytest.fixture
def checkpoint_options(tmp_path):
    return {"checkpoint_dir": str(tmp_path / "saved")}
