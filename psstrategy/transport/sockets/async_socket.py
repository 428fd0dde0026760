"""A `FramedSocket` driven by the event loop."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.sockets.framed_socket import FramedSocket

T = TypeVar("T")


class AsyncFramedSocket:
    """One operation at a time. Every socket error is raised as ConnectionClosedError."""

    def __init__(self, framed_socket: FramedSocket) -> None:
        self._socket = framed_socket
        self._loop = asyncio.get_running_loop()
        self._blocked: tuple[Callable[[], Any], asyncio.Future[Any]] | None = None
        """The operation to repeat when the socket is ready, and the future for its result."""
        self._has_reader = self._has_writer = False

    def read_header(self, max_bytes: int | None = None) -> "asyncio.Future[bytearray]":
        """Always yields to the event loop, so that a fast client cannot starve the others."""
        read = self._socket.read_header
        header = self._run_when_ready(read if max_bytes is None else partial(read, max_bytes))
        if self._socket.has_buffered_input:
            self._loop.call_soon(self._resume_operation)
        return header

    async def read_arrays(self, arrays: Iterable[np.ndarray]) -> None:
        if self._socket.expect_arrays(arrays):
            await self._run_now(self._socket.read_arrays)

    async def send_message(self, header: bytes, arrays: Iterable[np.ndarray] = ()) -> None:
        self._socket.queue_message(header, arrays)
        await self._run_now(self._socket.flush)

    def close(self) -> None:
        self._blocked = None
        self._set_watchers(False, False)
        self._socket.close()

    async def _run_now(self, operation: Callable[[], None]) -> None:
        try:
            operation()
        except BlockingIOError:
            await self._run_when_ready(operation)
        except OSError as error:
            raise ConnectionClosedError from error

    def _run_when_ready(self, operation: Callable[[], T]) -> "asyncio.Future[T]":
        """Repeat `operation` whenever the socket is ready, until it no longer blocks."""
        self._blocked = operation, (future := self._loop.create_future())
        is_sending = self._socket.has_unsent_data
        self._set_watchers(not is_sending, is_sending)
        return future

    def _resume_operation(self) -> None:
        if self._blocked is None or self._blocked[1].cancelled():
            self._set_watchers(False, False)
            return
        operation, future = self._blocked
        try:
            future.set_result(operation())
        except BlockingIOError:
            is_sending = self._socket.has_unsent_data
            self._set_watchers(not is_sending, is_sending)
            return
        except Exception as error:
            future.set_exception(ConnectionClosedError() if isinstance(error, OSError) else error)
        self._blocked = None

    def _set_watchers(self, has_reader: bool, has_writer: bool) -> None:
        """The reader stays registered between requests, which saves two system calls on each."""
        loop, descriptor = self._loop, self._socket.file_descriptor
        if has_reader != self._has_reader:
            if has_reader:
                loop.add_reader(descriptor, self._resume_operation)
            else:
                loop.remove_reader(descriptor)
        if has_writer != self._has_writer:
            if has_writer:
                loop.add_writer(descriptor, self._resume_operation)
            else:
                loop.remove_writer(descriptor)
        self._has_reader, self._has_writer = has_reader, has_writer
