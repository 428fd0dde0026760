"""Discovery of an optimizer's schedulers, whose state is saved and restored with the job.

A scheduler references its optimizer, but not the reverse. Existing schedulers are found through the
garbage collector. A later one is detected when its constructor iterates over the parameter groups.
`register_scheduler` needs neither.
"""

import gc
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from psstrategy.torch.param_groups import assign_hyperparameter, unwrap_scalars
from psstrategy.torch.rate_change import (
    adapt_group_changes,
    adapt_scheduler_state,
    compute_rate_ratios,
)
from psstrategy.torch.schedule_end import ScheduleEndHolder
from psstrategy.torch.scheduler_sync import SchedulerStepSync
from psstrategy.torch.wrapped_optimizers import WrappedOptimizers
from psstrategy.worker import Job

_DATA_TYPES = (bool, int, float, str, bytes, type(None), np.ndarray, np.generic, torch.Tensor)
_PARAMETER_KEYS = ("params", "param_names")
# A constructor may read the groups through a helper function and a comprehension.
_MAX_FRAME_DEPTH = 4


class ObservedParamGroups(list):
    """Parameter groups that pass each object whose constructor iterates them to `observer`."""

    observer: Callable[[Any], None]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        frame = inspect.currentframe()
        for _ in range(_MAX_FRAME_DEPTH):
            if (frame := frame and frame.f_back) and frame.f_code.co_name == "__init__":
                self.observer(frame.f_locals.get("self"))
                break
        return super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self[:],)


