"""The preconditions of every call of a job."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from psstrategy.errors import CheckpointError, JobError, ServerMemoryError

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class CallGuard:
    """Allows one call at a time, in the process that connected, until the job fails or closes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_closed = False
        self.unusable_reason = ""
        _GUARDS.add(self)

    def run_call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if self.unusable_reason:
            raise JobError(self.unusable_reason)
        with self.lock:
            try:
                return function(*arguments)
            except JobError as error:
                if not isinstance(error, ServerMemoryError | CheckpointError):
                    self.unusable_reason = self.unusable_reason or f"the job has failed: {error}"
                raise

    def check_usable(self) -> None:
        if self.unusable_reason:
            raise JobError(self.unusable_reason)

    def close(self, reason: str = "the job is closed") -> None:
        self.is_closed, self.unusable_reason = True, reason


_GUARDS: weakref.WeakSet[CallGuard] = weakref.WeakSet()


def _close_inherited_guards() -> None:
    for guard in _GUARDS:
        guard.close(
            "a job cannot be used in a forked process, such as a DataLoader worker: "
            "pull and push in the process that connected"
        )


os.register_at_fork(after_in_child=_close_inherited_guards)
