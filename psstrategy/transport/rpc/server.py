"""The gRPC server: it authenticates each call, and converts exceptions to statuses."""

import hmac
import logging
from collections.abc import Iterable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from psstrategy.errors import JobError
from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.rpc.methods import BoundMethod, StreamMethod
from psstrategy.transport.rpc.options import (
    AUTHORIZATION_KEY,
    JOB_ID_KEY,
    PROTOCOL_VERSION,
    VERSION_KEY,
    build_common_options,
    build_metadata,
)
from psstrategy.transport.rpc.status import DETAILS_PREFIX, encode_status
from psstrategy.transport.security import ConnectionConfig

# Otherwise two servers silently share a port.
_EXCLUSIVE_PORT_OPTION = ("grpc.so_reuseport", 0)

_logger = logging.getLogger(__name__)


class HealthStatus:
    """One status for the server as a whole and for each of its services."""

    def __init__(self, service_names: Iterable[str]) -> None:
        self._servicer, self._service_names = health.aio.HealthServicer(), ["", *service_names]

    @classmethod
    async def create(cls, service_names: Iterable[str], is_serving: bool) -> "HealthStatus":
        await (status := cls(service_names)).set_serving(is_serving)
        return status

    async def set_serving(self, is_serving: bool) -> None:
        response = health_pb2.HealthCheckResponse
        for name in self._service_names:
            await self._servicer.set(name, response.SERVING if is_serving else response.NOT_SERVING)

    def add_to_server(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)


async def start_rpc_server(
    address: str,
    config: ConnectionConfig,
    bound_methods: Iterable[BoundMethod],
    status: HealthStatus,
) -> tuple[grpc.aio.Server, int]:
    """Serve `bound_methods` and the health service. Returns the server and its port."""
    config.validate_address(address)
    server = grpc.aio.server(
        options=[
            *build_common_options(config.heartbeat_timeout),
            _EXCLUSIVE_PORT_OPTION,
            ("grpc.http2.max_ping_strikes", 0),
        ]
    )
    server.add_generic_rpc_handlers([_AuthenticatingDispatcher(config, bound_methods)])
    status.add_to_server(server)
    try:
        port = _add_port(server, address, config)
    except RuntimeError:
        raise JobError(
            f"cannot listen on {address}: the port is in use, the address is not this machine's, "
            "or the TLS key does not match the certificate"
        ) from None
    await server.start()
    return server, port


async def start_health_server(address: str, status: HealthStatus) -> grpc.aio.Server:
    """Serve only the health service, in plaintext: Kubernetes' gRPC probes do not support TLS."""
    server = grpc.aio.server(options=[_EXCLUSIVE_PORT_OPTION])
    status.add_to_server(server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise JobError(f"cannot listen on {address} (--health-port): the port is in use") from None
    await server.start()
    return server


def _add_port(server: grpc.aio.Server, address: str, config: ConnectionConfig) -> int:
    if not config.tls:
        return server.add_insecure_port(address)
    if not config.tls.key:
        raise ValueError("a server with TLS needs its key: set PSSTRATEGY_TLS_KEY_FILE")
    key_pair = (config.tls.key.encode(), config.tls.certificate.encode())
    return server.add_secure_port(address, grpc.ssl_server_credentials([key_pair]))


class _AuthenticatingDispatcher(grpc.GenericRpcHandler):
    """Selects the handler from the metadata alone, so no unauthenticated message is parsed."""

    def __init__(self, config: ConnectionConfig, bound_methods: Iterable[BoundMethod]) -> None:
        metadata = build_metadata(config)
        self._expected_authorization = metadata[AUTHORIZATION_KEY].encode()
        self._job_id = metadata[JOB_ID_KEY]
        self._handler_per_path = {
            bound_method.method.path: _create_handler(bound_method)
            for bound_method in bound_methods
        }

    def service(self, handler_call_details: Any) -> grpc.RpcMethodHandler | None:
        handler = self._handler_per_path.get(handler_call_details.method)
        if handler is None:
            return None
        metadata = dict(handler_call_details.invocation_metadata or ())
        authorization = metadata.get(AUTHORIZATION_KEY, "").encode()
        if not hmac.compare_digest(authorization, self._expected_authorization):
            return _create_rejecting_handler(
                grpc.StatusCode.UNAUTHENTICATED,
                "the token is missing or wrong: this server belongs to another job or user",
            )
        if (version := metadata.get(VERSION_KEY)) != PROTOCOL_VERSION:
            return _create_rejecting_handler(
                grpc.StatusCode.PERMISSION_DENIED,
                f"this server uses protocol {PROTOCOL_VERSION} and the caller {version}: "
                "install the same psstrategy everywhere",
            )
        if (job_id := metadata.get(JOB_ID_KEY, "")) != self._job_id:
            return _create_rejecting_handler(
                grpc.StatusCode.PERMISSION_DENIED,
                f"this server belongs to another job: its PSSTRATEGY_JOB_ID is {self._job_id!r}, "
                f"and the caller's is {job_id!r}",
            )
        return handler


class _GrpcServerStream:
    """Implements `ServerStream`."""

    def __init__(self, context: grpc.aio.ServicerContext) -> None:
        self._context = context
        self.write = context.write

    async def read(self) -> Any:
        request = await self._context.read()
        if request is grpc.aio.EOF:
            raise ConnectionClosedError
        return request


def _create_rejecting_handler(code: grpc.StatusCode, reason: str) -> grpc.RpcMethodHandler:
    async def reject(_: Any, context: grpc.aio.ServicerContext) -> None:
        await context.abort(code, DETAILS_PREFIX + reason)

    return grpc.stream_stream_rpc_method_handler(reject)


def _create_handler(bound_method: BoundMethod) -> grpc.RpcMethodHandler:
    method = bound_method.method
    is_streaming = isinstance(method, StreamMethod)

    async def handle(request: Any, context: grpc.aio.ServicerContext) -> Any:
        try:
            return await bound_method.handler(
                _GrpcServerStream(context) if is_streaming else request
            )
        except (ConnectionClosedError, ConnectionError, grpc.aio.BaseError):
            return None  # The client has disconnected.
        except Exception as error:
            if not isinstance(error, JobError | ValueError):
                _logger.exception("%s failed", method.path)
            await context.abort(*encode_status(error))

    if is_streaming:
        return grpc.stream_stream_rpc_method_handler(handle, *method.get_server_serializers())
    return grpc.unary_unary_rpc_method_handler(handle, *method.get_server_serializers())
