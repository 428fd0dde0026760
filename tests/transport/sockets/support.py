import contextlib
import socket
import threading

from psstrategy.transport.certificates import generate_certificate

TLS = generate_certificate(["127.0.0.1"])
OTHER_TLS = generate_certificate(["127.0.0.1"])


def get_data_sockets(job):
    """The `FramedSocket` to each shard, or None where gRPC carries the messages."""
    return [
        connection.socket if connection.uses_data_socket else None
        for connection in job.probe.connections
    ]


@contextlib.contextmanager
def open_refusing_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@contextlib.contextmanager
def open_silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@contextlib.contextmanager
def open_dropping_port():
    """With the backlog full, the kernel drops connection attempts as a firewall does."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=0)
    with listener, socket.create_connection(listener.getsockname()):
        yield listener.getsockname()[1]


@contextlib.contextmanager
def open_echo_port():
    def echo_once():
        with listener.accept()[0] as connection:
            connection.sendall(connection.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=echo_once, daemon=True).start()
        yield listener.getsockname()[1]
