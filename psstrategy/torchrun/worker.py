"""A worker's part: find the job's server, which rank 0 starts as a child process."""

import atexit
import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from psstrategy.checkpoint.warm_start.variables import read_init_from_variable
from psstrategy.errors import JobError
from psstrategy.torchrun.rendezvous import Document, TorchrunRendezvous
from psstrategy.transport.addresses import format_address
from psstrategy.transport.certificates import generate_certificate
from psstrategy.transport.security import (
    ConnectionConfig,
    TlsConfig,
    generate_token,
    get_heartbeat_timeout,
)
from psstrategy.worker import WorkerConfig

_LOOPBACK_HOST = "127.0.0.1"


@contextlib.contextmanager
def locate_server(
    checkpoint_directory: str | None,
    checkpoint_interval_seconds: float | None,
    init_url: str,
    timeout_seconds: float,
) -> Iterator[WorkerConfig]:
    """Join the job inside this context. If that raises on rank 0, the server stops."""
    rank, worker_count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    is_single_node = int(os.environ["LOCAL_WORLD_SIZE"]) == worker_count
    rendezvous = TorchrunRendezvous(timeout_seconds)
    with contextlib.ExitStack() as cleanup:

        def start_server(host_names: set[str]) -> Document:
            tls = None if is_single_node else generate_certificate(sorted(host_names))
            wildcard_host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
            token = generate_token()
            server = _ServerProcess(init_url)
            cleanup.callback(server.stop)
            port = server.start_serving(
                address=format_address(_LOOPBACK_HOST if is_single_node else wildcard_host, 0),
                worker_count=worker_count,
                token=token,
                tls=tls and dataclasses.asdict(tls),
                checkpoint_directory=checkpoint_directory,
                checkpoint_interval_seconds=checkpoint_interval_seconds,
            )
            return {"port": port, "token": token, "certificate": tls and tls.certificate}

        document = rendezvous.receive_document() if rank else rendezvous.send_document(start_server)
        certificate = document["certificate"]
        connection_config = ConnectionConfig(
            document["token"],
            TlsConfig(certificate, None, certificate) if certificate else None,
            heartbeat_timeout=get_heartbeat_timeout(),
        )
        host = _LOOPBACK_HOST if is_single_node else os.environ["MASTER_ADDR"].strip("[]")
        address = format_address(host, document["port"])
        yield WorkerConfig([address], rank, worker_count, connection_config)
        cleanup.pop_all()


class _ServerProcess:
    """It runs until its job ends, or until its stdin closes. This process waits for it at exit."""

    def __init__(self, init_url: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "psstrategy.torchrun.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PSSTRATEGY_INIT_FROM": read_init_from_variable() or init_url},
            # torchrun signals a worker's process group, and the server must then still save.
            start_new_session=True,
        )
        threading.Thread(target=self._exit_if_killed, daemon=True).start()
        atexit.register(self._process.wait)

    def start_serving(self, **options: Any) -> int:
        """Send the arguments of `serve_job` over a pipe, for their secrets. Returns the port."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps(options), file=self._process.stdin, flush=True)
        with self._process.stdout as stdout:
            if not (line := stdout.readline()):
                raise JobError("the job's server did not start: its error is printed above")
        return int(line)

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def _exit_if_killed(self) -> None:
        """torchrun monitors only workers, which would wait for a replacement server."""
        if (exit_code := self._process.wait()) < 0:
            message = f"psstrategy: the job's server was killed by signal {-exit_code}"
            print(message, file=sys.stderr, flush=True)
            os._exit(1)
