"""Errors that end a worker's session or connection, but not the job."""

from psstrategy.errors import JobError


class SessionInterruptedError(JobError):
    """A worker's session has ended through no fault of its own. The worker may rejoin."""

    server_index: int | None = None
    """The server whose call failed, if the caller recorded it."""


class SupersededError(SessionInterruptedError):
    """The job has rolled back, or has fenced this worker."""


class UnreachableError(SessionInterruptedError):
    """The connection to a server failed or was lost."""


class UnreadRowWritesError(JobError):
    """A shard rejected a request, because rows of which the worker has replicas were written."""


class ConnectionClosedError(Exception):
    """The peer or the network closed a stream or socket without an error status."""


def is_unreachable(error: Exception) -> bool:
    return isinstance(error, UnreachableError)
