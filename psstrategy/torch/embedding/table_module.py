"""What `Embedding` and `EmbeddingBag` share: construction, the weight, and the state dict."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from psstrategy.optim import SGD, Optimizer
from psstrategy.tables import Initializer, SparseSpec
from psstrategy.tables.spec import DEFAULT_INIT_STD
from psstrategy.torch.embedding import state_dict as state_dict_format
from psstrategy.torch.embedding.arguments import convert_pretrained_rows
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.lookups import reject_max_norm
from psstrategy.torch.embedding.operations.assignment import copy_rows
from psstrategy.torch.embedding.operations.indexing import resolve_padding_idx
from psstrategy.torch.embedding.row_sources import LocalRows
from psstrategy.torch.embedding.weight import TableWeight
from psstrategy.validation import validate_integer

_REPARAMETRIZATION_MESSAGE = (
    "an Embedding's weight cannot be removed, parametrized or pruned, since that computes all "
    "rows in each step: transform the Embedding's output instead, or use nn.Embedding"
)


class TableModule(torch.nn.Module):
    """Must precede `nn.Embedding` or `nn.EmbeddingBag` among a subclass's bases."""

    weight: TableWeight

    def __init__(
        self,
        *,
        embedding_dim: int,
        num_embeddings: int | None = None,
        optimizer: Optimizer | None = None,
        init_std: float | None = None,
        initializer: Initializer | None = None,
        seed: int = 0,
        admit_after: int = 1,
        max_age: int | None = None,
        max_rows: int | None = None,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # PyTorch's constructor would allocate all rows.
        class_name = type(self).__name__
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(
                f"{class_name}: optimizer must be None or come from psstrategy.optim, not "
                f"{optimizer!r}"
            )
        reject_max_norm(max_norm)
        if num_embeddings is not None:
            num_embeddings = validate_integer(f"{class_name}: num_embeddings", num_embeddings, 1)
        if init_std is not None and initializer is not None:
            raise ValueError(f"{class_name}: pass init_std or initializer, not both")
        if init_std is None:
            init_std = 1.0 if num_embeddings and not initializer else DEFAULT_INIT_STD
        self.table_options: dict[str, Any] = {
            "seed": seed,
            "admit_after": admit_after,
            "max_age": max_age,
            "max_rows": max_rows,
        }
        # Validates the arguments now, before there is a job to declare the table in.
        layout = SGD().get_state_layout()
        dim = SparseSpec(
            class_name,
            embedding_dim,
            layout,
            init_std,
            initializer=initializer,
            **self.table_options,
        ).dim
        self.num_embeddings, self.embedding_dim, self.optimizer = num_embeddings, dim, optimizer
        self.initializer = initializer or Initializer.normal(0, init_std)
        self.padding_idx = resolve_padding_idx(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is not None:
            device, dtype = _weight.device, _weight.dtype
        prototype = torch.empty(0, dim, device=device, dtype=dtype)
        rows = LocalRows.create_empty(InitialRows(dim))
        self.weight = TableWeight.from_rows(rows, num_embeddings, prototype, not _freeze)
        if _weight is None:
            self.reset_parameters()
        else:
            TableModule.reset_parameters(self)
            copy_rows(self.weight, _weight)

    @classmethod
    def from_pretrained(
        cls, values: Any = None, ids: Any = None, freeze: bool = True, **options: Any
    ) -> Self:
        """Return a module in which `ids`, by default `range(len(values))`, have the rows `values`.

        `options` are the constructor's keywords. PyTorch's forms `from_pretrained(values, freeze)`
        and `from_pretrained(embeddings=values)` are accepted too.
        """
        values = options.pop("embeddings") if values is None and "embeddings" in options else values
        if isinstance(ids, bool):
            if freeze is not True:
                raise TypeError("from_pretrained: pass the arguments after freeze as keywords")
            ids, freeze = None, ids
        if isinstance(values, torch.Tensor):
            options = {"device": values.device, "dtype": values.dtype} | options
        id_array, rows = convert_pretrained_rows(values, ids)
        if ids is None:
            options["padding_idx"] = resolve_padding_idx(options.get("padding_idx"), len(rows))
        module = cls(embedding_dim=rows.shape[1], **options)
        table = module.weight.table
        module.load_rows(LocalRows(table.validate_ids(id_array), rows, table.initial_rows))
        module.weight.requires_grad_(not freeze)
        return module

    def load_rows(self, rows: LocalRows) -> None:
        """Replace all rows. The padding id gets zeros unless `rows` has a row for it."""
        self.weight.table.replace_source(rows)
        if self.padding_idx is not None and self.padding_idx not in rows.ids:
            self._fill_padding_idx_with_zero()

    def reset_parameters(self) -> None:
        """Draw all rows from the constructor's initializer, and zero the padding row."""
        table = self.weight.table
        if table.attached_source is not None:
            raise RuntimeError(
                "this Embedding's table is declared, so its initializer is fixed: call "
                "reset_parameters() before creating the DistributedOptimizer"
            )
        self.load_rows(LocalRows.create_empty(table.draw_initial_rows(self.initializer)))

    def extra_repr(self) -> str:
        parts = [str(size) for size in (self.num_embeddings, self.embedding_dim) if size]
        parts += [repr(self.optimizer)] if self.optimizer else []
        parts += [] if self.padding_idx is None else [f"padding_idx={self.padding_idx}"]
        return ", ".join(parts)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_norm":
            reject_max_norm(value)
        elif name == "weight" and not (name in self._parameters or isinstance(value, TableWeight)):
            raise RuntimeError(_REPARAMETRIZATION_MESSAGE)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise RuntimeError(_REPARAMETRIZATION_MESSAGE)
        super().__delattr__(name)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Assigning to `weight` ties it to another embedding's, or sets all rows."""
        if name != "weight":
            if isinstance(param, TableWeight):
                raise RuntimeError(_REPARAMETRIZATION_MESSAGE)
        elif "weight" in self._parameters and param is not self.weight:
            param = self._convert_to_weight(param)
            self.num_embeddings = param.table.num_embeddings
        super().register_parameter(name, param)

    def _convert_to_weight(self, parameter: torch.nn.Parameter | None) -> TableWeight:
        table = self.weight.table
        if parameter is None:
            raise RuntimeError(_REPARAMETRIZATION_MESSAGE)
        if table.attached_source is not None:
            raise RuntimeError(
                "the optimizer would not train a new weight: assign it before creating the "
                "DistributedOptimizer, or use weight.data.copy_(values)"
            )
        if isinstance(parameter, TableWeight):
            if parameter.table.dim != table.dim:
                raise ValueError(f"cannot tie dim {table.dim} to dim {parameter.table.dim}")
            return parameter
        rows, row_count = LocalRows.create_empty(table.initial_rows), table.num_embeddings
        weight = TableWeight.from_rows(
            rows, row_count and len(parameter), self.weight.prototype, parameter.requires_grad
        )
        weight.data = parameter
        return weight

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            self.weight.data[[self.padding_idx]] = 0

    @contextlib.contextmanager
    def _hide_weight(self) -> Iterator[TableWeight]:
        """Let a method of `nn.Module` handle a subclass's own tensors, but not the table."""
        weight, self._parameters["weight"] = self.weight, None
        try:
            yield weight
        finally:
            self._parameters["weight"] = weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        with self._hide_weight() as weight:
            weight.prototype = fn(weight.prototype)
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if keep_vars:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        with self._hide_weight() as weight:
            for name, tensor in state_dict_format.create_entries(weight).items():
                destination[prefix + name] = tensor
            return super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key_per_name = {name: prefix + name for name in state_dict_format.ENTRY_NAMES}
        other_keys: list[str] = []
        with self._hide_weight():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, other_keys, error_msgs
            )
        unexpected_keys += [key for key in other_keys if key not in key_per_name.values()]
        entries = {name: state_dict[key] for name, key in key_per_name.items() if key in state_dict}
        if not entries:
            missing_keys.append(key_per_name["weight"])
            return
        try:
            assign = local_metadata.get("assign_to_params_buffers", False)
            state_dict_format.load_entries(self.weight, entries, assign)
        except (ValueError, RuntimeError, IndexError) as error:
            error_msgs.append(f'While loading the Embedding "{key_per_name["weight"]}": {error}')
