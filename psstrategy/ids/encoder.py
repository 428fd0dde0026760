"""The interface between the code that reads containers and the code that computes ids."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class RaggedIds(NamedTuple):
    """The ids of a list column, as `EmbeddingBag` takes them. Row `i` starts at `offsets[i]`."""

    values: np.ndarray
    offsets: np.ndarray


class IdEncoder(Protocol):
    """Each method maps flat, non-empty input to one int64 id per value, or raises."""

    def encode_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """`numbers` is a NumPy array of any dtype that holds neither strings nor objects."""

    def encode_floats(self, numbers: np.ndarray, epsilon: float) -> np.ndarray:
        """`epsilon` is the machine epsilon of the caller's dtype, which NumPy may lack."""

    def encode_byte_strings(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """String `i` is `data[offsets[i] : offsets[i + 1]]`, and `data` is uint8."""

    def encode_objects(self, items: list[Any]) -> np.ndarray:
        """`items` are Python objects of one type."""

    def get_null_id(self) -> int: ...

    def make_type_error(self, type_name: object) -> TypeError: ...


def insert_null_ids(ids: np.ndarray, is_valid: np.ndarray, encoder: IdEncoder) -> np.ndarray:
    """Expand `ids`, one entry per true element of `is_valid`, with the null id at the others."""
    if len(ids) == is_valid.size:
        return ids.reshape(is_valid.shape + ids.shape[1:])
    expanded = np.full(is_valid.shape + ids.shape[1:], encoder.get_null_id(), np.int64)
    expanded[is_valid] = ids
    return expanded


def decode_dictionary(
    indices: np.ndarray,
    entry_count: int,
    encode_entries: Callable[[np.ndarray], np.ndarray | RaggedIds],
) -> np.ndarray:
    """Return the id of each of `indices` into a dictionary. `encode_entries` takes a boolean mask.

    Only entries in use are encoded: a batch may use few, and the others may be invalid.
    """
    indices = indices.astype(np.intp, copy=False)
    is_used = np.zeros(entry_count, bool)
    is_used[indices] = True
    entry_ids = np.empty(entry_count, np.int64)
    entry_ids[is_used] = require_flat_ids(encode_entries(is_used), "the dictionary")
    return entry_ids[indices]


def require_flat_ids(ids: np.ndarray | RaggedIds, description: str) -> np.ndarray:
    if isinstance(ids, RaggedIds) or ids.ndim != 1:
        raise TypeError(
            f"{description} has a nested type, but only a column that is passed alone may "
            "contain lists, and only of scalars"
        )
    return ids


def stack_columns(
    columns: Sequence[np.ndarray | RaggedIds], names: Sequence[Any], row_count: int
) -> np.ndarray:
    """Return the ids of a table's columns as one matrix."""
    ids = np.empty((row_count, len(columns)), np.int64)
    for index, (name, column) in enumerate(zip(names, columns, strict=True)):
        ids[:, index] = require_flat_ids(column, f"column {name!r}")
    return ids
