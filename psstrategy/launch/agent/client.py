"""The launcher's end of the connection to one agent."""

import contextlib
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from psstrategy.errors import JobError
from psstrategy.launch.agent.connection import AgentConnection
from psstrategy.launch.agent.daemon import PING_INTERVAL_SECONDS, PROTOCOL_VERSION, AgentMessage

AgentEventHandler = Callable[["AgentClient", AgentMessage], None]

_CONNECT_TIMEOUT_SECONDS = 120.0
_CLOSE_TIMEOUT_SECONDS = 5.0


class HostInfo(NamedTuple):
    """What an agent reports when it starts. The addresses are None unless ssh started it."""

    core_count: int
    ssh_client_address: str | None
    ssh_server_address: str | None


class AgentClient:
    """Requests never block. A reader thread passes each of the agent's events to `on_event`.

    The last event has the kind `disconnected`. `timeout_seconds` is the agent's own timeout, which
    is infinite for the local agent.
    """

    def __init__(
        self, connection: AgentConnection, on_event: AgentEventHandler, timeout_seconds: float
    ) -> None:
        self.is_remote = timeout_seconds < math.inf
        self.host_info: HostInfo | None = None
        self.is_lost = False
        self.is_closed = False
        self._connection = connection
        self._on_event = on_event
        self._timeout_seconds = timeout_seconds
        self._requests: queue.SimpleQueue[AgentMessage | None] = queue.SimpleQueue()
        self._last_event_time: float | None = time.monotonic()
        self._threads = [
            threading.Thread(target=target, daemon=True)
            for target in (self._read_events, self._write_requests)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def host_name(self) -> str:
        return self._connection.host_name

    def reserve_port(self, request_id: int, hosts: Sequence[str], port: int) -> None:
        """Bind `port`, or any free port if it is 0, on the first of `hosts` that permits it."""
        self._send_request("reserve_port", id=request_id, hosts=hosts, port=port)

    def start_process(
        self,
        instance_id: int,
        arguments: Sequence[str],
        env: Mapping[str, str | None],
        default_env: Mapping[str, str],
        gpu_index: int | None = None,
    ) -> None:
        """Run Python with `arguments`. The host's environment overrides only `default_env`.

        A value of None in `env` unsets the variable.
        """
        self._send_request(
            "start",
            id=instance_id,
            arguments=arguments,
            env=env,
            default_env=default_env,
            gpu_index=gpu_index,
        )

    def kill_process(self, instance_id: int) -> None:
        self._send_request("kill", id=instance_id)

    def record_hello(self, event: AgentMessage) -> None:
        if event["version"] != PROTOCOL_VERSION:
            raise JobError(
                f"{self.host_name} has a different version of psstrategy: install the launcher's"
            )
        client_address, _, server_address = [*event["ssh_connection"], None, None, None][:3]
        self.host_info = HostInfo(event["core_count"], client_address, server_address)

    def get_overdue_seconds(self) -> float:
        """Seconds since a remote agent's last event if they exceed its timeout, otherwise 0."""
        last_event_time = self._last_event_time
        if not self.is_remote or last_event_time is None:
            return 0
        timeout_seconds = _CONNECT_TIMEOUT_SECONDS
        if self.host_info:
            timeout_seconds = self._timeout_seconds + 2 * PING_INTERVAL_SECONDS
        elapsed_seconds = time.monotonic() - last_event_time
        return elapsed_seconds if elapsed_seconds > timeout_seconds else 0

    def mark_lost(self) -> None:
        """Close the connection without waiting for the agent."""
        self.is_lost = True
        self.close()

    def close(self) -> None:
        """Make the agent kill its processes and exit."""
        self.is_closed = True
        self._requests.put(None)

    def wait_closed(self) -> None:
        for thread in self._threads:
            thread.join(_CLOSE_TIMEOUT_SECONDS + 1)

    def _send_request(self, kind: str, **fields: Any) -> None:
        self._requests.put({"kind": kind, **fields})

    def _read_events(self) -> None:
        diagnostics: list[str] = []  # From ssh, a login script or a Python that failed to start.
        try:
            for line in self._connection.read_lines():
                # `on_event` blocks while the launcher's stdout is full, which is no host timeout.
                self._last_event_time = None
                if not line.startswith(b'{"kind": ') or not line.endswith(b"}\n"):
                    diagnostics = [*diagnostics[-2:], line.decode(errors="replace").strip()]
                elif (event := json.loads(line))["kind"] != "ping":
                    self._on_event(self, event)
                self._last_event_time = time.monotonic()
        except OSError as error:
            reason = " ".join(diagnostics).strip() or str(error)
            self._on_event(self, {"kind": "disconnected", "reason": reason})

    def _write_requests(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=PING_INTERVAL_SECONDS)
            except queue.Empty:
                request = {"kind": "ping"}
            if request is None:
                self._connection.close(0 if self.is_lost else _CLOSE_TIMEOUT_SECONDS)
                return
            with contextlib.suppress(OSError):  # The reader thread reports the disconnection.
                self._connection.write(json.dumps(request).encode() + b"\n")
