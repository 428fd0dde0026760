"""Ends a session's calls when the job fences the worker, or a server stops responding."""

import time
from collections.abc import Sequence

from psstrategy.errors import ServerLostError
from psstrategy.transport.errors import UnreachableError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.shard_stream import ShardStream
from psstrategy.worker.session.coordinator_client import CoordinatorClient

# A server's own timeout names the missing workers, so it must expire first.
_TIMEOUT_MARGIN_SECONDS = 2.0


class SessionWatchdog:
    """The heartbeat's threads call it."""

    def __init__(
        self,
        coordinator: CoordinatorClient,
        coordinator_channel: Channel,
        streams: Sequence[ShardStream],
        rpc_timeout_seconds: float,
        waits_for_workers: bool,
    ) -> None:
        self._waits_for_workers = waits_for_workers
        self._coordinator, self._coordinator_channel = coordinator, coordinator_channel
        self._streams, self._timeout_seconds = streams, rpc_timeout_seconds
        self._is_aborted = False

    def handle_heartbeat(self, response: pb.HeartbeatResponse) -> None:
        self._coordinator.record_heartbeat(response)
        if self._waits_for_workers and not self._has_timed_out(response.idle_seconds):
            return  # The server may be waiting for a worker that is making progress.
        for stream in self._streams:
            start_time = stream.waiting_since
            if start_time and self._has_timed_out(time.monotonic() - start_time):
                stream.record_data_socket_failure()
                self.abort_session(UnreachableError(self._describe_timeout(stream.server_name)))

    def handle_missing_heartbeat(self, waited_seconds: int) -> None:
        """gRPC answers pings even if the server's event loop is blocked. A rejoin would hang."""
        if self._has_timed_out(waited_seconds) and not self._is_aborted:
            channel = self._coordinator_channel
            self.abort_session(ServerLostError(self._describe_timeout(channel.server_name)))
            channel.close()

    def abort_session(self, reason: Exception) -> None:
        """Make the session's current and later calls raise the first reason."""
        self._is_aborted, reason = True, self._coordinator.abort(reason)
        for stream in self._streams:
            stream.abort(reason)

    def _has_timed_out(self, waited_seconds: float) -> bool:
        return waited_seconds > self._timeout_seconds + _TIMEOUT_MARGIN_SECONDS

    def _describe_timeout(self, server_name: str) -> str:
        return f"{server_name} did not answer within {self._timeout_seconds:g} s"
