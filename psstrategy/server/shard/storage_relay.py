"""The `StorageRelay` service: file operations that the launcher executes on its own host."""

import asyncio
import contextlib
import os
from concurrent.futures import Future

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc.methods import ServerStream

_CONNECTION_CHECK_INTERVAL_SECONDS = 0.5

_PendingRequest = tuple[pb.StorageRequest, Future[pb.StorageResponse]]


class StorageRelay:
    """Create it on the event loop, and call `execute_request` from other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[_PendingRequest | None] = asyncio.Queue()
        self._stream_count = 0
        self._is_closed = False

    async def serve_stream(
        self, stream: ServerStream[pb.StorageResponse, pb.StorageRequest]
    ) -> None:
        self._stream_count += 1
        try:
            while pending_request := await self._requests.get():
                request, future = pending_request
                if not future.set_running_or_notify_cancel():
                    continue
                try:
                    await stream.write(request)
                    future.set_result(await stream.read())
                except BaseException:
                    future.set_exception(ConnectionError("lost the connection to the launcher"))
                    raise
        finally:
            self._stream_count -= 1

    def execute_request(self, request: pb.StorageRequest) -> pb.StorageResponse:
        """Raises the operation's `OSError`, or `ConnectionError` if a retry may succeed."""
        future: Future[pb.StorageResponse] = Future()
        self._loop.call_soon_threadsafe(self._requests.put_nowait, (request, future))
        while not future.done():
            if self._is_closed:
                raise OSError("the server is shutting down")
            with contextlib.suppress(TimeoutError):
                future.exception(_CONNECTION_CHECK_INTERVAL_SECONDS)
            if not self._stream_count and future.cancel():
                raise ConnectionError("the launcher, which stores the checkpoints, is unreachable")
        if error_number := future.result().error_number:
            raise OSError(error_number, f"{os.strerror(error_number)} on the launcher's host")
        return future.result()

    def close(self) -> None:
        """End the stream, which would delay the server's exit."""
        self._is_closed = True
        self._requests.put_nowait(None)
