"""Detects NaN and infinite values in weights and optimizer state."""

from collections.abc import Iterable

import numpy as np

from psstrategy.errors import CheckpointError

_MAX_LISTED_TABLE_COUNT = 10


class NonFiniteCheckpointError(CheckpointError):
    """A checkpoint was not published, because a table has a NaN or infinite value."""


def has_non_finite_value(tensors: Iterable[np.ndarray]) -> bool:
    return not all(np.isfinite(tensor).all() for tensor in tensors if tensor.dtype.kind == "f")


def describe_non_finite_tables(table_names: Iterable[str]) -> str:
    names = sorted(table_names)
    listed_names = ", ".join(map(repr, names[:_MAX_LISTED_TABLE_COUNT]))
    if len(names) > _MAX_LISTED_TABLE_COUNT:
        listed_names += f" and {len(names) - _MAX_LISTED_TABLE_COUNT} more"
    return f"NaN or infinite values in {'table' if len(names) == 1 else 'tables'} {listed_names}"
