"""Keeps a schedule at its last rate while a loop takes more steps than the script planned."""

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

from psstrategy.strategy import Mode
from psstrategy.torch.param_groups import assign_hyperparameter
from psstrategy.worker import Job

# A worker may also have replayed the scheduler's step of a round in which it had no batch.
_MAX_OVERSHOOT = 2


class ScheduleEndHolder:
    """Steps are extra while a job has fewer workers than it began with, or for a fast async worker.

    Past `total_steps`, OneCycleLR raises. Past `T_max`, CosineAnnealingLR rises again, which a
    script may intend, so it is held only for as many steps as were extra.
    """

    def __init__(
        self, planned_worker_count: int = 0, extra_step_count: float = 0, held_step_count: int = 0
    ) -> None:
        self._planned_worker_count = planned_worker_count
        self._extra_step_count, self._held_step_count = extra_step_count, held_step_count

    def state_dict(self) -> list[float]:
        """Return the constructor's arguments."""
        return [self._planned_worker_count, self._extra_step_count, self._held_step_count]

    def hold_finished_schedules(self, job: Job, schedulers: Iterable[Any]) -> None:
        """Call before each step of a loop."""
        self._count_extra_steps(job)
        may_hold = (
            self._extra_step_count > 0 and self._held_step_count <= self._extra_step_count + 1
        )
        held_step_count = 0
        for scheduler in schedulers:
            if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps:
                scheduler.last_epoch = scheduler.total_steps - 2
                scheduler.step()
            elif may_hold and isinstance(scheduler, CosineAnnealingLR):
                held_step_count = max(held_step_count, _rewind_to_minimum(scheduler))
        self._held_step_count += held_step_count

    def _count_extra_steps(self, job: Job) -> None:
        self._planned_worker_count = planned_count = self._planned_worker_count or job.num_workers
        if job.strategy.mode is Mode.SYNC:
            if worker_count := job.step_client.training_worker_count:
                self._extra_step_count += 1 - worker_count / planned_count
        elif planned_count > 1:
            self._extra_step_count = job.step - job.step_client.global_step / planned_count


def _rewind_to_minimum(scheduler: CosineAnnealingLR) -> int:
    """Return the number of steps that were undone."""
    steps_past_end = scheduler.last_epoch - scheduler.T_max
    overshoot = steps_past_end % (2 * scheduler.T_max) if steps_past_end > 0 else 0
    if not 0 < overshoot <= _MAX_OVERSHOOT:
        return 0
    scheduler.last_epoch -= overshoot
    groups = scheduler.optimizer.param_groups[:]
    for group in groups:
        assign_hyperparameter(group, "lr", float(scheduler.eta_min))
    scheduler._last_lr = [scheduler.eta_min] * len(groups)
    return overshoot
