"""The one interface through which tests and benchmarks inspect a worker and inject faults."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from psstrategy.transport.client_connections import ClientConnection
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc.channel import Channel
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.communicators.base import Communicator
from psstrategy.worker.protocol_hooks import ProtocolHook
from psstrategy.worker.session.manager import PushOutcome, SessionManager


class JobProbe:
    """Not a public API. Its properties describe the current session."""

    def __init__(
        self, guard: CallGuard, manager: SessionManager, hooks: list[ProtocolHook]
    ) -> None:
        self._guard, self._manager, self._hooks = guard, manager, hooks

    @property
    def session_id(self) -> pb.SessionId:
        return self._manager.get_session().coordinator.session_id

    @property
    def has_seen_checkpoint(self) -> bool:
        """Whether a heartbeat response has reported a published checkpoint."""
        return self._manager.get_session().coordinator.has_checkpoint

    @property
    def communicator(self) -> Communicator:
        """For its counters, such as `global_step` and `traffic_totals`."""
        return self._manager.get_session().communicator

    @property
    def channels(self) -> Sequence[Channel]:
        return self._manager.get_session().channels

    @property
    def connections(self) -> list[ClientConnection | None]:
        """To each shard, for the script's thread. None for a stream that is not connected."""
        session = self._manager.get_session()
        return [stream.connection for stream in session.streams[: len(session.channels)]]

    @property
    def shared_memory_segments(self) -> list[pb.SharedMemorySegment]:
        return list(self._manager.get_session().arena.segments)

    def add_hook(self, hook: ProtocolHook) -> None:
        """Call `hook` around every request of this and all later sessions, except heartbeats."""
        self._hooks.append(hook)

    def remove_hook(self, hook: ProtocolHook) -> None:
        self._hooks.remove(hook)

    def push_gradients(self, gradients: Mapping[Any, Any]) -> PushOutcome:
        """Push with the default loss and weight, and return what `Job.push` does not."""
        return self._guard.run_call(self._manager.push, gradients, math.nan, None)

    def simulate_crash(self) -> None:
        """Close every connection without leaving the job, as the death of the process would."""
        self._guard.close()
        self._manager.close()
