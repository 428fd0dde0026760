"""Conversions between exceptions and gRPC statuses."""

import grpc

from psstrategy.errors import (
    CheckpointError,
    JobError,
    JobTimeoutError,
    MismatchError,
    RefusedError,
    ServerLostError,
)
from psstrategy.transport.errors import (
    ConnectionClosedError,
    SupersededError,
    UnreachableError,
    is_unreachable,
)

_CODE_PER_ERROR: dict[type[Exception], grpc.StatusCode] = {
    RefusedError: grpc.StatusCode.PERMISSION_DENIED,
    SupersededError: grpc.StatusCode.ABORTED,
    JobTimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
    MismatchError: grpc.StatusCode.INVALID_ARGUMENT,
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    ServerLostError: grpc.StatusCode.FAILED_PRECONDITION,
    CheckpointError: grpc.StatusCode.DATA_LOSS,
}
_ERROR_PER_CODE = {code: error_type for error_type, code in reversed(_CODE_PER_ERROR.items())}
_ERROR_PER_CODE[grpc.StatusCode.UNAUTHENTICATED] = RefusedError

DETAILS_PREFIX = "psstrategy: "
"""Marks a status that a handler set, as opposed to gRPC. All protocol versions share it."""

# Details are sent in a header, and gRPC drops headers over 8 KiB.
_MAX_DETAILS_LENGTH = 2000

STREAM_ERRORS = (grpc.RpcError, ConnectionClosedError)
"""What a client's stream or connection raises when it ends. `decode_status` converts them."""


def encode_status(error: Exception) -> tuple[grpc.StatusCode, str]:
    for error_type, code in _CODE_PER_ERROR.items():
        if isinstance(error, error_type):
            return code, DETAILS_PREFIX + str(error)[:_MAX_DETAILS_LENGTH]
    text = str(error) if isinstance(error, JobError) else repr(error)
    return grpc.StatusCode.INTERNAL, DETAILS_PREFIX + text[:_MAX_DETAILS_LENGTH]


def decode_status(error: grpc.RpcError | ConnectionClosedError, server_name: str) -> Exception:
    if isinstance(error, ConnectionClosedError):
        return UnreachableError(f"{server_name} closed the stream")
    details = error.details() or ""
    if details.startswith(DETAILS_PREFIX):
        return _ERROR_PER_CODE.get(error.code(), JobError)(details.removeprefix(DETAILS_PREFIX))
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return RefusedError(f"{server_name} is another kind of server: check the list of addresses")
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return JobError(f"{server_name} rejected a message: {details}")
    return UnreachableError(f"{server_name} is unreachable ({details})")


def is_connection_loss(error: Exception) -> bool:
    """Whether a stream raised `error` because its connection broke, so that a new one may work."""
    return isinstance(error, STREAM_ERRORS) and is_unreachable(decode_status(error, ""))
