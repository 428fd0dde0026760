"""An embedding's entries in a `state_dict`.

A bounded table has PyTorch's one entry: `weight`, the matrix of all rows. Any other table has:

- `ids`: int64, ascending;
- `rows`: the stored rows, in the order of `ids`;
- `weight`: a header with the initializer and a checksum of `ids`, as JSON in a uint8 tensor. Code
  that takes `weight` for a matrix then fails, and does not assign rows to the wrong ids.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from psstrategy.tables import Initializer
from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.memory import require_row_memory
from psstrategy.torch.embedding.operations.assignment import copy_rows
from psstrategy.torch.embedding.row_sources import LocalRows
from psstrategy.torch.embedding.row_view import RowView
from psstrategy.torch.embedding.weight import TableWeight

ENTRY_NAMES = ("weight", "ids", "rows")
_FORMAT_VERSION = 1
_HEADER_SHAPE = (1, 1, 384)


def create_entries(weight: TableWeight) -> dict[str, torch.Tensor]:
    """The tensors are on the CPU, so that a large table does not exhaust a device's memory."""
    table = weight.table
    if table.num_embeddings is not None:
        with require_row_memory(table.num_embeddings, table.dim):
            matrix = table.take_snapshot().read_rows(np.arange(table.num_embeddings))
        return {"weight": RowView.create(torch.from_numpy(matrix).to(weight.dtype), None)}
    snapshot = table.take_snapshot()
    with require_row_memory(len(snapshot.ids) // 2, table.dim):
        order = snapshot.ids.argsort()
        ids, values = snapshot.ids[order], np.asarray(snapshot.values).take(order, axis=0)
    header = {
        "version": _FORMAT_VERSION,
        "initializer": snapshot.initial_rows.to_initializer().to_record(),
        "ids_crc32": zlib.crc32(ids.data),
    }
    header_bytes = bytearray(json.dumps(header).ljust(_HEADER_SHAPE[-1]).encode())
    entries = {
        "weight": torch.frombuffer(header_bytes, dtype=torch.uint8).view(_HEADER_SHAPE).clone(),
        "ids": torch.from_numpy(ids),
        "rows": torch.from_numpy(values).to(weight.dtype),
    }
    views: dict[str, Any] = {name: RowView.create(tensor, None) for name, tensor in entries.items()}
    # A stream has no key before wrapping. This lets a module that loads the header share it.
    views["weight"].stream = snapshot.initial_rows.stream
    return views


def load_entries(weight: TableWeight, entries: Mapping[str, Any], assign: bool) -> None:
    """Replace all rows. Raises ValueError, RuntimeError or IndexError before any change."""
    for name, entry in entries.items():
        if not isinstance(entry, torch.Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(entry).__name__}")
    values = entries.get("weight")
    if values is None or values.dim() == len(_HEADER_SHAPE):
        weight.table.replace_source(_decode_rows(weight, entries))
        values = entries["rows"]
    elif type(values) is torch.Tensor and values.shape == (0, weight.table.dim):
        raise ValueError(
            "it has no rows, because psstrategy 0.1.0 saved it: restore the job's checkpoint or "
            "export, or delete this entry and pass strict=False"
        )
    else:
        copy_rows(weight, values)
    if assign:
        device = values.device if weight.is_meta else weight.device
        weight.prototype = torch.empty(0, weight.table.dim, dtype=values.dtype, device=device)


def _decode_rows(weight: TableWeight, entries: Mapping[str, torch.Tensor]) -> LocalRows:
    table = weight.table
    if missing_names := [name for name in ENTRY_NAMES if name not in entries]:
        raise ValueError(f"its entries {missing_names} are missing")
    initializer, ids_checksum = _decode_header(entries["weight"])
    ids, values = entries["ids"].cpu().contiguous(), entries["rows"]
    if ids.dtype != torch.int64 or zlib.crc32(ids.numpy().data) != ids_checksum:
        raise ValueError(
            "its ids were converted, modified or taken from another state_dict: keep the entries "
            f"{ENTRY_NAMES} together, and set other rows with from_pretrained(values, ids)"
        )
    if values.shape != (len(ids), table.dim):
        raise ValueError(
            f"size mismatch: rows has shape {tuple(values.shape)}, not {(len(ids), table.dim)}"
        )
    stream = getattr(entries["weight"], "stream", table.initial_rows.stream)
    initial_rows = InitialRows.from_initializer(table.dim, initializer, stream)
    values_array = np.array(to_float32_array(values), order="C")
    return LocalRows(table.validate_ids(ids.numpy().copy()), values_array, initial_rows)


def _decode_header(tensor: torch.Tensor) -> tuple[Initializer, int]:
    try:
        header = json.loads(bytes(tensor.to(torch.uint8).flatten().tolist()))
        version = header["version"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            "its header was modified: apply arithmetic only to floating-point entries, or average "
            "models with torch.optim.swa_utils.AveragedModel"
        ) from None
    if version != _FORMAT_VERSION:
        raise ValueError(f"it has format version {version}: upgrade psstrategy")
    return Initializer.from_record(header["initializer"]), header["ids_crc32"]
