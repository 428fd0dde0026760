"""Decides whether a storage error is transient, so that the request may succeed on a retry.

fsspec has no common type for this. s3fs raises an `OSError` whose cause is botocore's HTTP error,
and lets botocore's and aiohttp's connection errors through unchanged.
"""

import errno
import ssl
from collections.abc import Iterator

_TRANSIENT_HTTP_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_ERROR_NUMBERS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ESTALE,
}
# Base classes are matched by name, because the client libraries are optional.
_TRANSIENT_CLASS_NAMES = {
    "ConnectionError",  # Python, botocore, requests
    "TimeoutError",  # Python, fsspec
    "HTTPClientError",  # botocore
    "IncompleteReadError",  # botocore
    "ResponseParserError",  # botocore
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",  # aiohttp
    "ServiceRequestError",  # azure-core
    "ServiceResponseError",  # azure-core
}


def is_transient_error(error: BaseException) -> bool:
    # Clients report an untrusted certificate as a connection error.
    if isinstance(error.__context__, ssl.SSLCertVerificationError):
        return False
    for cause in _iter_causes(error):
        if isinstance(cause, FileNotFoundError | PermissionError | ssl.SSLCertVerificationError):
            return False
        if (
            _get_http_status(cause) in _TRANSIENT_HTTP_STATUSES
            or getattr(cause, "errno", None) in _TRANSIENT_ERROR_NUMBERS
            or any(base.__name__ in _TRANSIENT_CLASS_NAMES for base in type(cause).__mro__)
        ):
            return True
    return False


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _get_http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    for attribute in ("status", "status_code", "code"):  # aiohttp, azure-core, gcsfs
        if isinstance(status := getattr(error, attribute, None), int):
            return status
    return None
