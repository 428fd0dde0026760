"""Pooled lookups of any number of features, as one node of the autograd graph."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from psstrategy.tables.pooling import NO_WEIGHTS, Bags
from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding.gradient import GradientTerm, reject_differentiable_gradient
from psstrategy.torch.embedding.weight import TableWeight
from psstrategy.worker import UniqueRows


class PooledFeature(NamedTuple):
    """`offsets` index the flat ids of all features, and their `sample_weights`."""

    weight: TableWeight
    ids: np.ndarray
    unique_rows: UniqueRows
    offsets: np.ndarray
    is_mean: bool
    padding_idx: int | None


class _PooledLookup(NamedTuple):
    """A feature without its padding."""

    weight: TableWeight
    lookup_index: int
    ids: np.ndarray
    bags: Bags
    weight_gradient_inputs: tuple[np.ndarray, np.ndarray, slice | np.ndarray] | None
    """The unique rows, their inverse, and the feature's indices in `sample_weights`."""


def pool_features(
    features: Sequence[PooledFeature], sample_weights: torch.Tensor | None
) -> torch.Tensor:
    """Return the pooled rows of all features side by side, with shape [bag count, sum of dims]."""
    width = sum(feature.weight.table.dim for feature in features)
    pooled = np.empty((len(features[0].offsets) - 1, width), np.float32)
    factors = None if sample_weights is None else np.array(to_float32_array(sample_weights))
    keeps_rows = sample_weights is not None and sample_weights.requires_grad
    lookups, column = [], 0
    for weight, ids, (rows, inverse), offsets, is_mean, padding_idx in features:
        indices: Any = None if factors is None else slice(offsets[0], offsets[-1])
        if padding_idx is not None and not (is_kept := ids != padding_idx).all():
            kept = np.flatnonzero(is_kept)
            ids, inverse, indices = ids.take(kept), inverse.take(kept), kept + offsets[0]
            offsets = indices.searchsorted(offsets)
        bags = Bags(offsets, NO_WEIGHTS if factors is None else factors[indices], is_mean, column)
        bags.pool_rows(rows, inverse, pooled)
        saved_rows = (rows, inverse, indices) if keeps_rows else None
        lookup_index = weight.accumulator.allocate_lookup_index()
        lookups.append(_PooledLookup(weight, lookup_index, ids, bags, saved_rows))
        column += rows.shape[1]
    output = features[0].weight.convert_rows(pooled)
    if not torch.is_grad_enabled():
        return output
    weights = [feature.weight for feature in features]
    return _PoolingFunction.apply((lookups, output), sample_weights, *weights)


class _PoolingFunction(torch.autograd.Function):
    """Passes the output's gradient to each weight's accumulator, which scatters it when needed."""

    @staticmethod
    def forward(
        ctx: Any,
        arguments: tuple[list[_PooledLookup], torch.Tensor],
        sample_weights: torch.Tensor | None,
        *_: TableWeight,
    ) -> torch.Tensor:
        ctx.lookups, output = arguments
        ctx.sample_weight_count = 0 if sample_weights is None else len(sample_weights)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        reject_differentiable_gradient(gradient)
        # The caller of backward(gradient) may overwrite that tensor later.
        values = np.array(to_float32_array(gradient), order="C")
        _, has_weight_gradient, *are_trained = ctx.needs_input_grad
        for (weight, index, ids, bags, _), is_trained in zip(ctx.lookups, are_trained, strict=True):
            if is_trained:
                add_rows = functools.partial(bags.add_gradient, values)
                weight.accumulator.add_term(GradientTerm(index, ids, add_rows))
        weight_gradient = None
        if has_weight_gradient:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "the gradient of per_sample_weights is not differentiable: for "
                    "create_graph=True, weight and pool the output of an Embedding"
                )
            sums = np.zeros(ctx.sample_weight_count, np.float32)
            for *_, bags, (rows, inverse, indices) in ctx.lookups:
                sums[indices] += bags.compute_weight_gradient(values, rows, inverse)
            weight_gradient = torch.from_numpy(sums).to(gradient)
        return None, weight_gradient, *[None] * len(are_trained)
