import pytest


@pytest.fixture(autouse=True)
def select_transport(request, monkeypatch):
    """Use the test's `transport` parameter, or TCP if it has none."""
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", parameters.get("transport", "tcp"))
