"""Jobs over data sockets, with real servers."""

import asyncio
import errno
import itertools
import random
import signal
import socket
import threading

import numpy as np
import psutil
import pytest

import psstrategy as ps
from psstrategy.transport import client_connections
from psstrategy.transport.server_connections import SocketServerConnection
from psstrategy.transport.sockets import circuit_breaker, client
from psstrategy.transport.sockets.framed_socket import FramedSocket
from psstrategy.transport.sockets.tls import TlsFramedSocket
from tests.cluster import Cluster, strategy
from tests.transport.sockets import support
from tests.transport.sockets.support import TLS, get_data_sockets

each_socket_kind = pytest.mark.parametrize(
    ("transport", "tls"), [("auto", None), ("tcp", None), ("tcp", TLS)], ids=["unix", "tcp", "tls"]
)


def list_listening_addresses():
    connections = psutil.Process().net_connections("tcp")
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


@pytest.mark.parametrize(
    ("transport", "tls", "expected"),
    [
        ("auto", None, (FramedSocket, socket.AF_UNIX)),
        ("tcp", None, (FramedSocket, socket.AF_INET)),
        ("tcp", TLS, (TlsFramedSocket, socket.AF_INET)),
        ("grpc", None, None),
        ("grpc", TLS, None),
    ],
)
def test_transport_selects_socket_kind_and_listening_ports(transport, tls, expected):
    values = np.arange(3_000_001, dtype=np.float32)
    unrelated_addresses = list_listening_addresses()
    with Cluster(servers=2, tls=tls) as cluster:
        addresses_at_start = list_listening_addresses()
        assert len(addresses_at_start - unrelated_addresses) == (4 if expected else 2)
        with cluster.connect() as job:
            table = job.dense("w", values, ps.optim.SGD(lr=0.5))
            job.push({table: values})
            np.testing.assert_array_equal(table.pull(), values / 2)
            for data_socket in get_data_sockets(job):
                assert (data_socket and (type(data_socket), data_socket._socket.family)) == expected
            assert list_listening_addresses() == addresses_at_start
    assert list_listening_addresses() <= unrelated_addresses


@each_socket_kind
def test_push_is_applied_once_when_socket_breaks(transport, tls, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "_FAILURE_WINDOW_SECONDS", 0)
    with Cluster(servers=2, tls=tls) as cluster, cluster.connect() as job:
        table = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
        for step in range(6):
            job.push({table: np.ones(20_000)})
            get_data_sockets(job)[step % 2].shutdown()
        assert set(table.pull()) == {-6}
        assert job.probe.session_id.incarnation == 1


@each_socket_kind
def test_push_is_applied_once_when_sockets_break_inside_messages(transport, tls, monkeypatch):
    read_into, read_counter = FramedSocket._read_into, itertools.count(1)

    def read_or_fail(data_socket, target):
        if next(read_counter) % 211 == 0:
            data_socket.shutdown()
            raise OSError(errno.ECONNRESET, "reset")
        return read_into(data_socket, target[:30_000])

    monkeypatch.setattr(FramedSocket, "_read_into", read_or_fail)
    monkeypatch.setattr(circuit_breaker, "_FAILURE_WINDOW_SECONDS", 0)
    values = np.arange(200_000, dtype=np.float32)
    with Cluster(servers=3, tls=tls) as cluster, cluster.connect() as job:
        table = job.dense("w", 0 * values, ps.optim.SGD(lr=1))
        for step in range(1, 31):
            job.push({table: values})
            np.testing.assert_array_equal(table.pull(), -step * values)
    assert next(read_counter) > 211


def test_worker_reconnects_after_failure_that_server_does_not_see(monkeypatch):
    monkeypatch.setattr(client_connections, "_STATUS_TIMEOUT_SECONDS", 0.05)
    with Cluster() as cluster, cluster.connect() as job:
        table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
        (data_socket,) = get_data_sockets(job)
        data_socket.shutdown = lambda: None
        data_socket._socket.shutdown(socket.SHUT_RD)
        data_socket._send_views = lambda views: views.clear()
        job.push({table: 1.0})
        assert (table.pull(), job.probe.session_id.incarnation) == (-1, 1)


@pytest.mark.parametrize("retry_count", [0, 3])
def test_circuit_breaker_disables_socket_that_drops_large_messages(
    retry_count, monkeypatch, capsys
):
    send_views = FramedSocket._send_views

    def send_only_small_messages(data_socket, views):
        if sum(map(len, views)) > 10_000:
            raise OSError(errno.ETIMEDOUT, "timed out")
        send_views(data_socket, views)

    monkeypatch.setattr(FramedSocket, "_send_views", send_only_small_messages)
    job_strategy = strategy(trainer={"rpc_retry_times": retry_count})
    with Cluster() as cluster, cluster.connect(job_strategy) as job:
        table = job.sparse("rows", 8, ps.optim.SGD(lr=1), init_std=0)
        job.push({table: ps.Rows(np.arange(5000), np.ones((5000, 8)))})
        assert (set(table.pull(np.arange(5000)).flat), get_data_sockets(job)) == ({-1}, [None])
    assert capsys.readouterr().err.count("tensors are now sent over gRPC") == 1


