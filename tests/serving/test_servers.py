import contextlib
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psstrategy as ps
from psstrategy import cli
from psstrategy.checkpoint import CheckpointDirectory
from psstrategy.serving import VersionExpiredError, connect_reader
from psstrategy.serving.remote import client, history
from psstrategy.transport.certificates import generate_certificate
from psstrategy.transport.security import ConnectionConfig
from psstrategy.worker import WorkerConfig
from tests.cluster import reserve_address
from tests.serving.support import PROBE_IDS, TOKEN, ReaderServers, dump_model, dump_version
from tests.support.polling import wait_until


@pytest.fixture(autouse=True)
def set_token(monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_SERVING_TOKEN", TOKEN)


def get_health_status(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


@pytest.mark.parametrize(
    ("server_count", "transport", "uses_tls"),
    [(1, "auto", False), (2, "auto", True), (3, "auto", False), (2, "grpc", False)],
)
def test_client_follows_the_checkpoints(
    directory, model, tmp_path, monkeypatch, server_count, transport, uses_tls
):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", transport)
    monkeypatch.setattr(client, "MAX_REQUEST_ID_COUNT", 400)
    tls = generate_certificate(["127.0.0.1"]) if uses_tls else None
    if tls:
        monkeypatch.setenv("PSSTRATEGY_TLS_CERTIFICATE", tls.certificate)
    model.save_checkpoint(directory)
    with (
        ReaderServers([tmp_path] * server_count, tls) as servers,
        connect_reader(servers.addresses) as reader,
    ):
        first_version, expected = reader.get_version(), dump_model(model)
        assert not reader.refresh()
        model.train_step(range(300, 900)).save_checkpoint(directory, changed_only=True)
        wait_until(reader.refresh)
        assert reader.step == 2
        assert dump_version(reader.get_version()) == dump_model(model)
        assert dump_version(first_version) == expected
        with ThreadPoolExecutor(4) as executor:
            results = executor.map(lambda _: reader.lookup("items", PROBE_IDS).tobytes(), range(8))
            assert set(results) == {dump_model(model)["items"]}
        assert reader.lookup("items", np.zeros((2, 0), int)).shape == (2, 0, 4)
        with pytest.raises(ValueError, match="has no sparse table 'other'"):
            reader.lookup("other", [1])
        assert reader.lookup("items", 7).shape == (4,)


def test_client_sees_the_latest_version_that_every_shard_has(model, tmp_path, monkeypatch):
    ahead, behind = tmp_path / "ahead", tmp_path / "behind"
    directory = CheckpointDirectory(ahead)
    model.save_checkpoint(directory)
    shutil.copytree(ahead, behind)
    expected, recorded_steps = dump_model(model), []
    record_version = history.VersionHistory.record_version
    monkeypatch.setattr(history, "_MAX_VERSION_COUNT", 3)
    monkeypatch.setattr(
        history.VersionHistory,
        "record_version",
        lambda self, version: record_version(self, version) or recorded_steps.append(version.step),
    )
    with ReaderServers([ahead, behind]) as servers:
        reader = servers.enter_context(connect_reader(servers.addresses))
        first_version = reader.get_version()
        for _ in range(2):
            model.train_step(range(900)).save_checkpoint(directory, changed_only=True)
        wait_until(lambda: 3 in recorded_steps)
        assert reader.step == 1
        assert reader.lookup("items", PROBE_IDS).tobytes() == expected["items"]
        model.train_step(range(900)).save_checkpoint(directory, changed_only=True)
        wait_until(lambda: 4 in recorded_steps)
        with pytest.raises(VersionExpiredError):
            first_version.lookup("items", [1])
        with pytest.raises(ps.ServerLostError, match="no checkpoint in common"):
            connect_reader(servers.addresses, timeout_seconds=0.5)
        for path in sorted(ahead.iterdir())[1:]:
            shutil.copytree(path, tmp_path / "copy")
            (tmp_path / "copy").rename(behind / path.name)
        wait_until(lambda: reader.step == 4)
        assert dump_version(reader.get_version()) == dump_model(model)


def test_client_switches_to_the_other_set_and_back(directory, model, tmp_path):
    model.save_checkpoint(directory)
    with ReaderServers([tmp_path] * 2) as first, ReaderServers([tmp_path]) as second:
        reader = first.enter_context(connect_reader(first.addresses, second.addresses))
        version = reader.get_version()
        first.stop_server(1)
        assert dump_version(version) == dump_model(model)
        first.start_server(1)
        second.stop_server(0)
        assert reader.lookup("items", PROBE_IDS).tobytes() == dump_model(model)["items"]
        with pytest.raises(ps.ServerLostError, match=second.addresses[0]):
            connect_reader(second.addresses, timeout_seconds=0.2)


def test_servers_refuse_other_tokens_other_layouts_and_workers(directory, model, tmp_path):
    model.save_checkpoint(directory)
    with ReaderServers([tmp_path] * 2) as servers:
        with pytest.raises(ps.RefusedError, match="token"):
            connect_reader(servers.addresses, token="the job's token")
        for addresses in (servers.addresses[::-1], servers.addresses[:1]):
            with pytest.raises(ValueError, match=r"it is server \d of 2"):
                connect_reader(addresses)
        with pytest.raises(ps.RefusedError, match="another kind of server"):
            ps.connect(worker_config=WorkerConfig(servers.addresses, 0, 1, ConnectionConfig(TOKEN)))


def test_command_reports_health_and_metrics(directory, model, tmp_path, monkeypatch):
    pytest.importorskip("prometheus_client")
    monkeypatch.delenv("PSSTRATEGY_SERVING_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", os.fspath(tmp_path / "config"))
    with contextlib.ExitStack() as stack:
        address = reserve_address(stack)
        command = [sys.executable, "-m", "psstrategy", "serve", "--follow", tmp_path]
        command += ["--servers", address, "--metrics-port", "0"]
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        metrics_url = server.stderr.readline().split()[-1]
        assert get_health_status(address) == "NOT_SERVING"
        model.save_checkpoint(directory)
        reader = stack.enter_context(connect_reader(address, timeout_seconds=60))
        assert dump_version(reader.get_version()) == dump_model(model)
        wait_until(lambda: get_health_status(address) == "SERVING")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(metrics_url) as response:
            metrics = response.read().decode()
        assert "psstrategy_reader_step 1.0" in metrics
        assert 'psstrategy_reader_table_rows{table="items"} 600.0' in metrics
        assert f"psstrategy_reader_ids_total {len(PROBE_IDS)}.0" in metrics
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0
    assert [path.name for path in tmp_path.glob("config/*/*")] == ["serving-token"]


@pytest.mark.parametrize("option", [["--workers", "2"], ["--checkpoint-dir", "saved"]])
def test_command_rejects_training_options(option, capsys):
    assert cli.main(["serve", "--follow", "saved", *option]) == 1
    assert f"{option[0]} does not apply with --follow" in capsys.readouterr().err
