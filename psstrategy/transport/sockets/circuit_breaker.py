"""Whether a worker asks a server for a data socket."""

import math
import sys
import time

from psstrategy.transport.security import is_data_socket_enabled

_FAILURE_WINDOW_SECONDS = 3600


class DataSocketCircuitBreaker:
    """A network may pass the handshake and then drop large packets. So when a server's data socket
    has failed twice within an hour while its gRPC stream was healthy, it is no longer requested.
    """

    def __init__(self) -> None:
        self._is_enabled = is_data_socket_enabled()
        self._last_failure_time_per_server: dict[str, float] = {}
        self._disabled_servers: set[str] = set()

    def allows_data_socket(self, server_name: str) -> bool:
        return self._is_enabled and server_name not in self._disabled_servers

    def record_failure(self, server_name: str) -> None:
        now = time.monotonic()
        elapsed_seconds = now - self._last_failure_time_per_server.get(server_name, -math.inf)
        self._last_failure_time_per_server[server_name] = now
        if elapsed_seconds < _FAILURE_WINDOW_SECONDS and server_name not in self._disabled_servers:
            self._disabled_servers.add(server_name)
            print(
                f"psstrategy: the data socket to {server_name} failed repeatedly, so tensors are "
                "now sent over gRPC, which is slower",
                file=sys.stderr,
            )
