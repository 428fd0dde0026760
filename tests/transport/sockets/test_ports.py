import contextlib
import socket

import pytest

import psstrategy as ps
from psstrategy.server import ServerOptions
from psstrategy.transport.addresses import MAX_PORT, parse_address
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.sockets.ports import get_default_data_port, listen_on_default_port
from tests.cluster import Cluster, reserve_address
from tests.transport.sockets.support import get_data_sockets


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def address(stack):
    """A reserved address whose default data port is free."""
    while True:
        candidate = reserve_address(stack)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", get_default_port(candidate)))
            return candidate


def get_default_port(address):
    return get_default_data_port(parse_address(address)[1])


def get_used_data_ports(cluster):
    with cluster.connect() as job:
        job.push({})
        return [data_socket._socket.getpeername()[1] for data_socket in get_data_sockets(job)]


@pytest.mark.parametrize(
    ("grpc_port", "expected"), [(7000, 17050), (55485, MAX_PORT), (55486, 45436)]
)
def test_default_port_is_the_documented_one(grpc_port, expected):
    assert get_default_data_port(grpc_port) == expected


def test_every_stream_uses_the_default_port(address):
    with Cluster(addresses=[address]) as cluster:
        for _ in range(2):
            assert get_used_data_ports(cluster) == [get_default_port(address)]


def test_restarted_server_gets_its_default_port_again(address, tmp_path):
    cluster = Cluster(addresses=[address], checkpoint_dir=str(tmp_path))
    with cluster, cluster.connect() as job:
        table = job.dense("w", 1.0, ps.optim.SGD())
        cluster.restart(0)
        assert table.pull() == 1
        assert get_data_sockets(job)[0]._socket.getpeername()[1] == get_default_port(address)


def test_default_port_that_another_program_listens_on_gets_no_traffic(address):
    with socket.create_server(("127.0.0.1", get_default_port(address))) as other_listener:
        with Cluster(addresses=[address]) as cluster:
            assert get_used_data_ports(cluster) != [get_default_port(address)]
        other_listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_listener.accept()


def test_default_port_that_a_launcher_has_reserved_is_not_taken(address, stack):
    reservation = stack.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", get_default_port(address)))
    with listen_on_default_port(*parse_address(address), ()) as listener:
        assert listener.getsockname()[1] != get_default_port(address)


def test_default_port_that_a_later_server_needs_is_not_taken(address):
    with Cluster(addresses=[address, f"127.0.0.1:{get_default_port(address)}"]) as cluster:
        assert get_default_port(address) not in get_used_data_ports(cluster)


def test_option_overrides_environment_variable(stack, monkeypatch):
    ports = [parse_address(reserve_address(stack))[1] for _ in range(2)]
    monkeypatch.setenv("PSSTRATEGY_DATA_PORT", str(ports[0]))
    with Cluster() as cluster:
        assert get_used_data_ports(cluster) == ports[:1]
    with Cluster(data_port=ports[1]) as cluster:
        assert get_used_data_ports(cluster) == ports[1:]


def test_configured_port_in_use_fails_the_server_and_frees_its_grpc_port():
    with Cluster() as cluster, socket.create_server(("127.0.0.1", 0)) as other_listener:
        cluster.stop(0)
        cluster.options["data_port"] = port = other_listener.getsockname()[1]
        with pytest.raises(ps.JobError, match=f"data port {port} .* already in use"):
            cluster.start(0)
        del cluster.options["data_port"]
        cluster.start(0)


def test_embedded_server_ignores_environment_variable(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other_listener:
        monkeypatch.setenv("PSSTRATEGY_DATA_PORT", str(other_listener.getsockname()[1]))
        with ps.connect() as job:
            assert job.dense("w", 1.0, ps.optim.SGD()).pull() == 1


@pytest.mark.parametrize("value", [-1, 65536, "http", "1.5"])
def test_invalid_port_is_rejected_with_its_source(value, monkeypatch):
    arguments = 0, ["127.0.0.1:7000"], 1, ConnectionConfig("token")
    with pytest.raises((TypeError, ValueError), match="--data-port"):
        ServerOptions(*arguments, data_port=value)
    monkeypatch.setenv("PSSTRATEGY_DATA_PORT", str(value))
    with pytest.raises(ValueError, match=f"PSSTRATEGY_DATA_PORT .* not '{value}'"):
        ServerOptions(*arguments)
