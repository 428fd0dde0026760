import contextlib
import itertools
import socket
import threading

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.worker.protocol_hooks import RequestPhase
from tests.cluster import Cluster, strategy


class Proxy(contextlib.ExitStack):
    """A TCP proxy that counts bytes and can drop its connections."""

    def __init__(self, target):
        super().__init__()
        self._target = ("127.0.0.1", int(target.split(":")[1]))
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.forwarded_bytes = 0
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                sockets = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += sockets
                for pair in (sockets, sockets[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_bytes, args=pair, daemon=True).start()

    def _forward_bytes(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.forwarded_bytes += len(data)
                sink.sendall(data)


@contextlib.contextmanager
def connect_through_proxy(job_strategy, proxied_index, servers=2):
    with Cluster(servers=servers) as cluster, Proxy(cluster.addresses[proxied_index]) as proxy:
        addresses = list(cluster.addresses)
        addresses[proxied_index] = proxy.address
        with cluster.connect(job_strategy, addresses=addresses) as job:
            yield job, proxy


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_pushes_are_applied_once_when_connections_break(mode, transport, monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", transport)
    with connect_through_proxy(strategy(mode, trainer={"rpc_retry_times": 9}), 1) as (job, proxy):
        table = job.dense("w", np.zeros(40_000), ps.optim.SGD(lr=1))
        wait_counter = itertools.count()

        def drop_connections(event):
            if event.phase is RequestPhase.BEFORE_RECEIVE and next(wait_counter) % 7 == 0:
                proxy.drop_connections()

        job.probe.add_hook(drop_connections)
        for _ in range(12):
            job.push({table: np.ones(40_000)})
        job.flush()
        assert set(table.pull()) == {-12}


@pytest.mark.parametrize(("retries", "expected_incarnation"), [(3, 1), (0, 2)])
def test_broken_connection_causes_rejoin_only_without_retries(
    retries, expected_incarnation, monkeypatch
):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", "tcp")  # A Unix socket would bypass the proxy.
    with connect_through_proxy(strategy(trainer={"rpc_retry_times": retries}), 1) as (job, proxy):
        table = job.dense("w", np.zeros(40_000), ps.optim.SGD(lr=1))
        job.push({table: np.ones(40_000)})
        proxy.drop_connections()
        job.push({table: np.ones(40_000)})
        assert set(table.pull()) == {-2}
        assert job.probe.session_id.incarnation == expected_incarnation


@pytest.mark.parametrize(
    ("transport", "dtype", "min_ratio", "max_ratio"),
    [("auto", "float32", 0, 0.05), ("tcp", "float32", 2, 2.1), ("tcp", "bfloat16", 1, 1.1)],
)
def test_tensors_go_through_proxy_only_with_tcp_transport(
    transport, dtype, min_ratio, max_ratio, monkeypatch
):
    monkeypatch.setenv("PSSTRATEGY_TRANSPORT", transport)
    gradient = np.ones(1_000_000, np.float32)
    with connect_through_proxy(strategy(build={"wire_dtype": dtype}), 0, servers=1) as (job, proxy):
        table = job.dense("w", np.zeros_like(gradient), ps.optim.SGD(lr=1))
        table.pull()
        initial_bytes = proxy.forwarded_bytes
        job.push({table: gradient})
        assert set(table.pull()) == {-1}
        assert min_ratio <= (proxy.forwarded_bytes - initial_bytes) / gradient.nbytes <= max_ratio
