"""Callbacks around a worker's requests, through which tests observe them and inject faults."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple


class RequestPhase(Enum):
    """A coordinator's call has only the first and the last."""

    BEFORE_SEND = auto()
    AFTER_SEND = auto()
    BEFORE_RECEIVE = auto()
    AFTER_RECEIVE = auto()


class ProtocolEvent(NamedTuple):
    phase: RequestPhase
    shard_index: int | None
    """None for a call of the coordinator."""
    request: Any
    """The protobuf message."""


ProtocolHook = Callable[[ProtocolEvent], None]
"""Runs on the thread that makes the request, and may block or raise."""


def run_hooks(
    hooks: Sequence[ProtocolHook], phase: RequestPhase, shard_index: int | None, request: Any
) -> None:
    for hook in hooks:
        hook(ProtocolEvent(phase, shard_index, request))
