"""Translation of a torch optimizer's parameter groups to optimizers that the servers run."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from psstrategy import optim
from psstrategy.torch.embedding import TableWeight

_SERVER_OPTIMIZER_CLASSES: dict[type, type[optim.Optimizer]] = {
    torch.optim.SGD: optim.SGD,
    torch.optim.Adagrad: optim.Adagrad,
    torch.optim.Adam: optim.Adam,
    torch.optim.AdamW: optim.AdamW,
}


def get_server_optimizer_class(optimizer: torch.optim.Optimizer) -> type[optim.Optimizer] | None:
    """Return None if the servers cannot run `optimizer`, which includes every subclass."""
    if type(optimizer) is torch.optim.SparseAdam:  # Adam is that only on a sparse table.
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        return optim.Adam if all(isinstance(tensor, TableWeight) for tensor in tensors) else None
    return _SERVER_OPTIMIZER_CLASSES.get(type(optimizer))


def get_hyperparameter_names(optimizer_class: type[optim.Optimizer]) -> list[str]:
    return list(inspect.signature(optimizer_class).parameters)


def reject_existing_state(optimizer_state: Mapping[Any, Mapping[str, Any]]) -> None:
    for parameter_state in optimizer_state.values():
        if parameter_state.get("step", 0) or parameter_state.get("momentum_buffer") is not None:
            raise ValueError(
                f"the optimizer has state from earlier steps ({', '.join(parameter_state)}), which "
                "cannot be transferred to the servers: use a new optimizer, or resume from a "
                "checkpoint directory"
            )


def unwrap_scalars(value: Any) -> Any:
    """Replace scalar tensors by numbers: schedulers modify a tensor `lr` or `betas` in place."""
    if isinstance(value, tuple | list):
        return tuple(unwrap_scalars(item) for item in value)
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def assign_hyperparameter(group: dict[str, Any], key: str, value: Any) -> None:
    """A tensor is filled, since a fused or compiled step may hold it."""
    if isinstance(group.get(key), torch.Tensor) and isinstance(value, float):
        group[key].fill_(value)
    else:
        group[key] = value


class ParamGroupAdapter:
    """Keeps the hyperparameters of `optimizer` equal to those of one parameter group."""

    def __init__(
        self,
        optimizer_class: type[optim.Optimizer],
        group: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        self._hyperparameters = {
            name: unwrap_scalars(group[name])
            for name in get_hyperparameter_names(optimizer_class)
            if name in group
        }
        # PyTorch reads this value from the optimizer's defaults and ignores the group's.
        name = "initial_accumulator_value"
        has_accumulator = self._hyperparameters.pop(name, None) is not None
        constants = {name: defaults[name]} if has_accumulator else {}
        self.optimizer = optimizer_class(**self._hyperparameters, **constants)

    def update_hyperparameters(self, group: Mapping[str, Any]) -> None:
        for name, previous in self._hyperparameters.items():
            if group[name] is previous or (value := unwrap_scalars(group[name])) == previous:
                continue
            if name == "momentum" and not (value and previous):
                raise ValueError(
                    f"SGD's momentum changed from {previous} to {value}, but the servers cannot "
                    "add or remove a momentum buffer: keep momentum above 0 from the start, or "
                    "pass cycle_momentum=False to the scheduler"
                )
            setattr(self.optimizer, name, value)
            self._hyperparameters[name] = value
