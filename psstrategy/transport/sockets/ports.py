"""The TCP port of a server's data socket."""

import contextlib
import logging
import os
import socket
import struct
from collections.abc import Container

from psstrategy.errors import JobError
from psstrategy.transport.addresses import MAX_PORT
from psstrategy.validation import validate_integer

DATA_PORT_OFFSET = 10_050
"""Larger than any range of consecutive server ports. It is not a round number, because the first
ports of two jobs on one host often differ by one, as 7000 and 17000 do.
"""

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

_logger = logging.getLogger("psstrategy")


def get_default_data_port(grpc_port: int) -> int:
    port = grpc_port + DATA_PORT_OFFSET
    return port if port <= MAX_PORT else grpc_port - DATA_PORT_OFFSET


def listen_on_configured_port(host: str, data_port: int) -> socket.socket:
    try:
        return _listen(host, data_port, reuse_address=True)
    except OSError as error:
        raise JobError(
            f"cannot listen on data port {data_port} of {host}: {error.strerror}; give each server "
            "on a host its own --data-port (PSSTRATEGY_DATA_PORT)"
        ) from None


def listen_on_default_port(
    host: str, grpc_port: int, reserved_ports: Container[int]
) -> socket.socket | None:
    """Falls back to any free port if the default is in use or reserved. None if that fails too."""
    default_port = get_default_data_port(grpc_port)
    if default_port not in reserved_ports:
        with contextlib.suppress(OSError):
            # With SO_REUSEADDR this could take a port that a launcher has bound for another server.
            return _listen(host, default_port, reuse_address=False)
    with contextlib.suppress(OSError):
        listener = _listen(host, 0, reuse_address=False)
        _logger.info(
            "the data socket listens on port %d, because its default port %d is not available; "
            "set --data-port if a firewall must admit it",
            listener.getsockname()[1],
            default_port,
        )
        return listener
    return None


def _listen(host: str, port: int, reuse_address: bool) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with contextlib.ExitStack() as close_on_failure:
        listener = close_on_failure.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse_address)
        # Accepted sockets inherit this, so none lingers in TIME_WAIT to keep a restarted server
        # from its port. A data socket is closed only when its stream has ended.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        close_on_failure.pop_all()
    return listener


def resolve_data_port(data_port: int | None) -> int | None:
    """The configured data port, or None for the default."""
    if data_port is not None:
        return validate_integer("data_port (--data-port)", data_port, 0, MAX_PORT)
    if not (value := os.environ.get("PSSTRATEGY_DATA_PORT", "").strip()):
        return None
    if not value.isdecimal() or int(value) > MAX_PORT:
        raise ValueError(f"PSSTRATEGY_DATA_PORT must be a port from 0 to {MAX_PORT}, not {value!r}")
    return int(value)
