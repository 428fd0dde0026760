"""How an export stores a sparse table's rows: as float32, as float16, or as int8 with scales."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from psstrategy.checkpoint.tensor_file import Tensors

EXPORT_DTYPES = ("float32", "float16", "int8")

_MAX_QUANTIZED = 127


def encode_rows(values: np.ndarray, dtype: str) -> Tensors:
    """Return the stored fields of float32 rows. A value beyond float16's range becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "int8":
            return {"values": values.astype(dtype, copy=False)}
        scales = np.abs(values).max(axis=1) / np.float32(_MAX_QUANTIZED)
        quotients = values / np.where(scales > 0, scales, np.float32(1))[:, None]
        # A subnormal scale is imprecise.
        quantized = np.rint(quotients, out=quotients).clip(-_MAX_QUANTIZED, _MAX_QUANTIZED)
        # They are not named "values", so that no older reader takes them for weights.
        return {"quantized": quantized.astype(np.int8), "scales": scales}


def decode_rows(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """The float32 rows. Rows that are stored as float32 are not copied."""
    if "values" in fields:
        return fields["values"].astype(np.float32, copy=False)
    return fields["quantized"] * fields["scales"][..., None]


class EncodedRows:
    """A read-only float32 matrix of which only the indexed rows are decoded."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, fields: Tensors) -> None:
        self._fields = fields
        self.shape = max((tensor.shape for tensor in fields.values()), key=len)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        row_key, *column_keys = key if isinstance(key, tuple) else (key,)
        rows = decode_rows({name: tensor[row_key] for name, tensor in self._fields.items()})
        return rows[..., *column_keys]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
