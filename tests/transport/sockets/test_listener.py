import asyncio
import contextlib
import dataclasses
import errno
import random
import socket
import threading

import pytest

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.sockets.client import connect_data_socket
from psstrategy.transport.sockets.listener import _MAX_UNEXPECTED_CONNECTIONS, DataSocketListener
from tests.transport.sockets.support import OTHER_TLS, TLS

GRPC_PORT = 7


class ListenerThread(contextlib.ExitStack):
    """A listener on a free loopback port, with its own event loop."""

    def __init__(self, tls=None):
        super().__init__()
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self._listener = self._call(DataSocketListener, tls)
        self._call(self._listener.start, "127.0.0.1", GRPC_PORT, 0)
        self.callback(self._call, self._listener.close)
        self.address = self._listener._tcp_listener.getsockname()

    def open_offer(self, grpc_port=GRPC_PORT):
        return self._call(
            self._listener.open_offer, pb.DataSocketRequest(grpc_port=grpc_port), False
        )

    def close_offer(self, offer):
        """Returns whether a client has authenticated."""
        if data_socket := self._call(self._listener.close_offer, offer, True):
            self._call(data_socket.close)
        return data_socket is not None

    def connect_without_token(self):
        return self.enter_context(socket.create_connection(self.address, timeout=30))

    def _call(self, function, *arguments):
        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()


def can_connect(offer, tls=None, host="127.0.0.1", **overrides):
    message = pb.DataSocketOffer()
    message.CopyFrom(offer.message)
    message.MergeFrom(pb.DataSocketOffer(**overrides))
    return connect_data_socket(message, host, ConnectionConfig("token", tls), 1) is not None


def is_closed_without_data(client_socket):
    with contextlib.suppress(ConnectionResetError):
        return client_socket.recv(1) == b""
    return True


def test_listener_binds_only_the_given_host():
    with ListenerThread() as listener:
        assert listener.address[0] == "127.0.0.1"


def test_wrong_token_is_rejected():
    with ListenerThread() as listener:
        offer = listener.open_offer()
        assert not any(can_connect(offer, client_token=bytes(size)) for size in (1, 32, 5000))
        assert not can_connect(offer, client_token=offer.message.server_token)
        assert not listener.close_offer(offer)


def test_token_is_valid_for_one_connection():
    with ListenerThread() as listener:
        offer = listener.open_offer()
        assert (can_connect(offer), can_connect(offer)) == (True, False)
        assert listener.close_offer(offer)


def test_token_is_revoked_when_its_offer_closes():
    with ListenerThread() as listener:
        closed_offer, open_offer = listener.open_offer(), listener.open_offer()
        listener.close_offer(closed_offer)
        assert (can_connect(closed_offer), can_connect(open_offer)) == (False, True)
        assert listener.close_offer(open_offer)


def test_concurrent_offers_share_the_port_and_keep_their_own_connections():
    with ListenerThread() as listener:
        offers = [listener.open_offer() for _ in range(3)]
        assert {offer.message.tcp_port for offer in offers} == {listener.address[1]}
        assert can_connect(offers[2]) and can_connect(offers[0])
        assert list(map(listener.close_offer, offers)) == [True, False, True]


def test_no_offer_is_made_to_worker_that_dialed_a_proxy():
    with ListenerThread() as listener:
        assert listener.open_offer(grpc_port=GRPC_PORT + 1) is None


def test_connection_is_closed_while_no_offer_is_open():
    with ListenerThread() as listener, socket.socket() as client_socket:
        client_socket.settimeout(30)
        # The reset may arrive before `connect` returns.
        assert client_socket.connect_ex(listener.address) in (0, errno.ECONNRESET)
        assert is_closed_without_data(client_socket)


@pytest.mark.parametrize("tls", [None, TLS], ids=["plaintext", "tls"])
def test_idle_connections_are_evicted_and_do_not_lock_out_worker(tls):
    with ListenerThread(tls) as listener:
        offer = listener.open_offer()
        idle_sockets = [
            listener.connect_without_token() for _ in range(_MAX_UNEXPECTED_CONNECTIONS + 20)
        ]
        assert all(map(is_closed_without_data, idle_sockets[:19]))
        assert can_connect(offer, tls) and listener.close_offer(offer)
        assert all(map(is_closed_without_data, idle_sockets))


@pytest.mark.parametrize("tls", [None, TLS], ids=["plaintext", "tls"])
def test_garbage_closes_only_its_own_connection(tls):
    with ListenerThread(tls) as listener:
        offer = listener.open_offer()
        for garbage in (b"GET / HTTP/1.1\r\n\r\n", bytes(64), random.Random(0).randbytes(4096)):
            client_socket = listener.connect_without_token()
            client_socket.sendall(garbage)
            assert is_closed_without_data(client_socket)
        assert can_connect(offer, tls) and listener.close_offer(offer)


def test_listener_resumes_after_running_out_of_file_descriptors(monkeypatch):
    def fail_once(listening_socket):
        monkeypatch.undo()
        raise OSError(errno.EMFILE, "Too many open files")

    with ListenerThread() as listener:
        offer = listener.open_offer()
        monkeypatch.setattr(socket.socket, "accept", fail_once)
        assert can_connect(offer) and listener.close_offer(offer)


def test_tls_listener_rejects_plaintext_and_worker_verifies_certificate():
    with ListenerThread(TLS) as listener:
        offer = listener.open_offer()
        assert not can_connect(offer)
        assert not can_connect(offer, dataclasses.replace(TLS, authority=OTHER_TLS.authority))
        assert not can_connect(offer, TLS, host="localhost")
        assert offer.authenticated_socket is None
        assert can_connect(offer, TLS) and listener.close_offer(offer)
