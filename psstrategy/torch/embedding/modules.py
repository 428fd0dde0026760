"""Embedding modules whose rows are stored on the servers."""

from typing import Any

import torch

from psstrategy.torch.embedding import lookups
from psstrategy.torch.embedding.arguments import name_arguments
from psstrategy.torch.embedding.table_module import TableModule
from psstrategy.torch.embedding.table_tensor import TableTensor

_EMBEDDING_ARGUMENT_NAMES = (
    *("num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type"),
    *("scale_grad_by_freq", "sparse", "_weight", "_freeze", "device", "dtype"),
)
_BAG_ARGUMENT_NAMES = (
    *("num_embeddings", "embedding_dim", "max_norm", "norm_type", "scale_grad_by_freq", "mode"),
    *("sparse", "_weight", "include_last_offset", "padding_idx", "device", "dtype"),
)


class Embedding(TableModule, torch.nn.Embedding):  # type: ignore[misc]
    """`torch.nn.Embedding` whose rows are on the servers. A row is stored at its first gradient.

    `Embedding(dim, optimizer=None, init_std=0.01, seed=0)` has a row for every int64 id.
    `Embedding(num_embeddings, embedding_dim, ...)` is PyTorch's form, with its defaults. Both take
    PyTorch's keywords except `max_norm`, and those of `Job.sparse`. With `optimizer=None` the rows
    follow their parameter group and its scheduler.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**name_arguments("Embedding", args, kwargs, _EMBEDDING_ARGUMENT_NAMES))

    @torch.compiler.disable
    def forward(self, input: Any) -> torch.Tensor:
        if isinstance(weight := self.weight, TableTensor):
            return lookups.embed_ids(weight, input, self.padding_idx, self.scale_grad_by_freq)
        _require_matrix(self)
        return super().forward(input)


class EmbeddingBag(TableModule, torch.nn.EmbeddingBag):  # type: ignore[misc]
    """`torch.nn.EmbeddingBag` whose rows are on the servers, in the two forms of `Embedding`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = name_arguments("EmbeddingBag", args, kwargs, _BAG_ARGUMENT_NAMES)
        mode, include_last_offset = (
            options.pop("mode", "mean"),
            options.pop("include_last_offset", False),
        )
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"EmbeddingBag: mode must be 'sum', 'mean' or 'max', not {mode!r}")
        lookups.reject_scaled_bag_gradient(options.get("scale_grad_by_freq", False))
        super().__init__(**options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable
    def forward(
        self,
        input: Any,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if isinstance(weight := self.weight, TableTensor):
            options = self.mode, self.include_last_offset, self.padding_idx
            return lookups.embed_bags(weight, input, offsets, per_sample_weights, *options)
        _require_matrix(self)
        return super().forward(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _require_matrix(module: TableModule) -> None:
    """`torch.func.functional_call` can replace the weight with an ordinary tensor."""
    if tuple(module.weight.shape) != (module.num_embeddings, module.embedding_dim):
        raise RuntimeError(
            f"an Embedding's weight was replaced by a tensor of shape {list(module.weight.shape)}: "
            "pass the tensors of named_parameters() to functional_call, or use load_state_dict"
        )
