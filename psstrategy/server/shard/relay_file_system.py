"""The launcher's checkpoint directory as an fsspec file system, over a `StorageRelay`."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import fsspec

from psstrategy.server.shard.storage_relay import StorageRelay
from psstrategy.transport.generated import psstrategy_pb2 as pb

_CHUNK_BYTES = 8 << 20
_Operation = pb.StorageRequest.Operation


def register_relay(relay: StorageRelay, path: str) -> str:
    """Return a URL of `path` on the launcher's host, which is valid in this process."""
    protocol = f"launcher{secrets.token_hex(4)}"
    attributes = {"protocol": protocol, "relay": relay}
    fsspec.register_implementation(protocol, type(protocol, (_RelayFileSystem,), attributes))
    return f"{protocol}://{path}"


class _RelayFileSystem(fsspec.AbstractFileSystem):
    """Implements the methods that `checkpoint.storage` calls. Every write is durable."""

    relay: StorageRelay
    root_marker = "/"

    def unstrip_protocol(self, name: str) -> str:
        """Messages show the path as it is on the launcher's host."""
        return name

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = list(map(_decode_entry, self._execute(_Operation.LIST, path).entries))
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return _decode_entry(self._execute(_Operation.STAT, path).entries[0])

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: Any) -> bytes:
        chunks, offset = [], start
        while True:
            size_bytes = _CHUNK_BYTES if end is None else min(_CHUNK_BYTES, end - offset)
            response = self._execute(_Operation.READ, path, offset=offset, size_bytes=size_bytes)
            chunks.append(response.data)
            offset += len(chunks[-1])
            if len(chunks[-1]) < _CHUNK_BYTES:
                return b"".join(chunks)

    def pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        offsets = range(0, len(value), _CHUNK_BYTES)
        chunks = (value[offset : offset + _CHUNK_BYTES] for offset in offsets)
        self._write_chunks(path, chunks, len(value))

    def put_file(self, source_path: str, path: str, **_: Any) -> None:
        with Path(source_path).open("rb") as file:
            chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
            self._write_chunks(path, chunks, os.fstat(file.fileno()).st_size)

    def mv(self, path: str, target_path: str, **_: Any) -> None:
        self._execute(_Operation.RENAME, path, target_path=os.fsencode(target_path))

    def rm_file(self, path: str) -> None:
        self._execute(_Operation.REMOVE_FILE, path)

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        self._execute(_Operation.CREATE_DIRECTORY, path)

    def rmdir(self, path: str) -> None:
        self._execute(_Operation.REMOVE_DIRECTORY, path)

    def _write_chunks(self, path: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        offset = 0
        for chunk in chunks if size_bytes else [b""]:
            is_final = offset + len(chunk) == size_bytes
            self._execute(_Operation.WRITE, path, offset=offset, data=chunk, is_final=is_final)
            offset += len(chunk)

    def _execute(self, operation: Any, path: str, **fields: Any) -> pb.StorageResponse:
        request = pb.StorageRequest(operation=operation, path=os.fsencode(path), **fields)
        return self.relay.execute_request(request)


def _decode_entry(entry: pb.StorageResponse.Entry) -> dict[str, Any]:
    return {
        "name": os.fsdecode(entry.path),
        "size": entry.size_bytes,
        "type": "directory" if entry.is_directory else "file",
        "islink": entry.is_link,
    }