class SchedulerTracker:
    """The tracked state of an optimizer: its schedulers, and the hyperparameters that changed.

    Unchanged hyperparameters are omitted, so a script may resume with other constants. `on_load`
    is called after a saved state was applied.
    """

    def __init__(
        self,
        wrapped: WrappedOptimizers,
        wrapper: torch.optim.Optimizer,
        on_load: Callable[[], None],
    ) -> None:
        self._wrapped, self._wrapper, self._on_load = wrapped, wrapper, on_load
        self._registered_schedulers: list[Any] = []
        self._schedulers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._count_per_class: Counter[str] = Counter()
        self._initial_hyperparameters: list[dict[str, Any]] = []
        # The state is read before every step, so the changes are cached with their groups.
        self._cached_groups: list[dict[str, Any]] | None = None
        self._cached_changes: list[dict[str, Any]] = []
        self._loaded_state: dict[str, Any] | None = None
        self._is_load_pending = False
        self._step_sync = SchedulerStepSync()
        self._end_holder = ScheduleEndHolder()
        self._optimizer_rates = list(map(_get_rate, wrapped.groups))
        self._scheduler_rates: list[float | None] | None = None
        """The base rates when training began, which a scheduler's constructor may have set."""
        self._stepped_schedulers: list[Any] = []
        self._is_set_up = self._has_trained = self._has_loaded_rates = False
        schedulers = filter(self._is_own_scheduler, _find_referrers(wrapped.optimizers))
        for scheduler in sorted(schedulers, key=_format_state):
            self._add_scheduler(scheduler)
        self.observe_param_groups()

    def finish_set_up(self) -> None:
        """From now on, a read of the state means that the script has begun to train."""
        self._is_set_up = True

    def register_scheduler(self, scheduler: Any) -> None:
        if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
            raise TypeError(
                f"scheduler {type(scheduler).__name__} needs state_dict() and load_state_dict()"
            )
        self._registered_schedulers.append(scheduler)
        self._add_scheduler(scheduler)

    def observe_param_groups(self) -> None:
        """Call again when a group is added, or `load_state_dict` has replaced a list."""
        optimizers = self._wrapped.optimizers
        for optimizer in optimizers:
            optimizer.param_groups = self._observe_groups(optimizer.param_groups)
        groups = optimizers[0].param_groups if len(optimizers) == 1 else self._wrapped.groups
        self._wrapper.param_groups = self._observe_groups(groups)
        new_groups = groups[len(self._initial_hyperparameters) :]
        self._initial_hyperparameters += map(_get_hyperparameters, new_groups)

    def state_dict(self) -> dict[str, Any]:
        if self._is_set_up:
            self.begin_training()
        self.apply_loaded_state()
        scheduler_states = {
            key: _filter_data(scheduler.state_dict())
            for key, scheduler in self._get_root_schedulers().items()
        }
        return {  # Checkpoints store these keys.
            "groups": self._get_hyperparameter_changes(),
            "schedulers": scheduler_states,
            "leads": self._step_sync.step_offsets,
            "optimizer_rates": self._optimizer_rates,
            "scheduler_rates": self._scheduler_rates,
            "extra_steps": self._end_holder.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_state, self._is_load_pending = state, True
        self._step_sync = SchedulerStepSync(state["leads"])
        self._end_holder = ScheduleEndHolder(*state.get("extra_steps", ()))
        # A scheduler that is not constructed yet must see the groups' initial values.
        if state["schedulers"].keys() <= set(self._schedulers):
            self.apply_loaded_state()

    def apply_loaded_state(self) -> None:
        """Complete a load that was deferred until the script had constructed its schedulers."""
        if not (self._is_load_pending and self._loaded_state):
            return
        self._is_load_pending = False
        groups, state = self._wrapper.param_groups[:], self._loaded_state
        self._record_scheduler_rates()
        ratios = compute_rate_ratios(state, self._optimizer_rates, self._scheduler_rates)
        ratio_per_group = dict(zip(map(id, groups), ratios, strict=False))
        saved_states, schedulers = state["schedulers"], self._get_root_schedulers()
        for key in schedulers.keys() & saved_states.keys():
            own_groups = getattr(schedulers[key], "optimizer", self._wrapper).param_groups[:]
            own_ratios = [ratio_per_group.get(id(group), 1.0) for group in own_groups]
            schedulers[key].load_state_dict(adapt_scheduler_state(saved_states[key], own_ratios))
        # A scheduler that is newer than the saved state has set the rates itself.
        if schedulers.keys() <= saved_states.keys():
            for group, initial, saved_changes in zip(
                groups, self._initial_hyperparameters, state["groups"], strict=False
            ):
                changes = adapt_group_changes(
                    saved_changes, group, ratio_per_group.get(id(group), 1.0)
                )
                self._has_loaded_rates |= "lr" in changes
                for key, value in (initial | changes).items():
                    assign_hyperparameter(group, key, value)
        self._on_load()

    def begin_training(self) -> None:
        """A rate that the script has assigned by now, with no scheduler, counts as a constant."""
        if self._has_trained:
            return
        self._record_scheduler_rates()
        self._has_trained = True
        if not (self._schedulers or self._has_loaded_rates):
            groups = self._wrapper.param_groups[:]
            for group, initial in zip(groups, self._initial_hyperparameters, strict=False):
                if "lr" in initial:
                    initial["lr"] = unwrap_scalars(group["lr"])
            self._cached_groups = None

    def prepare_step(self, job: Job) -> None:
        self.begin_training()
        if self._loaded_state:
            self.replay_missed_steps(job.step)
            self._loaded_state = None
        # These references keep a scheduler in the final checkpoint if the script drops it first.
        self._stepped_schedulers.clear()
        if self._schedulers:
            self._stepped_schedulers += self._schedulers.values()
            in_batch_loop = job.batch is not None
            if in_batch_loop:
                self._end_holder.hold_finished_schedules(job, self._schedulers.values())
            self._step_sync.record_step(self._get_root_schedulers(), job.step, in_batch_loop)

    def replay_missed_steps(self, step: int) -> None:
        self.apply_loaded_state()
        self._step_sync.replay_missed_steps(self._get_root_schedulers(), step)

    def _observe_groups(self, groups: list[dict[str, Any]]) -> ObservedParamGroups:
        if not isinstance(groups, ObservedParamGroups):
            groups = ObservedParamGroups(groups)
            groups.observer = self._detect_scheduler
        return groups

    def _record_scheduler_rates(self) -> None:
        """Call before a load, or a first step, changes the rates that the script gave."""
        if self._scheduler_rates is None and self._schedulers and not self._has_trained:
            groups = self._wrapper.param_groups[:]
            rates = self._optimizer_rates if self._has_loaded_rates else map(_get_rate, groups)
            self._scheduler_rates = [
                _get_rate(group) if "initial_lr" in group else rate
                for group, rate in zip(groups, rates, strict=False)
            ]

    def _get_hyperparameter_changes(self) -> list[dict[str, Any]]:
        groups = self._wrapper.param_groups[:]
        if groups != self._cached_groups:
            changes = [
                {
                    key: value
                    for key, value in _get_hyperparameters(group).items()
                    if initial.get(key) != value
                }
                for group, initial in zip(groups, self._initial_hyperparameters, strict=False)
            ]
            # A tensor changes in place, which a comparison with a shallow copy would miss.
            is_cacheable = not any(map(_has_tensor_hyperparameter, groups))
            self._cached_groups = [dict(group) for group in groups] if is_cacheable else None
            self._cached_changes = _filter_data(changes)
        return self._cached_changes

    def _is_own_scheduler(self, candidate: Any) -> bool:
        """Other libraries' classes qualify if named `*Scheduler` and with `load_state_dict`."""
        cls = type(candidate)
        is_duck_typed = cls.__name__.endswith("Scheduler") and hasattr(cls, "load_state_dict")
        if not (is_duck_typed or issubclass(cls, LRScheduler)):
            return False
        optimizer = getattr(candidate, "optimizer", None)
        return any(optimizer is item for item in (self._wrapper, *self._wrapped.optimizers))

    def _detect_scheduler(self, candidate: Any) -> None:
        if self._is_own_scheduler(candidate):
            self._add_scheduler(candidate)

    def _add_scheduler(self, scheduler: Any) -> None:
        if scheduler not in self._schedulers.values():
            class_name = type(scheduler).__name__
            self._count_per_class[class_name] += 1
            self._schedulers[f"{class_name} {self._count_per_class[class_name]}"] = scheduler
            self._is_load_pending = True

    def _get_root_schedulers(self) -> dict[str, Any]:
        """Omit the children of SequentialLR and ChainedScheduler, which save and step them."""
        if not self._schedulers:
            return {}
        schedulers = dict(self._schedulers)
        child_ids = {
            id(child)
            for scheduler in schedulers.values()
            for child in getattr(scheduler, "_schedulers", ())
        }
        return {key: value for key, value in schedulers.items() if id(value) not in child_ids}


def _find_referrers(optimizers: list[torch.optim.Optimizer]) -> list[Any]:
    """An object references its attributes either directly or through its `__dict__`."""
    referrers = gc.get_referrers(*optimizers)
    instance_dicts = [
        referrer
        for referrer in referrers
        if type(referrer) is dict and any(referrer.get("optimizer") is item for item in optimizers)
    ]
    return referrers + (gc.get_referrers(*instance_dicts) if instance_dicts else [])


def _format_state(scheduler: Any) -> str:
    """A sort key that is the same in every process, unlike the garbage collector's order."""
    return repr(_filter_data(scheduler.state_dict()))


def _get_rate(group: dict[str, Any]) -> float | None:
    rate = unwrap_scalars(group.get("initial_lr", group.get("lr")))
    return float(rate) if isinstance(rate, Real) else None


def _get_hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: unwrap_scalars(value) for key, value in group.items() if key not in _PARAMETER_KEYS
    }


def _has_tensor_hyperparameter(group: dict[str, Any]) -> bool:
    beta_types = map(type, group.get("betas", ()))
    return isinstance(group.get("lr"), torch.Tensor) or torch.Tensor in beta_types


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_is_data, value))
    return isinstance(value, (*_DATA_TYPES, dict))


def _filter_data(value: Any) -> Any:
    """Drop functions and other objects from `value`: the script constructs those again."""
    if type(value) is dict:
        return {key: _filter_data(item) for key, item in value.items() if _is_data(item)}
    return [_filter_data(item) for item in value] if type(value) is list else value
