"""gRPC channels to one server, with typed calls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Generic

import grpc

from psstrategy.transport.addresses import is_loopback, parse_address
from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.rpc.large_messages import join_chunks, split_message
from psstrategy.transport.rpc.methods import (
    ChunkedMethod,
    Request,
    RequestMessage,
    Response,
    ResponseMessage,
    StreamMethod,
    UnaryMethod,
)
from psstrategy.transport.rpc.options import build_common_options, build_metadata
from psstrategy.transport.rpc.status import STREAM_ERRORS, decode_status
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.serialization import MAX_MESSAGE_BYTES


class ClientStream(Generic[Response]):
    """The client's side of a bidirectional stream."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def read(self) -> Response:
        """Block for the next response. Raises one of `STREAM_ERRORS` when the stream has ended."""
        try:
            return next(self._call)
        except StopIteration:
            raise ConnectionClosedError from None

    def wait_for_error(self, timeout_seconds: float) -> Exception | None:
        """The stream's RpcError, if the server or the network ends it with one in time."""
        with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            return self._call.exception(timeout_seconds)
        return None

    def add_done_callback(self, callback: Callable[[], None]) -> None:
        """Run `callback` when the stream ends, or now if it has ended."""
        if not self._call.add_callback(callback):
            callback()

    def cancel(self) -> None:
        self._call.cancel()


class _BaseChannel:
    """After a failed connection attempt gRPC backs off, and older releases then retry only every
    5 s (grpc/grpc#28866). A caller that waits for a server must therefore prompt each attempt.
    """

    def __init__(
        self,
        grpc_module: ModuleType,
        server_index: int,
        address: str,
        config: ConnectionConfig,
        max_response_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        config.validate_address(address)
        self.server_name = f"server {server_index} at {address}"
        self.host, self.port = parse_address(address)
        self.is_loopback = is_loopback(address)
        self.config = config
        self._grpc_module, self._max_response_bytes = grpc_module, max_response_bytes
        self._target = f"dns:///{address}"
        self._metadata = tuple(build_metadata(config).items())
        self._channel = self._create_channel()

    def _create_channel(self) -> Any:
        config = self.config
        options = [
            *build_common_options(config.heartbeat_timeout, self._max_response_bytes),
            ("grpc.enable_http_proxy", 0),
            # `ShardStream` resends by itself. gRPC's retries would keep a copy of every chunk.
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
            # Despite its name, this is the timeout of one connection attempt.
            ("grpc.min_reconnect_backoff_ms", int(config.heartbeat_timeout * 1000)),
        ]
        if not config.tls:
            return self._grpc_module.insecure_channel(self._target, options)
        credentials = grpc.ssl_channel_credentials(config.tls.authority.encode())
        return self._grpc_module.secure_channel(self._target, credentials, options)

    def _invoke(
        self, method: UnaryMethod[Request, Any], request: Request, timeout_seconds: float | None
    ) -> Any:
        stub = self._channel.unary_unary(method.path, *method.get_client_serializers())
        return stub(request, metadata=self._metadata, timeout=timeout_seconds)


class Channel(_BaseChannel):
    """Blocking calls. Thread-safe."""

    def __init__(
        self,
        server_index: int,
        address: str,
        config: ConnectionConfig,
        max_response_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        super().__init__(grpc, server_index, address, config, max_response_bytes)

    def call(
        self,
        method: UnaryMethod[Request, Response],
        request: Request,
        timeout_seconds: float | None = None,
    ) -> Response:
        try:
            return self._invoke(method, request, timeout_seconds)
        except grpc.RpcError as error:
            raise decode_status(error, self.server_name) from None

    def call_chunked(
        self, method: ChunkedMethod[RequestMessage, ResponseMessage], request: RequestMessage
    ) -> ResponseMessage:
        stream = self.open_stream(method.stream_method, split_message(request))
        try:
            return method.response_type.FromString(join_chunks(stream.read))
        except STREAM_ERRORS as error:
            raise decode_status(error, self.server_name) from None
        finally:
            stream.cancel()

    def open_stream(
        self,
        method: StreamMethod[Request, Response],
        requests: Iterator[Request],
        timeout_seconds: float | None = None,
    ) -> ClientStream[Response]:
        """One of gRPC's threads consumes `requests`."""
        stub = self._channel.stream_stream(method.path, *method.get_client_serializers())
        return ClientStream(stub(requests, metadata=self._metadata, timeout=timeout_seconds))

    def reconnect(self) -> None:
        """Discard gRPC's back-off state. This cancels all calls in progress."""
        self._channel.close()
        self._channel = self._create_channel()

    def close(self) -> None:
        self._channel.close()


class AsyncChannel(_BaseChannel):
    """Calls from an event loop."""

    def __init__(self, server_index: int, address: str, config: ConnectionConfig) -> None:
        super().__init__(grpc.aio, server_index, address, config)

    async def call(self, method: UnaryMethod[Request, Response], request: Request) -> Response:
        try:
            return await self._invoke(method, request, None)
        except grpc.RpcError as error:
            raise decode_status(error, self.server_name) from None

    async def try_connect(self, timeout_seconds: float) -> None:
        """Return when connected, or after `timeout_seconds`. Calls in progress continue."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._channel.channel_ready(), timeout_seconds)

    async def close(self) -> None:
        await self._channel.close()
