"""A resume with another learning rate: the schedule keeps its position, and is scaled to it."""

from collections.abc import Sequence
from typing import Any

from psstrategy.errors import MismatchError
from psstrategy.torch.param_groups import unwrap_scalars

_SCALED_GROUP_KEYS = frozenset({"lr", "initial_lr"})
_SCALED_SCHEDULER_KEYS = frozenset({"base_lrs", "_last_lr", "base_values"})
# Rates that the script passes to a scheduler's constructor, and that no step changes.
_CONSTANT_GROUP_KEYS = frozenset({"max_lr", "min_lr"})
_CONSTANT_SCHEDULER_KEYS = frozenset({"max_lrs", "min_lrs", "eta_min"})


def compute_rate_ratios(
    state: dict[str, Any], optimizer_rates: Sequence[Any], scheduler_rates: Sequence[Any] | None
) -> list[float]:
    """Return each group's base rate over the one in `state`, a `SchedulerTracker`'s."""
    if not (state["schedulers"] or any(state["groups"])):
        return []
    saved_rates = (
        state["scheduler_rates"] if "scheduler_rates" in state else _infer_base_rates(state)
    )
    if scheduler_rates and saved_rates:
        pairs = zip(scheduler_rates, saved_rates, strict=False)
    else:
        pairs = zip(optimizer_rates, state.get("optimizer_rates", ()), strict=False)
    return [_compute_ratio(*pair) for pair in pairs]


def adapt_group_changes(
    changes: dict[str, Any], group: dict[str, Any], ratio: float
) -> dict[str, Any]:
    adapted = dict(changes)
    for key in changes.keys() & _SCALED_GROUP_KEYS if ratio != 1 else ():
        adapted[key] = changes[key] * ratio
    for key in changes.keys() & group.keys() & _CONSTANT_GROUP_KEYS:
        adapted[key] = unwrap_scalars(group[key])
    return adapted


def adapt_scheduler_state(state: Any, ratios: Sequence[float]) -> Any:
    """`ratios` has one for each of the scheduler's groups."""
    if not isinstance(state, dict):
        return state
    adapted = {key: value for key, value in state.items() if key not in _CONSTANT_SCHEDULER_KEYS}
    for key in adapted.keys() & _SCALED_SCHEDULER_KEYS:
        if any(ratio != 1 for ratio in ratios) and len(adapted[key]) == len(ratios):
            adapted[key] = [rate * ratio for rate, ratio in zip(adapted[key], ratios, strict=True)]
    if "_schedulers" in adapted:
        children = adapted["_schedulers"]
        adapted["_schedulers"] = [adapt_scheduler_state(child, ratios) for child in children]
    return adapted


def _infer_base_rates(state: dict[str, Any]) -> list[Any]:
    """Earlier releases saved the base rates only as a scheduler's."""
    for scheduler_state in state["schedulers"].values():
        for child_state in scheduler_state.get("_schedulers", [scheduler_state]):
            if "base_lrs" in child_state:
                return list(unwrap_scalars(child_state["base_lrs"]))
    return []


def _compute_ratio(rate: Any, saved_rate: Any) -> float:
    if rate == saved_rate or rate is None or saved_rate is None:
        return 1.0
    if not saved_rate:
        raise MismatchError(
            f"the learning rate is {rate}, but the checkpoint's schedule began at {saved_rate} and "
            "cannot be scaled to it: resume with that rate, or start a new job with --init-from"
        )
    return rate / saved_rate
