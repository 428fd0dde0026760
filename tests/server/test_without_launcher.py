"""Server and worker processes that are started without a launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psstrategy as ps
from psstrategy.launch.network import generate_certificate
from psstrategy.transport.addresses import parse_address
from psstrategy.transport.rpc import methods
from psstrategy.transport.security import ConnectionConfig
from tests.cluster import SimulatedCrash, reserve_address, simulate_crash, strategy

SERVER_SCRIPT = Path(__file__).parents[2] / "servers" / "run_server.py"


class ServerProcesses(contextlib.ExitStack):
    def __init__(self, monkeypatch, config_directory):
        super().__init__()
        self.addresses = [reserve_address(self) for _ in range(2)]
        monkeypatch.setenv("XDG_CONFIG_HOME", str(config_directory))
        monkeypatch.setenv("PSSTRATEGY_SERVERS", ",".join(self.addresses))
        monkeypatch.setenv("PSSTRATEGY_WORKERS", "1")
        monkeypatch.setenv("PSSTRATEGY_RANK", "0")

    def start_process(self, *arguments):
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_server(self, index, *options):
        return self.start_process(SERVER_SCRIPT, "--index", str(index), *options)


@pytest.fixture
def servers(monkeypatch, tmp_path):
    with ServerProcesses(monkeypatch, tmp_path) as server_processes:
        yield server_processes


def test_roles_start_in_any_order_and_servers_exit_after_the_last_worker(servers):
    first_server = servers.start_server(0)
    worker = servers.start_process(SERVER_SCRIPT.parents[1] / "examples" / "linear.py")
    assert "listens on" in first_server.stderr.readline()
    second_server = servers.start_server(1)
    assert worker.communicate()[0].startswith("[-1. ")
    assert (worker.returncode, first_server.wait(30), second_server.wait(30)) == (0, 0, 0)
    for address in servers.addresses:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(parse_address(address))


@pytest.mark.parametrize("stopped_index", [0, 1])
def test_stopped_server_is_reported_before_rpc_deadline(servers, stopped_index, monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_SILENCE", "2")
    processes = [servers.start_server(index) for index in range(2)]
    with ps.connect(strategy(rpc_timeout_seconds=60)) as job:
        weight = job.dense("w", np.zeros(20_000), ps.optim.SGD())
        processes[stopped_index].send_signal(signal.SIGSTOP)
        with pytest.raises(ps.ServerLostError, match=f"server {stopped_index} at"):
            job.push({weight: np.ones(20_000)})
    assert processes[1 - stopped_index].wait(30) == 1


def test_worker_that_holds_the_gil_is_not_fenced(servers, monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_SILENCE", "2")
    processes = [servers.start_server(index) for index in range(2)]
    worker = servers.start_process(
        "-c",
        "import ctypes, psstrategy as ps\n"
        "with ps.connect() as job:\n"
        "    job.push({})\n"
        "    ctypes.PyDLL(None).sleep(5)\n"
        "    job.push({})\n",
    )
    assert worker.wait(60) == 0
    assert "lost" not in processes[0].communicate()[1]


def test_sigterm_saves_an_embedded_job_at_a_batch_boundary(tmp_path):
    script = (
        "import os, sys, psstrategy as ps\n"
        "with ps.connect(checkpoint_dir=sys.argv[1]) as job:\n"
        "    for batch in job.batches(6, 1, shuffle=False):\n"
        "        if batch[0] == 2:\n"
        "            os.kill(os.getpid(), 15)\n"
        "        job.push({})\n"
        "        print(batch[0], end='')\n"
    )
    command = [sys.executable, "-c", script, os.fspath(tmp_path)]
    results = [subprocess.run(command, capture_output=True, text=True) for _ in range(2)]
    assert [(result.returncode, result.stdout) for result in results] == [(143, "012"), (0, "345")]


@pytest.mark.parametrize("signalled_indices", [[0], [0, 1]])
def test_sigterm_saves_and_exits_non_zero_so_that_the_job_is_restarted(
    servers, tmp_path, signalled_indices
):
    options = ("--checkpoint-dir", tmp_path / "saved")
    processes = [servers.start_server(index, *options) for index in range(2)]
    with pytest.raises(SimulatedCrash), ps.connect() as job:
        weight = job.dense("w", np.zeros(1), ps.optim.SGD(lr=1))
        job.push({weight: np.ones(1)})
        for index in signalled_indices:
            processes[index].terminate()
        assert [process.wait(30) for process in processes] == [1, 1]
        simulate_crash(job)
    assert "server 0 received SIGTERM before the job had finished" in processes[1].stderr.read()
    restarted_processes = [servers.start_server(index, *options) for index in range(2)]
    with ps.connect() as job:
        assert job.dense("w", np.zeros(1), ps.optim.SGD(lr=1)).pull() == [-1]
    assert [process.wait(30) for process in restarted_processes] == [0, 0]


def test_health_port_answers_plaintext_probes_of_a_tls_server_and_nothing_else(
    servers, monkeypatch
):
    config = ConnectionConfig("secret", generate_certificate(["127.0.0.1"]))
    for name, value in config.to_env().items():
        monkeypatch.setenv(name, value)
    health_address = reserve_address(servers)
    server = servers.start_server(1, "--health-port", str(parse_address(health_address)[1]))
    assert "listens on" in server.stderr.readline()
    with grpc.insecure_channel(health_address, [("grpc.enable_http_proxy", 0)]) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
        assert response.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary(methods.SHUTDOWN.path)(b"", 30)
        assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_unclosed_embedded_job_is_saved_if_no_thread_can_start_at_exit(tmp_path):
    script = (
        "import sys, threading, numpy as np, psstrategy as ps\n"
        "strategy = ps.StrategyFactory.create_geo_strategy(5)  # It sends the push at exit.\n"
        "job = ps.connect(strategy, checkpoint_dir=sys.argv[1])\n"
        "weight = job.dense('w', np.zeros(2**21), ps.optim.SGD(lr=1))\n"
        "rows = job.sparse('rows', 1, ps.optim.SGD(lr=1), init_std=0)\n"
        "print(weight.pull()[0], rows.pull([7])[0, 0])\n"
        "job.push({weight: np.ones(2**21), rows: ps.Rows([7], np.ones((1, 1)))})\n"
        "def refuse_thread(thread):  # As in Python 3.12.0 to 3.12.2.\n"
        "    raise RuntimeError('cannot create new thread at interpreter shutdown')\n"
        "threading.Thread.start = refuse_thread\n"
    )
    command = [sys.executable, "-c", script, os.fspath(tmp_path)]
    results = [subprocess.run(command, capture_output=True, text=True) for _ in range(2)]
    assert [list(map(float, result.stdout.split())) for result in results] == [[0, 0], [-1, -1]]
    assert not any("Traceback" in result.stderr for result in results)
