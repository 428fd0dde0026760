"""What each mode does. Workers and servers read a `ModePolicy` and never compare modes."""

from dataclasses import dataclass
from enum import Enum, auto

from psstrategy.strategy import Mode


class CommunicatorKind(Enum):
    """How a worker's push reaches the servers."""

    BLOCKING = auto()
    """The push returns once it is applied."""
    ASYNC = auto()
    """The push is queued, and a background thread sends it."""
    GEO = auto()
    """The push is applied to a local replica, whose changes are sent periodically."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModePolicy:
    communicator_kind: CommunicatorKind
    uses_rounds: bool = False
    """A step is a round: the weighted mean of one push from every active worker.

    So the servers count the workers' steps, a worker without a batch sends an empty push, and the
    lowest rank initializes a dense table.
    """
    measures_gradient_noise: bool = False
    """A round's gradients give the gradient noise scale, which adaptive batch sizes require."""
    applies_stale_gradients: bool = False
    """A table may change between a pull and the push of its gradient, which DC-ASGD corrects."""
    pushes_deltas: bool = False
    """Workers run the optimizer, and the servers average the changes."""

    @property
    def push_waits_for_workers(self) -> bool:
        """Whether a push or a flush may block until other workers have pushed."""
        return self.communicator_kind is CommunicatorKind.BLOCKING


_POLICY_PER_MODE = {
    Mode.SYNC: ModePolicy(
        communicator_kind=CommunicatorKind.BLOCKING, uses_rounds=True, measures_gradient_noise=True
    ),
    Mode.HALF_ASYNC: ModePolicy(
        communicator_kind=CommunicatorKind.BLOCKING, applies_stale_gradients=True
    ),
    Mode.ASYNC: ModePolicy(communicator_kind=CommunicatorKind.ASYNC, applies_stale_gradients=True),
    Mode.GEO: ModePolicy(communicator_kind=CommunicatorKind.GEO, pushes_deltas=True),
}


def get_mode_policy(mode: Mode) -> ModePolicy:
    return _POLICY_PER_MODE[mode]
