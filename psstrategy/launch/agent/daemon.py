"""The parent of a job's processes on one host. No child process outlives it.

The launcher exchanges JSON lines with it over stdin and stdout: a pipe, ssh or a Ray actor.
However the launcher exits, stdin closes, and the agent then kills all its descendants.
Secrets arrive on that stream, which keeps them out of command lines.

    requests: reserve_port, start, kill, ping
    events:   hello, port_reserved, started, output, stopped, continued, exited, error, ping

This file imports nothing from the package, so that it can run by path and start in milliseconds.
"""

import contextlib
import ctypes
import errno
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

AgentMessage = dict[str, Any]

PROTOCOL_VERSION = 2
PING_INTERVAL_SECONDS = 1.0
GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
_STDIN, _STDOUT = 0, 1
_BUFFER_BYTES = 1 << 20
_MAX_LINE_BYTES = 16 << 20
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class _OutputReader:
    """Reads a child's stdout or stderr in whole lines, without blocking."""

    def __init__(self, instance_id: int, stream_name: str, file: IO[bytes]) -> None:
        self.instance_id, self.stream_name, self.file = instance_id, stream_name, file
        self._partial_line = b""
        os.set_blocking(file.fileno(), False)

    def read_lines(self, is_final: bool) -> bytes:
        data = self.file.read(_BUFFER_BYTES)  # None if no data is available.
        pending = self._partial_line + (data or b"")
        if is_final or data == b"":
            self.file.close()
            return pending
        # A progress bar terminates its lines with a carriage return alone.
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if len(pending) - end > _MAX_LINE_BYTES:
            end = len(pending)
        self._partial_line = pending[end:]
        return pending[:end]


