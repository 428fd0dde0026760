"""Conversion of tensors of any device and dtype to the NumPy arrays that a job takes."""

from typing import Any

import numpy as np
import torch

from psstrategy.ids import as_ids

_NUMPY_FLOAT_DTYPES = (torch.float16, torch.float32, torch.float64)


def to_float32_array(tensor: torch.Tensor) -> np.ndarray:
    """Convert `tensor`. The result shares its memory if it is dense float32 on the CPU."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.dtype is not torch.float32:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def to_exact_array(tensor: torch.Tensor) -> np.ndarray:
    """Convert without rounding. Dtypes that NumPy lacks become float32, and complex ones pairs."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOAT_DTYPES:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def copy_ids(raw_ids: Any) -> np.ndarray:
    """Copy `raw_ids` as int64, since a script may overwrite its tensor before the push."""
    return as_ids(raw_ids).copy()
