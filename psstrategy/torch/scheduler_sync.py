"""Synchronisation of per-batch schedulers with the job's step.

A scheduler lags when its worker has no batch in a sync round, or when it is restored from the state
that a lost worker sent with its last push. Any worker's learning rates may be the ones applied, so
the missed steps are replayed.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class SchedulerStepSync:
    def __init__(self, step_offsets: Mapping[str, int | None] | None = None) -> None:
        self.step_offsets = dict(step_offsets or {})
        """Each scheduler's `last_epoch` minus the job's step; None if that is not constant."""
        self._is_restored = step_offsets is not None
        self._uses_batch_loop = False
        """A script with its own loader counts its own steps, whatever other workers do."""
        self._last_epochs: dict[str, int] = {}
        """Each scheduler's `last_epoch` at this worker's latest step."""
        self._last_step: int | None = None
        """That step, or None if the tables have been refreshed since."""

    def record_step(self, schedulers: Mapping[str, Any], step: int, in_batch_loop: bool) -> None:
        last_epochs = {
            key: scheduler.last_epoch
            for key, scheduler in schedulers.items()
            if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
        }
        for key in last_epochs.keys() & self._last_epochs.keys():
            if self._last_step is not None and self.step_offsets.get(key, 0) is not None:
                epoch_delta = last_epochs[key] - self._last_epochs[key]
                is_per_batch = epoch_delta == step - self._last_step == 1
                self.step_offsets[key] = last_epochs[key] - step if is_per_batch else None
        self._last_epochs, self._last_step, self._is_restored = last_epochs, step, False
        self._uses_batch_loop |= in_batch_loop

    def replay_missed_steps(self, schedulers: Mapping[str, Any], step: int) -> None:
        self._last_step = None
        for key, scheduler in schedulers.items():
            if (offset := self.step_offsets.get(key)) is None:
                continue
            last_epoch = scheduler.last_epoch
            # A refresh may fall between the optimizer's step and the scheduler's.
            has_pending_step = self._last_epochs.get(key) == last_epoch
            target = step + offset - has_pending_step
            missed_count = min(target, getattr(scheduler, "total_steps", target)) - last_epoch
            # An epoch has at most one partial round. A longer gap comes from another optimizer.
            if self._is_restored or (self._uses_batch_loop and missed_count == 1):
                scheduler.optimizer._opt_called = True  # Suppresses the step-order warning.
                for _ in range(missed_count):
                    scheduler.step()