class Agent:
    """A single-threaded event loop. It never blocks on the launcher, so it notices its exit.

    After `timeout_seconds` without input, it treats the launcher as disconnected.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._children_by_pid: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._readers: list[_OutputReader] = []
        self._reserved_sockets: list[socket.socket] = []
        self._input_buffer = b""
        self._output_buffer = bytearray()
        self._prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)  # Linux only.

    def serve(self) -> None:
        self._prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Adopt orphaned descendants, to kill them later.
        wakeup_reader, wakeup_writer = socket.socketpair()
        wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
        # Only the launcher ends the job, because it may have to save a checkpoint first.
        for signal_number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: None)
        os.set_blocking(_STDOUT, False)
        os.write(_STDOUT, b"\n")  # A login script may have printed an unterminated line.
        self._send_event(
            "hello",
            version=PROTOCOL_VERSION,
            core_count=_get_core_count(),
            ssh_connection=os.environ.get("SSH_CONNECTION", "").split(),
        )
        try:
            with contextlib.suppress(ConnectionError):
                self._run_event_loop(wakeup_reader)
        finally:
            self._kill_descendants()

    def _run_event_loop(self, wakeup_reader: socket.socket) -> None:
        last_input_time = last_ping_time = time.monotonic()
        while True:
            poller = select.poll()
            poller.register(_STDIN, select.POLLIN)
            poller.register(wakeup_reader, select.POLLIN)
            if self._output_buffer:
                poller.register(_STDOUT, select.POLLOUT)
            if len(self._output_buffer) < _BUFFER_BYTES:
                for reader in self._readers:
                    poller.register(reader.file, select.POLLIN)
            ready = dict(poller.poll(PING_INTERVAL_SECONDS * 1000))
            now = time.monotonic()
            for reader in [reader for reader in self._readers if reader.file.fileno() in ready]:
                self._forward_output(reader)
            if _STDIN in ready:
                last_input_time = now
                if not (data := os.read(_STDIN, _BUFFER_BYTES)):
                    return
                self._handle_input(data)
            elif now - last_input_time > self._timeout_seconds:
                return
            if wakeup_reader.fileno() in ready:
                wakeup_reader.recv(4096)
                self._reap_children()
            if now - last_ping_time >= PING_INTERVAL_SECONDS:
                last_ping_time = now
                self._send_event("ping")
            if self._output_buffer:
                with contextlib.suppress(BlockingIOError):
                    del self._output_buffer[: os.write(_STDOUT, self._output_buffer)]

    def _handle_input(self, data: bytes) -> None:
        *lines, self._input_buffer = (self._input_buffer + data).split(b"\n")
        handlers = {
            "reserve_port": self._reserve_port,
            "start": self._start_child,
            "kill": self._kill_child,
            "ping": lambda request: None,
        }
        for request in map(json.loads, lines):
            try:
                handlers[request["kind"]](request)
            except (OSError, ValueError) as error:
                self._send_event("error", message=_describe_error(error))

    def _reserve_port(self, request: AgentMessage) -> None:
        """On Linux the port stays bound for the whole job, to be free for a replacement server."""
        for host in request["hosts"]:
            try:
                family, *_, address = socket.getaddrinfo(host, request["port"])[0]
                reserved_socket = socket.socket(family)
                reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reserved_socket.bind(address)
            except OSError as error:
                last_error = OSError(f"cannot listen on {host}: {error.strerror}")
            else:
                self._reserved_sockets.append(reserved_socket)
                port = reserved_socket.getsockname()[1]
                self._send_event("port_reserved", id=request["id"], host=host, port=port)
                return
        raise last_error

    def _start_child(self, request: AgentMessage) -> None:
        # Only Linux lets a server bind a port that another socket has bound with SO_REUSEADDR.
        while self._reserved_sockets and sys.platform != "linux":
            self._reserved_sockets.pop().close()
        env = {**request["default_env"], **os.environ, **request["env"]}
        env = {name: value for name, value in env.items() if value is not None}
        if request["gpu_index"] is not None:
            env[GPU_VARIABLE] = select_gpu(env.get(GPU_VARIABLE), request["gpu_index"])
        child = subprocess.Popen(
            [sys.executable, *request["arguments"]],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        instance_id = request["id"]
        self._children_by_pid[child.pid] = instance_id, child
        for stream_name in ("stdout", "stderr"):
            self._readers.append(
                _OutputReader(instance_id, stream_name, getattr(child, stream_name))
            )
        self._send_event("started", id=instance_id, pid=child.pid)

    def _kill_child(self, request: AgentMessage) -> None:
        for pid, (instance_id, _) in self._children_by_pid.items():
            if instance_id == request["id"]:
                kill_process_group(pid)

    def _reap_children(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                if not pid:
                    return
                if pid in self._children_by_pid:
                    self._handle_wait_status(pid, wait_status)

    def _handle_wait_status(self, pid: int, wait_status: int) -> None:
        instance_id, child = self._children_by_pid[pid]
        if os.WIFSTOPPED(wait_status):
            self._send_event("stopped", id=instance_id)
        elif os.WIFCONTINUED(wait_status):
            self._send_event("continued", id=instance_id)
        else:
            del self._children_by_pid[pid]
            child.returncode = os.waitstatus_to_exitcode(wait_status)
            kill_process_group(pid)  # Its forked processes, such as a DataLoader's workers.
            for reader in [reader for reader in self._readers if reader.instance_id == instance_id]:
                self._forward_output(reader, is_final=True)
            self._send_event("exited", id=instance_id, exit_code=child.returncode)

    def _forward_output(self, reader: _OutputReader, is_final: bool = False) -> None:
        if data := reader.read_lines(is_final):
            text = data.decode("latin-1")  # Latin-1 carries any bytes through JSON unchanged.
            self._send_event("output", id=reader.instance_id, stream=reader.stream_name, data=text)
        if reader.file.closed:
            self._readers.remove(reader)

    def _send_event(self, kind: str, **fields: Any) -> None:
        self._output_buffer += json.dumps({"kind": kind, **fields}).encode() + b"\n"

    def _kill_descendants(self) -> None:
        for pid in self._children_by_pid:
            kill_process_group(pid)
        with contextlib.suppress(ChildProcessError):
            for pid in self._children_by_pid:
                os.waitpid(pid, 0)
            while True:
                if os.waitpid(-1, os.WNOHANG)[0]:
                    continue
                import psutil  # Needed only for descendants that left their process group.

                for descendant in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
                time.sleep(0.01)


def select_gpu(visible_devices: str | None, gpu_index: int) -> str:
    """The `CUDA_VISIBLE_DEVICES` of slot `gpu_index`, given the value that it would inherit."""
    if visible_devices is None:
        return str(gpu_index)
    if visible_devices.strip() in ("", "-1"):  # All GPUs are hidden.
        return visible_devices
    devices = visible_devices.replace(",", " ").split()
    if gpu_index >= len(devices):
        raise ValueError(
            f"slot {gpu_index} has no GPU, because slots are indices into "
            f"{GPU_VARIABLE}={visible_devices}: use other slots, or unset the variable"
        )
    return devices[gpu_index]


def kill_process_group(leader_pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        limit = os.sysconf("SC_OPEN_MAX")
        return (
            f"the agent has too many open files: it needs 2 per process, and `ulimit -n` is {limit}"
        )
    return str(error)


def _get_core_count() -> int:
    return runpy.run_path(str(Path(__file__).parents[2] / "usage.py"))["count_usable_cores"]()


def main() -> None:
    """The command line is `TIMEOUT_SECONDS [--detach]`."""
    if "--detach" in sys.argv and os.fork():
        sys.exit()  # Ray sends SIGKILL to an actor's children, which would skip the clean-up.
    Agent(timeout_seconds=float(sys.argv[1])).serve()


if __name__ == "__main__":
    main()
