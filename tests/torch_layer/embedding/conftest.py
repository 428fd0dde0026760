import pytest

import psstrategy as ps
from tests.torch_layer.embedding.reference import FORMS


@pytest.fixture(scope="module")
def shared_job():
    with ps.connect() as job:
        yield job


@pytest.fixture(params=FORMS)
def form(request):
    return request.param
