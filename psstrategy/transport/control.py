"""The launcher's client of the coordinator."""

import contextlib
from collections.abc import Iterable
from typing import Any

from psstrategy.transport.errors import SessionInterruptedError, UnreachableError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.status import decode_poll_response
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.serialization import POLL_PAGE_BYTES


class JobControl:
    """A connection to the coordinator in server 0, for one thread."""

    def __init__(self, address: str, access: ConnectionConfig) -> None:
        self._channel = Channel(0, address, access)

    def poll(
        self, absent: Iterable[int] = (), draining: Iterable[int] = (), timeout: float = 2.0
    ) -> dict[str, Any] | None:
        """Return the status and the telemetry since the last poll, or None if unreachable.

        The job stops waiting for `absent` ranks. `draining` ranks leave at their next batch
        boundary.
        """
        request = pb.PollRequest(absent_ranks=absent, draining_ranks=draining)
        response = pb.PollResponse()
        try:
            while True:
                page = self._channel.call(methods.POLL, request, timeout)
                response.ClearField("status")
                response.MergeFrom(page)
                page.ClearField("status")
                if page.ByteSize() < POLL_PAGE_BYTES:
                    break
        except UnreachableError:
            self._channel.reconnect()
        return decode_poll_response(response) if response.HasField("status") else None

    def save(self) -> None:
        """Wait until a checkpoint is published, if the job has begun and has a directory."""
        self._channel.call(methods.SAVE_CHECKPOINT, pb.SaveCheckpointRequest())

    def stop(self, save: bool) -> None:
        """Shut down all servers, after a final checkpoint if `save`."""
        with contextlib.suppress(SessionInterruptedError):
            self._channel.call(methods.STOP_JOB, pb.StopJobRequest(save_checkpoint=save))

    def close(self) -> None:
        self._channel.close()
