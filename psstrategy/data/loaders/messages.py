"""The messages between a worker and its loader processes."""

import contextlib
import io
import pickle
import pkgutil
import socket
import struct
import sys
from typing import Any

import cloudpickle

_LENGTH = struct.Struct("<Q")


def send_message(connection: socket.socket, payload: Any) -> None:
    connection.sendall(_LENGTH.pack(len(payload)))
    connection.sendall(payload)


def receive_message(connection: socket.socket) -> bytearray:
    """Raises `EOFError` if the peer has exited."""
    (size_bytes,) = _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))
    return _receive_exactly(connection, size_bytes)


def _receive_exactly(connection: socket.socket, size_bytes: int) -> bytearray:
    content = bytearray(size_bytes)
    view = memoryview(content)
    while view:
        if not (received_bytes := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise EOFError
        view = view[received_bytes:]
    return content


def serialize_result(result: Any) -> memoryview:
    buffer = io.BytesIO()
    _ResultPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(result)
    return buffer.getbuffer()


class _ResultPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            # The worker has the original. Loading a copy would overwrite its methods every time.
            if "<locals>" not in value.__qualname__:
                return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        elif (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            # PyTorch's own reduction is slow, and copies the whole storage of a view.
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot represent it.
                return _make_tensor, (value.numpy(),)
        return super().reducer_override(value)


def _make_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)
