"""Byte streams between the launcher and an agent."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Protocol, cast

from psstrategy.launch.agent import daemon
from psstrategy.launch.spec import JobSpec


def get_agent_timeout(spec: JobSpec) -> float:
    """Seconds after which a disconnected remote agent kills its processes.

    The launcher replaces them slightly later, so two servers never write to one checkpoint.
    """
    return spec.get_heartbeat_timeout() + 4


def build_agent_command(timeout_seconds: float) -> list[str]:
    """The command that starts an agent on this machine."""
    return [sys.executable, "-P", daemon.__file__, str(timeout_seconds)]


class AgentConnection(Protocol):
    """One thread reads from it while another writes to it."""

    host_name: str

    def read_lines(self) -> Iterator[bytes]:
        """Yield the agent's lines, then raise `OSError` with the cause of the disconnection."""

    def write(self, data: bytes) -> None: ...

    def close(self, timeout_seconds: float) -> None:
        """Close the agent's stdin, and wait up to `timeout_seconds` for it to exit."""


class SubprocessConnection:
    """An agent behind the standard streams of `command`, which is the agent itself or ssh."""

    def __init__(self, host_name: str, command: Sequence[str]) -> None:
        self.host_name = host_name
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # The terminal's SIGINT must reach only the launcher.
        )
        self._stdin = cast(IO[bytes], self._process.stdin)

    def read_lines(self) -> Iterator[bytes]:
        with cast(IO[bytes], self._process.stdout) as stdout:
            yield from stdout
        raise OSError(f"the connection to its agent closed with status {self._process.wait()}")

    def write(self, data: bytes) -> None:
        self._stdin.write(data)
        self._stdin.flush()

    def close(self, timeout_seconds: float) -> None:
        with contextlib.suppress(OSError):
            self._stdin.close()
        try:
            self._process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
