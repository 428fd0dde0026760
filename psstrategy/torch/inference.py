"""Loading of an exported checkpoint into a model, for inference without a server."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from psstrategy.errors import MismatchError
from psstrategy.tables import SparseSpec
from psstrategy.torch.arrays import to_exact_array
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.row_sources import LocalRows
from psstrategy.torch.model_tensors import ModelTensors

if TYPE_CHECKING:
    from psstrategy.checkpoint import ExportedModel

Model = TypeVar("Model", bound=torch.nn.Module)


class _ExportedRows(LocalRows):
    """Look-ups read the mapped file. Narrow rows are decoded all at once only for other uses."""

    def __init__(self, export: "ExportedModel", name: str) -> None:
        spec = export.sparse_specs[name]
        self.initial_rows = InitialRows.from_initializer(spec.dim, spec.resolve_initializer())
        self.ids, self._export, self._name = export.sparse[name][0], export, name

    @functools.cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self._export.sparse[self._name][1])

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self._export.lookup(self._name, ids)


def load_export(
    model: Model, path: str | os.PathLike[str], *, prefix: str = "", strict: bool = True
) -> Model:
    """Load a file of `psstrategy checkpoint export` into `model`, and return it in eval mode.

    A model that differs from the export raises `MismatchError` and is not modified. With
    `strict=False`, tables that the model lacks are ignored. `prefix` is the one that was passed to
    `DistributedOptimizer`. Wrapping the model afterwards continues training from these values.
    """
    from psstrategy import checkpoint

    tensors, export = ModelTensors(model, prefix), checkpoint.load_export(path)
    for name in tensors.embeddings.keys() & export.sparse.keys():
        ids = export.sparse[name][0]
        try:
            tensors.embeddings[name].weight.table.validate_ids(np.concatenate([ids[:1], ids[-1:]]))
        except IndexError as error:
            raise MismatchError(f"{name!r} in {path}: {error}") from None
    load_dense_tables(tensors, export.dense, export.sparse_specs, str(path), prefix, strict)
    for name, embedding in tensors.embeddings.items():
        embedding.load_rows(_ExportedRows(export, name))
    return model.eval()


def load_dense_tables(
    tensors: ModelTensors,
    dense_tables: Mapping[str, np.ndarray],
    sparse_specs: Mapping[str, SparseSpec],
    source_name: str,
    prefix: str,
    strict: bool,
) -> None:
    """Check that all of the model's tables match the source's, then copy the dense ones."""
    buffers = {name: buffer for name, buffer in tensors.buffers.items() if name in dense_tables}
    source_shapes = {name: f"shape {values.shape}" for name, values in dense_tables.items()}
    source_shapes |= {name: f"dim {spec.dim}" for name, spec in sparse_specs.items()}
    model_shapes = {}
    for name, parameter in tensors.parameters.items():
        model_shapes[name] = f"shape {tuple(parameter.shape)}"
    for name, embedding in tensors.embeddings.items():
        model_shapes[name] = f"dim {embedding.embedding_dim}"
    for name, buffer in tensors.buffers.items():
        if name in buffers or buffer.is_exact_in_float32():
            model_shapes[name] = f"shape {to_exact_array(buffer.tensor).shape}"
    for name, shape in model_shapes.items():
        if name not in source_shapes:
            source_names = ", ".join(list(source_shapes)[:20])
            raise MismatchError(f"{source_name} has no {name!r}; it has {source_names}")
        if source_shapes[name] != shape:
            raise MismatchError(
                f"{name!r} has {shape} in the model but {source_shapes[name]} in {source_name}"
            )
    for name in source_shapes if strict else ():
        if name not in model_shapes and (not prefix or name.startswith(f"{prefix}.")):
            raise MismatchError(
                f"{source_name} has {name!r}, which this model lacks; strict=False ignores it"
            )
    for name, parameter in tensors.parameters.items():
        parameter.detach().copy_(torch.from_numpy(np.require(dense_tables[name], None, "W")))
    for name, buffer in buffers.items():
        buffer.assign_values(np.require(dense_tables[name], None, "W"))
