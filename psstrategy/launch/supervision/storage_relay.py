"""Executes remote servers' file operations on the run's checkpoint directory, on this host."""

import contextlib
import errno
import os
import queue
import stat
import threading
from pathlib import Path

from psstrategy.atomic_file import sync_path
from psstrategy.checkpoint.layout import OWNER_NAME_PATTERN
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.rpc.status import STREAM_ERRORS
from psstrategy.transport.security import ConnectionConfig

_RECONNECT_DELAY_SECONDS = 0.1
_Operation = pb.StorageRequest.Operation


class StorageRelayClient:
    """Keeps a stream open to the server at `address`, and to its replacements."""

    def __init__(
        self, directory: Path, server_index: int, address: str, config: ConnectionConfig
    ) -> None:
        self._directory, self._is_coordinator = directory, server_index == 0
        self._channel = Channel(server_index, address, config)
        self._channel_lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._serve_until_closed, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """After this, the server can no longer change the directory."""
        with self._channel_lock:
            self._is_closed.set()
            self._channel.close()
        self._thread.join()
        if self._is_coordinator:  # If it was killed, the next job would wait for its lease.
            for path in self._directory.glob(".*"):
                if OWNER_NAME_PATTERN.fullmatch(path.name):
                    path.unlink(missing_ok=True)

    def _serve_until_closed(self) -> None:
        while not self._is_closed.wait(_RECONNECT_DELAY_SECONDS):
            responses: queue.SimpleQueue[pb.StorageResponse | None] = queue.SimpleQueue()
            with self._channel_lock:
                if self._is_closed.is_set():
                    return
                self._channel.reconnect()
                stream = self._channel.open_stream(methods.RELAY_STORAGE, iter(responses.get, None))
            with contextlib.suppress(*STREAM_ERRORS):
                while True:
                    responses.put(execute_request(self._directory, stream.read()))
            responses.put(None)


def execute_request(directory: Path, request: pb.StorageRequest) -> pb.StorageResponse:
    """A path outside `directory` gives `EACCES`."""
    try:
        return _execute_operation(directory, request) or pb.StorageResponse()
    except OSError as error:
        return pb.StorageResponse(error_number=error.errno or errno.EIO)
    except ValueError:  # A path has a null byte.
        return pb.StorageResponse(error_number=errno.EINVAL)


def _execute_operation(directory: Path, request: pb.StorageRequest) -> pb.StorageResponse | None:
    path = _validate_path(directory, request.path)
    match request.operation:
        case _Operation.LIST if path.is_dir():
            response = pb.StorageResponse()
            for entry_path in path.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    response.entries.append(_describe_entry(entry_path))
            return response
        case _Operation.LIST | _Operation.STAT:
            return pb.StorageResponse(entries=[_describe_entry(path)])
        case _Operation.READ:
            with path.open("rb") as file:
                file.seek(request.offset)
                return pb.StorageResponse(data=file.read(request.size_bytes))
        case _Operation.WRITE:
            _write_chunk(path, request)
        case _Operation.RENAME:
            target_path = path.replace(_validate_path(directory, request.target_path))
            sync_path(target_path.parent)
            sync_path(directory)
        case _Operation.REMOVE_FILE:
            path.unlink()
        case _Operation.CREATE_DIRECTORY:
            path.mkdir(parents=True, exist_ok=True)
        case _Operation.REMOVE_DIRECTORY:
            path.rmdir()
        case _:
            raise OSError(errno.ENOTSUP, "unknown operation")
    return None


def _validate_path(directory: Path, encoded_path: bytes) -> Path:
    path = Path(os.fsdecode(encoded_path))
    if not path.resolve().is_relative_to(directory.resolve()):
        raise OSError(errno.EACCES, f"{path} is outside {directory}")
    return path


def _describe_entry(path: Path) -> pb.StorageResponse.Entry:
    status = path.stat()
    return pb.StorageResponse.Entry(
        path=os.fsencode(path),
        size_bytes=status.st_size,
        is_directory=stat.S_ISDIR(status.st_mode),
        is_link=path.is_symlink(),
    )


def _write_chunk(path: Path, request: pb.StorageRequest) -> None:
    """An existing file is not truncated first, so that a reader never finds it empty."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(request.offset)
        file.write(request.data)
        if request.is_final:
            file.truncate()
            os.fsync(file.fileno())
