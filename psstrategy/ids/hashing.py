"""The hash of strings, bytes and integers to ids. Users' checkpoints depend on its values."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from psstrategy import kernels
from psstrategy.ids.containers import encode_values
from psstrategy.ids.encoder import RaggedIds
from psstrategy.ids.integers import convert_integers

_INTEGER_SEED = 0xD6E8FEB86659FD93 - 2**64
_NULL_ID = 0xA0761D6478BD642F - 2**64


def hash_ids(values: Any, column: str | Sequence[str] | None = None) -> Any:
    """Return an int64 id for each string, bytes object or integer in `values`, in the same shape.

    The result is the same in every process, on every platform, in every release and for every
    container: lists, NumPy, pandas, Arrow, polars or torch. An Arrow or polars list column gives
    `RaggedIds(values, offsets)`, the arguments of `EmbeddingBag`.

    `column` separates equal values of different columns: one name, or one for each index of the
    last axis. A string equals its UTF-8 bytes, and 7 equals 7.0 but not "7". All kinds of null,
    NaN included, share one id per column.

    >>> hash_ids([["ios", "de"], ["web", "fr"]], column=["device", "country"]).shape
    (2, 2)
    """
    ids = encode_values(values, _ENCODER)
    if column is None:
        return ids
    if not isinstance(ids, RaggedIds):
        return _mix_column_keys(ids, column)
    if not isinstance(column, str | bytes):
        raise TypeError(f"column must be one name for a list column, not {column!r}")
    return RaggedIds(_mix_column_keys(ids.values, column), ids.offsets)


def _mix_column_keys(ids: np.ndarray, column: Any) -> np.ndarray:
    names = [column] if isinstance(column, str | bytes) else column
    if not isinstance(names, Sequence) and np.ndim(names) != 1:
        raise TypeError(f"column must be a name or a sequence of names, not {column!r}")
    if names is column and ids.shape[-1:] != (len(names),):
        raise ValueError(
            f"column has {len(names)} names, but values has shape {ids.shape}; "
            "pass one name, or one for each index of the last axis"
        )
    keys = np.array([_hash_column_name(name) for name in names], np.int64)
    return _mix_words((np.atleast_1d(ids) ^ keys).ravel()).reshape(ids.shape)


def _hash_column_name(name: Any) -> int:
    text = name if isinstance(name, bytes) else str(name).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def _mix_words(words: np.ndarray) -> np.ndarray:
    kernels.mix_key_words(words)
    return words


class _HashEncoder:
    def encode_numbers(self, numbers: np.ndarray) -> np.ndarray:
        if numbers.dtype.kind == "f":
            return self.encode_floats(numbers, float(np.finfo(numbers.dtype).eps))
        if numbers.dtype.kind not in "iub":
            raise self.make_type_error(numbers.dtype)
        return _mix_words(numbers.astype(np.int64, copy=False) + _INTEGER_SEED)

    def encode_floats(self, numbers: np.ndarray, epsilon: float) -> np.ndarray:
        """Readers convert an integer column with nulls to floats, which must keep its ids."""
        is_null = np.isnan(numbers)
        numbers = np.where(is_null, 0, numbers)
        max_exact_integer = min(2 / epsilon, 2.0**63)
        is_inexact = (numbers != np.floor(numbers)) | (np.abs(numbers) > max_exact_integer)
        if is_inexact.any():
            raise ValueError(
                "hash_ids accepts floats only if they are whole numbers up to "
                f"{max_exact_integer:,.0f}, the limit of their dtype, not "
                f"{float(numbers[is_inexact][0])}; put measurements into buckets, and read long "
                "ids as integers or strings"
            )
        return np.where(is_null, _NULL_ID, self.encode_numbers(numbers.astype(np.int64)))

    def encode_byte_strings(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        ids = np.empty(len(offsets) - 1, np.int64)
        kernels.hash_byte_strings(data, offsets.astype(np.int64, copy=False), ids)
        return ids

    def encode_objects(self, items: list[Any]) -> np.ndarray:
        item = items[0]
        if isinstance(item, str):
            if (text := "".join(items)).isascii():
                return self._encode_joined_strings(text.encode(), items)
            items = [string.encode(errors="surrogatepass") for string in items]
        if isinstance(item, str | bytes):
            return self._encode_joined_strings(b"".join(items), items)
        if isinstance(item, np.number | np.bool_ | float):
            return self.encode_numbers(np.array(items))
        if isinstance(item, int):
            return self.encode_numbers(convert_integers(items))
        if item is None or type(item).__name__ == "NAType":
            return np.full(len(items), _NULL_ID)
        if isinstance(item, list | tuple | np.ndarray):
            raise TypeError(
                f"values must have a regular shape, but one is a {type(item).__name__}; for a "
                "column of lists, pass pyarrow.array(values)"
            )
        raise self.make_type_error(f"{type(item).__name__} ({item!r})")

    def get_null_id(self) -> int:
        return _NULL_ID

    def make_type_error(self, type_name: object) -> TypeError:
        return TypeError(f"hash_ids accepts strings, bytes and integers, not {type_name}")

    def _encode_joined_strings(self, data: bytes, items: list[Any]) -> np.ndarray:
        offsets = np.zeros(len(items) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=offsets[1:])
        return self.encode_byte_strings(np.frombuffer(data, np.uint8), offsets)


_ENCODER = _HashEncoder()
