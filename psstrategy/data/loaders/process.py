"""The main module of a loader process: `python -m ... SOCKET_DESCRIPTOR WORKER_PID`.

A request is a pickled (seed, transform) pair followed by an Arrow stream with one batch. The
transform is None if it is the same as before.
"""

import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from psstrategy.data.loaders.messages import receive_message, send_message, serialize_result
from psstrategy.data.loaders.seeding import seed_generators

_PARENT_POLL_SECONDS = 0.2


def _exit_with_parent(parent_pid: int) -> None:
    """The socket shows the worker's death only between batches, and only if it has not forked."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(0)


def _serialize_error(error: BaseException) -> memoryview:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        pickle.loads(pickle.dumps(error.args))
        type(error)(*error.args)
        return serialize_result((None, error, text))
    except Exception:  # Its class cannot be rebuilt from its arguments.
        return serialize_result((None, RuntimeError(f"{type(error).__name__}: {error}"), text))


def _serve_requests(connection: socket.socket) -> None:
    transform: Callable[[pa.RecordBatch], Any] | None = None
    pickled_transform = b""
    while True:
        seed, setup = pickle.loads(receive_message(connection))
        rows = pa.ipc.open_stream(receive_message(connection)).read_next_batch()
        if setup:
            transform, (sys.path[:], sys.argv[:], pickled_transform) = None, setup
        try:
            if transform is None:
                transform = pickle.loads(pickled_transform)
            seed_generators(seed)
            response = serialize_result((transform(rows), None, ""))
        except Exception as error:
            response = _serialize_error(error)
        send_message(connection, response)


def main() -> None:
    # A signal to the process group asks the worker to finish its batch and save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    descriptor, parent_pid = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    try:
        _serve_requests(socket.socket(fileno=descriptor))
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()
