import sys
from http.client import HTTPConnection

import psutil
import pytest

from psstrategy.runs.prometheus import MetricsEndpoint
from tests.runs.factories import EPOCH, make_event, make_poll

parser = pytest.importorskip("prometheus_client.parser")


def scrape_metrics(endpoint):
    connection = HTTPConnection("127.0.0.1", endpoint.port)
    connection.request("GET", "/metrics")
    families = parser.text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {
        (sample.name.removeprefix("psstrategy_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_scrape_shows_the_latest_poll():
    name = 'auc"} 1\nforged{a="'
    logged = {"time": EPOCH, "rank": 1, "step": 2, "values": {name: 0.75}}
    with MetricsEndpoint(0) as endpoint:
        assert scrape_metrics(endpoint) == {("poll_timestamp_seconds",): 0}
        endpoint.record_poll(make_poll([1, 2], events=[make_event("joined")], metrics=[logged]))
        endpoint.record_poll(make_poll([3, 4], events=[make_event("joined")]))
        expected = {
            ("step",): 4,
            ("loss",): 0.25,
            ("events_total", "joined"): 2,
            ("logged", "1", name): 0.75,
            ("table_rows", "0", "clicks"): 7,
            ("worker_seconds_total", "1", "compute"): 0.6,
        }
        scraped = scrape_metrics(endpoint)
        assert expected.items() <= scraped.items()
        assert scraped[("poll_timestamp_seconds",)] > EPOCH
        endpoint.record_poll(None)
        assert scrape_metrics(endpoint) == scraped


def test_endpoint_binds_only_loopback_and_releases_its_port():
    def get_listening_addresses(port):
        sockets = psutil.Process().net_connections()
        return [
            socket.laddr.ip
            for socket in sockets
            if socket.status == "LISTEN" and socket.laddr.port == port
        ]

    with MetricsEndpoint(0) as endpoint:
        assert get_listening_addresses(endpoint.port) == ["127.0.0.1"]
        with pytest.raises(OSError, match=f"port {endpoint.port}"):
            MetricsEndpoint(endpoint.port)
    assert get_listening_addresses(endpoint.port) == []


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ValueError, match=r"pip install 'psstrategy\[prometheus\]'"):
        MetricsEndpoint(0)
