"""The two forms of an embedding's constructor, and the arguments of `from_pretrained`."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from psstrategy.ids import as_ids
from psstrategy.torch.arrays import to_float32_array

_UNBOUNDED_POSITIONAL_NAMES = ("embedding_dim", "optimizer", "init_std", "seed")


def name_arguments(
    class_name: str, args: tuple, kwargs: dict[str, Any], pytorch_names: Sequence[str]
) -> dict[str, Any]:
    """Return all arguments as keywords. `pytorch_names` is the order of PyTorch's constructor."""
    keywords = dict(kwargs)
    if "dim" in keywords and "embedding_dim" not in keywords:
        keywords["embedding_dim"] = keywords.pop("dim")
    if len(args) > 1:
        is_pytorch_form = isinstance(args[1], numbers.Number | torch.Tensor)
    else:
        is_pytorch_form = "embedding_dim" in kwargs
    names = pytorch_names if is_pytorch_form else _UNBOUNDED_POSITIONAL_NAMES
    if len(args) > len(names):
        raise TypeError(f"{class_name} takes {len(names)} positional arguments, not {len(args)}")
    for name, value in zip(names, args, strict=False):
        if name in keywords:
            raise TypeError(f"{class_name} got multiple values for {name}")
        keywords[name] = value
    if "embedding_dim" not in keywords:
        raise TypeError(f"call {class_name}(dim) or {class_name}(num_embeddings, embedding_dim)")
    return keywords


def convert_pretrained_rows(values: Any, raw_ids: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return validated ids and rows. They are copies, except of a read-only memory map."""
    if isinstance(values, torch.Tensor):
        values = np.array(to_float32_array(values), order="C")
    elif isinstance(values, np.memmap) and values.mode == "r":
        values = np.ascontiguousarray(values, np.float32)
    else:
        values = np.array(values, np.float32, order="C")
    if values.ndim != 2:
        raise ValueError(f"from_pretrained: values must be a matrix, not of shape {values.shape}")
    if values.size and not np.isfinite([values.min(), values.max()]).all():
        raise ValueError("from_pretrained: values has a NaN or infinite element")
    if raw_ids is None:
        return np.arange(len(values)), values
    ids = as_ids(raw_ids).copy()
    if ids.shape != values.shape[:1]:
        raise ValueError(
            f"from_pretrained: ids has shape {ids.shape}, but values has {len(values)} rows"
        )
    sorted_ids = np.sort(ids)
    if len(repeated_ids := sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]]):
        raise ValueError(f"from_pretrained: id {repeated_ids[0]} occurs more than once in ids")
    return ids, values
