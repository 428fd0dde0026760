"""Membership in parameter groups of the embeddings that have an optimizer of their own.

`GradScaler` reaches gradients only through the parameter groups, so such an embedding must be in
one even though it ignores the group's hyperparameters.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from psstrategy.torch.embedding.table_module import TableModule
from psstrategy.torch.embedding.weight import TableWeight


def group_self_optimized_weights(model: torch.nn.Module, groups: list[dict[str, Any]]) -> None:
    """Append to the first group the weights that have their own optimizer and are in no group."""
    grouped_tensors = {tensor for group in groups for tensor in group["params"]}
    for path, module in model.named_modules():
        if isinstance(module, TableModule) and module.optimizer:
            if module.weight in grouped_tensors:
                continue
            grouped_tensors.add(module.weight)
            module.weight.is_grouped_implicitly = True
            groups[0]["params"].append(module.weight)
            if "param_names" in groups[0]:
                groups[0]["param_names"].append(f"{path}.weight".removeprefix("."))


@contextlib.contextmanager
def ungroup_self_optimized_weights(
    model: torch.nn.Module, groups: list[dict[str, Any]]
) -> Iterator[None]:
    """Undo `group_self_optimized_weights` within the block, so that a new group may have them."""
    tensors = groups[0]["params"]
    while tensors and isinstance(tensors[-1], TableWeight) and tensors[-1].is_grouped_implicitly:
        tensors.pop().is_grouped_implicitly = False
        if "param_names" in groups[0]:
            groups[0]["param_names"].pop()
    try:
        yield
    finally:
        group_self_optimized_weights(model, groups)
