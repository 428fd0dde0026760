import pytest

import psstrategy as ps

torch = pytest.importorskip("torch")
torch.set_num_threads(1)


@pytest.fixture
def job():
    with ps.connect() as connected_job:
        yield connected_job
