"""Loader processes, which run a transform ahead of training.

They are new interpreters, because gRPC's and Arrow's threads do not survive a fork. Unlike
`multiprocessing`, they do not import the script again, so it needs no main guard.
"""

import io
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import pyarrow as pa

from psstrategy.data.loaders.messages import receive_message, send_message

_MAX_ATTEMPT_COUNT = 3
_SINGLE_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def serialize_transform(transform: Callable[..., Any], substitutes: Mapping[type, Any]) -> bytes:
    """Pickle `transform` by value. An instance of a type in `substitutes` becomes that value."""

    class TransformPickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) in substitutes:
                return pickle.loads, (pickle.dumps(substitutes[type(value)]),)
            return super().reducer_override(value)

    buffer = io.BytesIO()
    try:
        TransformPickler(buffer).dump(transform)
    except Exception as error:
        raise TypeError(
            f"job.read_batches: transform cannot be sent to a loader process ({error}). Create "
            "that object inside the transform, or pass loader_workers=0"
        ) from error
    return buffer.getvalue()


class _LoaderProcess:
    def __init__(self) -> None:
        self._connection, child_connection = socket.socketpair()
        self._connection.settimeout(None)
        self._pickled_transform: bytes | None = None
        descriptor = child_connection.fileno()
        environment = os.environ | dict.fromkeys(_SINGLE_THREAD_VARIABLES, "1")
        environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        environment["PYTHONUNBUFFERED"] = "1"
        module = "psstrategy.data.loaders.process"
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(descriptor), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env=environment,
            )

    def run_transform(self, pickled_transform: bytes, stream: pa.Buffer, seed: int) -> bytearray:
        is_new = pickled_transform is not self._pickled_transform
        self._pickled_transform = pickled_transform
        setup = (sys.path, sys.argv, pickled_transform) if is_new else None
        send_message(self._connection, pickle.dumps((seed, setup)))
        send_message(self._connection, stream)
        return receive_message(self._connection)

    def kill(self) -> int:
        """Return the exit status, which is its own if the process has already exited."""
        self._process.kill()
        return self._process.wait()

    def close_connection(self) -> None:
        self._connection.close()


class LoaderPool:
    """A process that dies is replaced, and its batch is transformed again."""

    def __init__(self, process_count: int) -> None:
        self.process_count = process_count
        self._executor = ThreadPoolExecutor(process_count, "psstrategy-loader")
        self._lock = threading.Lock()
        self._is_closed = False
        self._owner_pid = os.getpid()
        self._processes: set[_LoaderProcess] = set()
        self._idle_processes: queue.SimpleQueue[_LoaderProcess] = queue.SimpleQueue()
        for _ in range(process_count):
            self._idle_processes.put(self._start_process())

    def submit(self, pickled_transform: bytes, rows: pa.RecordBatch, seed: int) -> Future[Any]:
        return self._executor.submit(self._transform_rows, pickled_transform, rows, seed)

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        with self._lock:
            self._is_closed = True
            processes = list(self._processes)
        for process in processes:
            process.kill()
        self._executor.shutdown(cancel_futures=True)
        for process in processes:
            process.close_connection()

    def _start_process(self) -> _LoaderProcess:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the loader processes have been closed")
            self._processes.add(process := _LoaderProcess())
        return process

    def _transform_rows(self, pickled_transform: bytes, rows: pa.RecordBatch, seed: int) -> Any:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_batch(rows)
        result, error, traceback_text = pickle.loads(
            self._exchange_messages(pickled_transform, sink.getvalue(), seed)
        )
        if error is not None:
            raise error from RuntimeError(f"in a loader process:\n{traceback_text}")
        return result

    def _exchange_messages(
        self, pickled_transform: bytes, stream: pa.Buffer, seed: int
    ) -> bytearray:
        process = self._idle_processes.get()
        try:
            for _ in range(_MAX_ATTEMPT_COUNT):
                try:
                    return process.run_transform(pickled_transform, stream, seed)
                except (EOFError, OSError):
                    exit_status = process.kill()
                    process.close_connection()
                    with self._lock:
                        self._processes.discard(process)
                    process = self._start_process()
        finally:
            self._idle_processes.put(process)
        cause = f"exit status {exit_status}"
        if exit_status < 0:
            cause = f"signal {-exit_status} ({signal.strsignal(-exit_status)})"
        raise RuntimeError(
            f"job.read_batches: a loader process died {_MAX_ATTEMPT_COUNT} times while running "
            f"transform on one batch, last with {cause}; loader_workers=0 runs it in the worker"
        )
