from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    data_directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return data_directory
