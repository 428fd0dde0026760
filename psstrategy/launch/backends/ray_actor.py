"""An agent inside a Ray actor, and the launcher's connection to it."""

import contextlib
import itertools
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import ray
from ray.exceptions import RayError

from psstrategy.errors import JobError
from psstrategy.launch.agent.connection import build_agent_command
from psstrategy.launch.backends.output_collector import (
    FileVersions,
    OutputCollector,
    list_file_versions,
)
from psstrategy.open_files import raise_open_file_limit

_READ_BYTES = 1 << 20
_FILE_CHUNK_BYTES = 8 << 20
_FILE_CALL_TIMEOUT_SECONDS = 300.0


class AgentActor:
    """Relays an agent's streams. If the actor dies, the agent's stdin closes and it cleans up."""

    def __init__(self, timeout_seconds: float) -> None:
        raise_open_file_limit()
        self._agent = subprocess.Popen(
            [*build_agent_command(timeout_seconds), "--detach"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._stdin = cast(IO[bytes], self._agent.stdin)
        self._stdout = cast(IO[bytes], self._agent.stdout)

    def get_node_address(self) -> str:
        return ray.util.get_node_ip_address()

    def list_files(self) -> FileVersions:
        return list_file_versions(Path.cwd())

    def read_file_chunk(self, relative_path: str, offset: int) -> bytes:
        with Path(relative_path).open("rb") as file:
            file.seek(offset)
            return file.read(_FILE_CHUNK_BYTES)

    def read(self) -> bytes:
        return os.read(self._stdout.fileno(), _READ_BYTES)

    def write(self, data: bytes) -> None:
        self._stdin.write(data)
        self._stdin.flush()

    def close(self) -> None:
        self._stdin.close()


class ActorConnection:
    """`host_name` is `resource_description` until Ray schedules the actor, then its node's IP.

    With a `collector`, a scheduled actor outlives `close`, and `collect_outputs` ends it.
    """

    def __init__(
        self,
        actor: Any,
        resource_description: str,
        timeout_seconds: float,
        collector: OutputCollector | None,
    ) -> None:
        self.host_name = resource_description
        self._actor = actor
        self._timeout_seconds = timeout_seconds
        self._collector = collector
        self._initial_versions: FileVersions = {}
        self._unsent_data = b""
        self._scheduled = threading.Event()
        self._disconnected = threading.Event()

    def read_lines(self) -> Iterator[bytes]:
        partial_line = b""
        try:
            self.host_name = ray.get(self._actor.get_node_address.remote())
            if self._collector:
                self._initial_versions = self._list_files()
            self._scheduled.set()
            while data := ray.get(self._actor.read.remote()):
                *lines, partial_line = (partial_line + data).split(b"\n")
                yield from (line + b"\n" for line in lines)
        except RayError as error:
            if self._scheduled.is_set():
                raise OSError(f"Ray reports {type(error).__name__}") from None
            raise OSError(_get_last_line(error)) from None
        finally:
            self._disconnected.set()
        raise OSError("its agent exited")

    def write(self, data: bytes) -> None:
        self._unsent_data += data
        # A call to an unscheduled actor would block this thread, and `close` with it.
        if self._scheduled.is_set():
            data, self._unsent_data = self._unsent_data, b""
            _wait_for_call(self._actor.write.remote(data), self._timeout_seconds)

    def close(self, timeout_seconds: float) -> None:
        if self._scheduled.is_set() and timeout_seconds:
            _wait_for_call(self._actor.close.remote(), timeout_seconds)
            self._disconnected.wait(timeout_seconds)
            if self._collector:
                return
        ray.kill(self._actor)

    def collect_outputs(self) -> None:
        """Call this after `close`. Raises `JobError` if a file cannot be copied."""
        try:
            if self._collector:
                self._collector.collect_outputs(
                    self.host_name, self._initial_versions, self._list_files, self._read_chunks
                )
        except (RayError, OSError) as error:
            raise JobError(
                f"cannot copy the outputs from Ray's working directory on {self.host_name}: "
                f"{_get_last_line(error)}"
            ) from None
        finally:
            ray.kill(self._actor)

    def _list_files(self) -> FileVersions:
        return ray.get(self._actor.list_files.remote(), timeout=_FILE_CALL_TIMEOUT_SECONDS)

    def _read_chunks(self, relative_path: str) -> Iterator[bytes]:
        for offset in itertools.count(step=_FILE_CHUNK_BYTES):
            chunk_ref = self._actor.read_file_chunk.remote(relative_path, offset)
            yield (chunk := ray.get(chunk_ref, timeout=_FILE_CALL_TIMEOUT_SECONDS))
            if len(chunk) < _FILE_CHUNK_BYTES:
                return


def _get_last_line(error: Exception) -> str:
    """Ray's errors contain the remote traceback."""
    return str(error).strip().rpartition("\n")[2]


def _wait_for_call(object_ref: Any, timeout_seconds: float) -> None:
    """A threaded actor may reorder calls, so each must complete before the next is sent."""
    with contextlib.suppress(RayError):
        ray.wait([object_ref], timeout=timeout_seconds)