def test_tcp_keepalive_matches_heartbeat_timeout():
    with Cluster(heartbeat_timeout=24.0) as cluster, cluster.connect() as job:
        job.dense("w", 0.0, ps.optim.SGD())
        get_option = get_data_sockets(job)[0]._socket.getsockopt
        options = socket.TCP_USER_TIMEOUT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL
        assert [get_option(socket.IPPROTO_TCP, option) for option in options] == [24_000, 3, 3]
        assert get_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_server_with_grpc_transport_offers_no_socket(monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", "grpc")
    with Cluster() as cluster:
        monkeypatch.setenv("PSSTRATEGY_TRANSPORT", "auto")
        with cluster.connect() as job:
            table = job.dense("w", 2.0, ps.optim.SGD())
            assert (table.pull(), get_data_sockets(job)) == (2, [None])


@each_socket_kind
def test_closing_job_closes_socket(transport, tls):
    with Cluster(tls=tls) as cluster, cluster.connect() as job:
        job.dense("w", 0.0, ps.optim.SGD())
        raw_socket = get_data_sockets(job)[0]._socket
    assert raw_socket.fileno() == -1


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_timeout_error_from_signal_handler_reaches_script_and_job_continues(transport):
    rng, main_thread_id = random.Random(0), threading.get_ident()
    values = np.ones(2**20, np.float32)
    raised_errors = []

    def raise_timeout(*_):
        raised_errors.append(TimeoutError())
        raise raised_errors[-1]

    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        with Cluster() as cluster, cluster.connect() as job:
            table = job.dense("w", values, ps.optim.SGD())
            for error_count in range(30):
                np.testing.assert_array_equal(table.pull(), values)
                timer = threading.Timer(
                    rng.uniform(0.002, 0.02), signal.pthread_kill, (main_thread_id, signal.SIGUSR1)
                )
                with pytest.raises(TimeoutError):
                    timer.start()
                    while len(raised_errors) == error_count:
                        table.pull()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        (b"\xff" * 12, "a header of 4,294,967,295 bytes"),
        (bytes(4) + b"\x07" + bytes(7), "its arrays take 0 bytes, not 7"),
        (b"\x01" + bytes(11) + b"\xff", "malformed message"),
    ],
)
def test_malformed_message_is_rejected_with_cause(message, expected_error):
    with Cluster() as cluster, cluster.connect() as job:
        table = job.dense("w", 0.0, ps.optim.SGD())
        get_data_sockets(job)[0]._socket.sendall(message)
        with pytest.raises(ValueError, match=expected_error):
            table.pull()


@each_socket_kind
def test_unread_responses_do_not_block_prefetching_worker(transport, tls):
    id_count = 1000 if transport == "auto" else 9000
    with Cluster(tls=tls) as cluster, cluster.connect("async") as job:
        table = job.sparse("rows", 2, ps.optim.SGD(), init_std=0)
        for first_id in range(300):
            job.prefetch({table: np.arange(first_id, first_id + id_count)})
        assert not table.pull([1]).any()


def test_slow_server_does_not_delay_transfer_to_other_servers(monkeypatch):
    receive_arrays = SocketServerConnection.receive_arrays
    transfer_completed, receivers = asyncio.Event(), []

    async def receive_after_other_server(connection, arrays):
        if arrays:
            receivers.append(connection)
            if len(receivers) == 1:
                await asyncio.wait_for(transfer_completed.wait(), 20)
        await receive_arrays(connection, arrays)
        if arrays:
            transfer_completed.set()

    values = np.ones(2**24, np.float32)
    with Cluster(servers=2) as cluster, cluster.connect() as job:
        table = job.dense("w", values, ps.optim.SGD(lr=1))
        monkeypatch.setattr(SocketServerConnection, "receive_arrays", receive_after_other_server)
        job.push({table: values})
        assert (len(receivers), table.pull().any()) == (2, False)


@pytest.mark.parametrize("tls", [None, TLS], ids=["plaintext", "tls"])
@pytest.mark.parametrize(
    "open_port",
    [
        support.open_refusing_port,
        support.open_silent_port,
        support.open_dropping_port,
        support.open_echo_port,
    ],
)
def test_worker_uses_grpc_when_data_port_does_not_reach_server(open_port, tls, monkeypatch):
    def connect_to_other_port(offer, *arguments):
        offer.tcp_port = other_port
        return client.connect_data_socket(offer, *arguments)

    monkeypatch.setattr(client, "_HANDSHAKE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(client_connections, "connect_data_socket", connect_to_other_port)
    with open_port() as other_port, Cluster(tls=tls) as cluster, cluster.connect() as job:
        table = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
        job.push({table: np.ones(20_000)})
        assert (set(table.pull()), get_data_sockets(job)) == ({-1}, [None])
