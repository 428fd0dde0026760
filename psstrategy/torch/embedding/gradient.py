"""The gradient of a table: a table of the ids that were looked up, and zeros elsewhere."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch

from psstrategy.tables import deduplicate_ids, sum_rows
from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.row_sources import LocalRows, RowSource
from psstrategy.torch.embedding.table_state import TableRole, TableState
from psstrategy.torch.embedding.table_tensor import TableTensor
from psstrategy.worker import DeferredRows, Rows


class GradientTerm(NamedTuple):
    """What one lookup adds to the gradient. `add_rows` is that of `DeferredRows`."""

    lookup_index: int
    """Counts the weight's lookups from 1. It is 0 for the result of hooks."""
    ids: np.ndarray
    add_rows: Callable[[np.ndarray, np.ndarray], bool]

    @classmethod
    def from_rows(cls, lookup_index: int, ids: np.ndarray, values: torch.Tensor) -> Self:
        """`values` has a row for each of `ids`, and must not change."""

        def add_rows(inverse: np.ndarray, sums: np.ndarray) -> bool:
            return sum_rows(to_float32_array(values), inverse, sums, accumulate=True)

        return cls(lookup_index, ids, add_rows)


def reject_differentiable_gradient(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled() and gradient.requires_grad:
        raise RuntimeError(
            "an Embedding's gradient is not differentiable, so create_graph=True cannot "
            "include its weight: differentiate with respect to the Embedding's output, or "
            "pass the other parameters as inputs="
        )


class _GradientSum(RowSource):
    """Repeated ids are summed only when the gradient is read, since a push sums them anyway."""

    def __init__(self, base: LocalRows) -> None:
        self._base, self.initial_rows = base, base.initial_rows
        self.terms: list[GradientTerm] = []

    @property
    def has_only_lookup_terms(self) -> bool:
        return not len(self._base.ids) and all(term.lookup_index for term in self.terms)

    def concatenate_terms(self) -> DeferredRows:
        terms, base = self.terms, self._base
        if len(terms) == 1 and not len(base.ids):
            return DeferredRows(terms[0].ids, terms[0].add_rows)
        # In lookup order the ids equal those that were pulled, so their deduplication is reused.
        terms = sorted(terms, key=lambda term: term.lookup_index)
        if len(base.ids):
            terms.append(GradientTerm.from_rows(0, base.ids, torch.from_numpy(base.values)))

        def add_rows(inverse: np.ndarray, sums: np.ndarray) -> bool:
            start, is_finite = 0, True
            for term in terms:
                is_finite &= term.add_rows(inverse[start : start + term.ids.size], sums)
                start += term.ids.size
            return is_finite

        return DeferredRows(np.concatenate([term.ids for term in terms], axis=None), add_rows)

    def count_rows(self) -> int:
        return self.take_snapshot().count_rows()

    def take_snapshot(self) -> LocalRows:
        if self.terms:
            ids, add_rows = self.concatenate_terms()
            unique_ids, inverse, _, _ = deduplicate_ids(ids, 1)
            sums = np.zeros((len(unique_ids), self.initial_rows.dim), np.float32)
            add_rows(inverse, sums)
            self._base, self.terms = LocalRows(unique_ids, sums, self.initial_rows), []
        return self._base


class _DiscardedGradient(RowSource):
    def __init__(self, dim: int) -> None:
        self.initial_rows = InitialRows(dim)

    def count_rows(self) -> NoReturn:
        self.take_snapshot()

    def take_snapshot(self) -> NoReturn:
        raise RuntimeError(
            "no optimizer has this Embedding, and its gradient is not accumulated across steps: "
            "freeze it with requires_grad_(False), or call model.zero_grad() before each backward"
        )


class GradientAccumulator:
    """Holds what `weight.grad` returns, and runs the weight's hooks."""

    def __init__(self, dim: int, num_embeddings: int | None) -> None:
        self._zeros = LocalRows.create_empty(InitialRows(dim))
        self._num_embeddings = num_embeddings
        self.hooks: OrderedDict[int, Callable[[Any], Any]] = OrderedDict()
        self.post_accumulate_hooks: OrderedDict[int, Callable[[Any], Any]] = OrderedDict()
        self._unhooked_terms: list[GradientTerm] = []
        self._is_capturing = False
        self.observer: Callable[[Any], None] | None = None
        """Receives each `Call` on the gradient."""
        self._lookup_count = 0
        self.clear()

    @property
    def has_gradient(self) -> bool:
        return self._table is not None

    def clear(self) -> None:
        self._table: TableState | None = None
        self._tensor: TableTensor | None = None
        self._looked_up_ids: list[np.ndarray] = []

    def discard(self) -> None:
        """Free the gradient. Reading it raises until it is cleared, since it lacks these terms."""
        if self._table:
            self._table.replace_source(_DiscardedGradient(self._table.dim))
            self._looked_up_ids = []

    def get_tensor(self, prototype: torch.Tensor) -> TableTensor | None:
        if self._table:
            self._table.observer = self.observer
        if self._table and self._tensor is None:
            self._tensor = TableTensor(self._table, prototype.float())
        return self._tensor

    def assign(self, value: torch.Tensor, prototype: torch.Tensor) -> None:
        if value is not self._tensor:
            self._table, self._tensor = self._convert_to_table(value, prototype), None

    def allocate_lookup_index(self) -> int:
        self._lookup_count += 1
        return self._lookup_count

    def add_term(self, term: GradientTerm) -> None:
        if self.hooks:
            self._unhooked_terms.append(term)
        else:
            self._accumulate_term(term, term.ids)

    def finish_backward(self, weight: TableTensor) -> None:
        """Call when all lookups of a backward pass have added their terms."""
        if terms := self._unhooked_terms:
            self._unhooked_terms, source = [], _GradientSum(self._zeros)
            source.terms = terms
            table, prototype = self._create_table(source), weight.prototype.float()
            for hook in list(self.hooks.values()):
                if (result := hook(TableTensor(table, prototype))) is not None:
                    table = self._convert_to_table(result, prototype)
            rows = _list_gradient_rows(table)
            looked_up_ids = np.concatenate([term.ids for term in terms], axis=None)
            self._accumulate_term(
                GradientTerm.from_rows(0, rows.ids, torch.tensor(rows.values)), looked_up_ids
            )
        if not self._is_capturing:
            for hook in list(self.post_accumulate_hooks.values()):
                hook(weight)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Start with no gradient, and restore the present one after the block."""
        saved_state = self._table, self._tensor, self._looked_up_ids, self._is_capturing
        self.clear()
        self._is_capturing = True
        try:
            yield
        finally:
            self._table, self._tensor, self._looked_up_ids, self._is_capturing = saved_state

    def sum_rows(self) -> LocalRows:
        return _list_gradient_rows(self._table) if self._table else self._zeros

    def get_pushed_rows(self, keep_occurrences: bool) -> Rows | DeferredRows | None:
        """With `keep_occurrences`, each id repeats as often as it was looked up, for admission."""
        if self._table is None:
            return None
        source = self._table.source
        if isinstance(source, _GradientSum) and source.has_only_lookup_terms:
            deferred_rows = source.concatenate_terms()
            return deferred_rows if deferred_rows.ids.size else None
        rows = self.sum_rows()
        ids, values = rows.ids, rows.values
        looked_up_ids = np.concatenate([ids[:0], *self._looked_up_ids], axis=None)
        # A write of zeros, as in `weight.grad[frozen_ids] = 0`, must not update other rows.
        if len(zero_indices := np.flatnonzero(~values.any(axis=1))):
            dropped_indices = zero_indices[~np.isin(ids[zero_indices], looked_up_ids)]
            ids, values = np.delete(ids, dropped_indices), np.delete(values, dropped_indices, 0)
        if keep_occurrences and len(ids):
            unique_ids, _, _, counts = deduplicate_ids(looked_up_ids, 1)
            repeated_ids = np.repeat(unique_ids, counts - 1)
            ids = np.concatenate([ids, repeated_ids])
            values = np.pad(values, ((0, len(repeated_ids)), (0, 0)))
        return Rows(ids, values) if len(ids) else None

    def _accumulate_term(self, term: GradientTerm, looked_up_ids: np.ndarray) -> None:
        table = self._table = self._table or self._create_table(_GradientSum(self._zeros))
        source = table.source
        if isinstance(source, _DiscardedGradient):
            return
        if not isinstance(source, _GradientSum):
            source = _GradientSum(_list_gradient_rows(table))
            if not source.count_rows():  # zero_grad(set_to_none=False) was called.
                self._looked_up_ids = []
        source.terms.append(term)
        self._looked_up_ids.append(looked_up_ids)
        table.replace_source(source)

    def _create_table(self, source: RowSource) -> TableState:
        return TableState(source, self._num_embeddings, TableRole.GRADIENT)

    def _convert_to_table(self, value: torch.Tensor, prototype: torch.Tensor) -> TableState:
        if not isinstance(value, TableTensor) and self._num_embeddings is None:
            raise ValueError(
                "an Embedding's gradient has a row for every int64 id, so it cannot be set to a "
                f"tensor of shape {tuple(value.shape)}: write rows with weight.grad[ids] = values"
            )
        table = self._create_table(self._zeros)
        with torch.no_grad():
            TableTensor(table, prototype).copy_(value)
        return table


def _list_gradient_rows(table: TableState) -> LocalRows:
    """Return the gradient in a form in which the ids without a row have zeros."""
    rows, zeros = table.take_snapshot(), InitialRows(table.dim)
    # Scaling by NaN also reaches the stored rows, for which the push has the better error.
    if rows.initial_rows.is_close(zeros) or math.isnan(rows.initial_rows.offset):
        return LocalRows(rows.ids, rows.values, zeros)
    if table.num_embeddings is None:
        raise RuntimeError(
            "this Embedding's gradient was made nonzero for every int64 id, but only rows that "
            "were looked up can be updated: for a penalty, use the optimizer's weight_decay"
        )
    ids = np.arange(table.num_embeddings)
    return LocalRows(ids, rows.read_rows(ids), zeros)
