"""Ids that are passed to a table, which must be integers already."""

from typing import Any, NoReturn

import numpy as np

from psstrategy.ids.containers import encode_values
from psstrategy.ids.encoder import RaggedIds


def as_ids(ids: Any, table_name: str | None = None) -> np.ndarray:
    """Return `ids` as an int64 array of the same shape. Ids from 2**63 up keep their bits.

    An error's message starts with `table_name`, if there is one.
    """
    if type(ids) is np.ndarray and ids.dtype == np.int64:
        return ids
    try:
        return _convert_ids(ids)
    except (TypeError, ValueError) as error:
        if table_name is not None:
            error.args = (f"table {table_name!r}: {error}",)
        raise


def _convert_ids(ids: Any) -> np.ndarray:
    encoded = encode_values(ids, _ENCODER)
    if isinstance(encoded, RaggedIds):
        raise TypeError(
            "ids must have a regular shape, but this is a list column: pass its flattened values "
            "and their offsets, as psstrategy.hash_ids returns them"
        )
    return encoded


def convert_integers(items: list[Any]) -> np.ndarray:
    """Return Python or NumPy integers as int64. Those from 2**63 up keep their bits."""
    try:
        return np.array(items, np.int64)
    except OverflowError:
        numbers = [int(item) for item in items]
    for number in min(numbers), max(numbers):
        if not -(2**63) <= number < 2**64:
            raise ValueError(
                f"the id {number} does not fit in 64 bits; pass it to hash_ids as a string"
            )
    return np.array([number % 2**64 for number in numbers], np.uint64).view(np.int64)


class _IntegerEncoder:
    def encode_numbers(self, numbers: np.ndarray) -> np.ndarray:
        if numbers.dtype.kind not in "iu":
            raise self.make_type_error(numbers.dtype)
        return numbers.astype(np.int64, copy=False)

    def encode_floats(self, numbers: np.ndarray, epsilon: float) -> NoReturn:
        raise self.make_type_error("floats")

    def encode_byte_strings(self, data: np.ndarray, offsets: np.ndarray) -> NoReturn:
        raise self.make_type_error("strings")

    def encode_objects(self, items: list[Any]) -> np.ndarray:
        item = items[0]
        if isinstance(item, bool | np.timedelta64) or not isinstance(item, int | np.integer):
            raise self.make_type_error(f"{type(item).__name__} ({item!r})")
        return convert_integers(items)

    def get_null_id(self) -> NoReturn:
        raise self.make_type_error("nulls")

    def make_type_error(self, type_name: object) -> TypeError:
        return TypeError(
            f"ids must be integers, not {type_name}; convert strings, nulls and other keys to ids "
            "with psstrategy.hash_ids"
        )


_ENCODER = _IntegerEncoder()
