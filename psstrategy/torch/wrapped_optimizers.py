"""The torch optimizers of one `DistributedOptimizer`, and where each runs."""

from collections.abc import Iterator
from typing import Any

import torch

from psstrategy import optim
from psstrategy.torch.embedding import TableModule, TableWeight
from psstrategy.torch.param_groups import (
    ParamGroupAdapter,
    get_hyperparameter_names,
    get_server_optimizer_class,
    reject_existing_state,
)


class WrappedOptimizers:
    """`groups` has the parameter groups of all optimizers, in order of registration."""

    def __init__(self, optimizers: Any, model: torch.nn.Module) -> None:
        self._model = model
        self.optimizers: list[torch.optim.Optimizer] = []
        self._server_classes: list[type[optim.Optimizer] | None] = []
        self._group_indices: list[tuple[int, int]] = []
        for optimizer in optimizers if isinstance(optimizers, list | tuple) else [optimizers]:
            self._add_optimizer(optimizer)
        if not self.optimizers:
            raise ValueError("the list of optimizers is empty")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [self.optimizers[owner].param_groups[index] for owner, index in self._group_indices]

    @property
    def has_new_groups(self) -> bool:
        """Whether a group was added to an optimizer since `iter_new_groups` ended."""
        return sum([len(item.param_groups) for item in self.optimizers]) != len(self._group_indices)

    def list_local_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return those that run on the worker."""
        pairs = zip(self.optimizers, self._server_classes, strict=True)
        return [optimizer for optimizer, server_class in pairs if server_class is None]

    def iter_new_groups(self) -> Iterator[tuple[dict[str, Any], ParamGroupAdapter | None]]:
        """Yield each new group with its adapter. It is registered when the iteration continues."""
        for owner, optimizer in enumerate(self.optimizers):
            for index, group in enumerate(optimizer.param_groups[:]):
                if (owner, index) not in self._group_indices:
                    self._validate_parameters(group, owner)
                    yield group, self._make_adapter(group, owner)
                    self._group_indices.append((owner, index))

    def make_adapters(self) -> list[ParamGroupAdapter | None]:
        """Return one for each of `groups`, or None where its optimizer runs on the worker."""
        pairs = zip(self.groups, self._group_indices, strict=True)
        return [self._make_adapter(group, owner) for group, (owner, _) in pairs]

    def _add_optimizer(self, optimizer: Any) -> None:
        server_class: type[optim.Optimizer] | None
        if isinstance(optimizer, optim.Optimizer):
            server_class = type(optimizer)
            names = get_hyperparameter_names(server_class)
            defaults = {name: getattr(optimizer, name) for name in names}
            optimizer = torch.optim.Optimizer(self._model.parameters(), defaults)
        elif isinstance(optimizer, torch.optim.Optimizer):
            server_class = get_server_optimizer_class(optimizer)
        else:
            raise TypeError(
                "the optimizer must be a torch.optim.Optimizer, a list of them, or an optimizer of "
                f"psstrategy.optim, not {type(optimizer).__name__}"
            )
        if server_class:
            reject_existing_state(optimizer.state)
            optimizer.state.clear()
            optimizer.register_load_state_dict_pre_hook(
                lambda _, state_dict: reject_existing_state(state_dict["state"])
            )
        self.optimizers.append(optimizer)
        self._server_classes.append(server_class)

    def _make_adapter(self, group: dict[str, Any], owner: int) -> ParamGroupAdapter | None:
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported: a step has no autograd graph")
        if (server_class := self._server_classes[owner]) is None:
            return None
        return ParamGroupAdapter(server_class, group, self.optimizers[owner].defaults)

    def _validate_parameters(self, group: dict[str, Any], owner: int) -> None:
        name_per_tensor = {tensor: name for name, tensor in self._model.named_parameters()}
        grouped_tensors = {tensor for other in self.groups for tensor in other["params"]}
        self_optimized_weights = {
            module.weight
            for module in self._model.modules()
            if isinstance(module, TableModule) and module.optimizer
        }
        for tensor in group["params"]:
            if (name := name_per_tensor.get(tensor)) is None:
                raise ValueError(
                    f"the optimizer has a tensor of shape {tuple(tensor.shape)} that is not a "
                    "parameter of model: pass a module that contains all parameters, such as a "
                    "torch.nn.ModuleList"
                )
            if tensor in self_optimized_weights:
                continue
            if tensor in grouped_tensors:
                raise ValueError(f"parameter {name!r} is in more than one optimizer")
            is_trained_table = isinstance(tensor, TableWeight) and tensor.requires_grad
            if is_trained_table and self._server_classes[owner] is None:
                raise make_row_optimizer_error(name, type(self.optimizers[owner]).__name__)


def make_row_optimizer_error(name: str, class_name: str) -> ValueError:
    return ValueError(
        f"{name!r} has its rows on the servers, which cannot run {class_name}: give the Embedding "
        "its own optimizer, as in optimizer=psstrategy.optim.Adagrad(), or pass a list of "
        "optimizers in which SGD, Adagrad, Adam, AdamW or SparseAdam has this weight"
    )
