"""The current rows of one table, shared by all tensors that alias it."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from psstrategy.tables import Initializer
from psstrategy.torch.embedding.initial_rows import InitialRows, RandomStream
from psstrategy.torch.embedding.row_sources import EditedRows, LocalRows, RowSource
from psstrategy.worker import UniqueRows


class TableRole(enum.Enum):
    WEIGHT = enum.auto()
    GRADIENT = enum.auto()
    VALUE = enum.auto()
    """A clone, or the result of arithmetic."""


class TableState:
    """A table is bounded if it has `num_embeddings`: its ids are then the rows of a matrix.

    Once it is attached to a job's rows, a write is staged: this process reads the written values,
    and the servers keep theirs until the next step commits the write.
    """

    def __init__(self, source: RowSource, num_embeddings: int | None, role: TableRole) -> None:
        self.source, self.num_embeddings, self.role = source, num_embeddings, role
        self.dim = source.initial_rows.dim
        self.attached_source: RowSource | None = None
        self.version = 0
        """Increases whenever the rows may have changed."""
        self.observer: Callable[[Any], None] | None = None
        """Receives each `Call` whose first argument is a tensor of this table."""

    @property
    def initial_rows(self) -> InitialRows:
        return self.source.initial_rows

    @property
    def has_row_count(self) -> bool:
        """An unbounded gradient has one row per distinct id of the backward pass."""
        return self.num_embeddings is not None or self.role is TableRole.GRADIENT

    @property
    def has_staged_writes(self) -> bool:
        return self.attached_source is not None and self.source is not self.attached_source

    def attach_source(self, source: RowSource) -> None:
        self.attached_source = source
        self.discard_staged_writes()

    def discard_staged_writes(self) -> None:
        self.source = self.attached_source or self.source
        self.version += 1

    def validate_ids(self, ids: np.ndarray) -> np.ndarray:
        limit = self.num_embeddings
        if limit is not None and ids.size and ids.view(np.uint64).max() >= limit:
            invalid_id = ids[ids.view(np.uint64) >= limit].flat[0]
            raise IndexError(f"id {invalid_id} is out of range for num_embeddings={limit}")
        return ids

    def look_up_rows(self, ids: np.ndarray, raw_ids: Any) -> UniqueRows:
        return self.source.look_up_rows(self.validate_ids(ids), raw_ids)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.source.read_rows(ids)

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Set the rows of the distinct, flat `ids`."""
        if len(ids) == self.num_embeddings:
            self.replace_source(LocalRows(ids, values.copy(), self.initial_rows))
            return
        if not isinstance(self.source, EditedRows):
            self.source = EditedRows(self.source)
        self.source.write_rows(ids, np.ascontiguousarray(values))
        self.version += 1

    def replace_source(self, source: RowSource) -> None:
        self.source = source
        self.version += 1

    def replace_with_matrix(self, values: np.ndarray) -> None:
        """Store row `i` of `values` for id `i`, and no other rows. The array is not copied."""
        self.replace_source(LocalRows(np.arange(len(values)), values, self.initial_rows))

    def draw_initial_rows(self, initializer: Initializer) -> InitialRows:
        """Return initial rows that are independent of the current ones."""
        stream = RandomStream()
        if self.num_embeddings is not None and initializer.scale:
            stream.provisional_key = int(torch.randint(2**63 - 1, (), device="cpu"))
        return InitialRows.from_initializer(self.dim, initializer, stream)

    def take_snapshot(self) -> LocalRows:
        snapshot = self.source.take_snapshot()
        if self.attached_source is None and isinstance(self.source, EditedRows):
            self.source = snapshot  # The edits are merged only once.
        return snapshot

    def count_rows(self) -> int:
        """Return `num_embeddings`, or else the number of stored rows."""
        if self.num_embeddings is not None:
            return self.num_embeddings
        return (self.attached_source or self.take_snapshot()).count_rows()
