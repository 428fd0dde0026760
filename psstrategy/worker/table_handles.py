"""The objects through which a script uses its tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.consistency.row_writes import RowWriteKind
from psstrategy.ids import as_ids
from psstrategy.optim import Optimizer
from psstrategy.tables import DenseSlice, DenseSpec, SparseSpec, UniqueIds, deduplicate_ids
from psstrategy.tables.deduplication import validate_id_count
from psstrategy.validation import validate_integer
from psstrategy.worker.unique_rows import UniqueRows

InitialRows = Callable[[], Iterable[tuple[ArrayLike, ArrayLike]]]


class Rows(NamedTuple):
    """The gradient of a sparse table.

    `values` has shape `ids.shape + (dim,)`. The rows of duplicate ids are summed.
    """

    ids: ArrayLike
    values: ArrayLike


class StorageUsage(NamedTuple):
    """A table's totals over all servers, including optimizer state and the index."""

    rows: int
    bytes: int


class TableBackend(Protocol):
    """The operations of a job that its table handles call."""

    def pull_tables(
        self, ids_per_table: Mapping[Any, Any], out: Mapping[Any, np.ndarray] | None
    ) -> dict["Table", np.ndarray]: ...

    def pull_unique_rows(
        self, ids_per_table: Mapping["SparseTable", Any]
    ) -> dict["SparseTable", UniqueRows]: ...

    def pull_dense(self, table: "DenseTable", out: np.ndarray | None) -> np.ndarray: ...

    def pull_typed_tables(self, tables: tuple["TypedTable", ...]) -> list[np.ndarray]: ...

    def fetch_usage(self, table: "Table") -> StorageUsage: ...


class RowBackend(Protocol):
    def write_rows(
        self,
        table: "SparseTable",
        kind: RowWriteKind,
        ids: Any,
        values: Any,
        durable: bool,
        skip_on_replay: bool,
    ) -> None: ...

    def iter_rows(
        self, table: "SparseTable", chunk_size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]: ...


class Table:
    spec: DenseSpec | SparseSpec
    is_optional = False
    """Whether a resumed script and its checkpoint may differ in having this table."""

    def __init__(self, backend: TableBackend, name: str, optimizer: Optimizer) -> None:
        self.name, self.optimizer = name, optimizer
        self.table_id = -1
        self.is_new = False
        """At its declaration it had its initial values: not trained, restored or warm-started."""
        self.slices: list[DenseSlice] = []
        self._backend = backend

    def __repr__(self) -> str:
        return f"<{self.spec.kind} table {self.name!r}>"

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        raise TypeError(f"table {self.name!r} is stored on the servers: save what pull() returns")

    def usage(self) -> StorageUsage:
        return self._backend.fetch_usage(self)

    def set_placement(self, table_id: int, slices: list[DenseSlice]) -> None:
        """The coordinator assigns these anew in each session."""
        self.table_id, self.slices = table_id, slices

    def validate_output(self, out: np.ndarray, shape: tuple[int, ...]) -> None:
        if not isinstance(out, np.ndarray) or out.dtype != np.float32:
            raise TypeError(f"table {self.name!r}: out must be a float32 NumPy array")
        if out.shape != shape or not out.flags.writeable:
            raise ValueError(
                f"table {self.name!r}: out must be writable and have shape {shape}, not {out.shape}"
            )


class DenseTable(Table):
    """A tensor of any shape, sliced across the servers."""

    spec: DenseSpec

    def __init__(self, backend: TableBackend, spec: DenseSpec, optimizer: Optimizer) -> None:
        super().__init__(backend, spec.name, optimizer)
        self.spec, self.shape, self.size = spec, spec.shape, spec.size

    def pull(self, out: np.ndarray | None = None) -> np.ndarray:
        """Return the values, in `out` or in an array that the caller owns."""
        if out is not None:
            self.validate_output(out, self.shape)
        return self._backend.pull_dense(self, out)


class TypedTable(DenseTable):
    """A tensor that keeps its dtype and takes no gradients. `shape` is that of its words."""

    def __init__(self, backend: TableBackend, spec: DenseSpec, optimizer: Optimizer) -> None:
        super().__init__(backend, spec, optimizer)
        self.shape = (self.size,)

    def pull(self, out: np.ndarray | None = None) -> np.ndarray:
        """Return the servers' values, with the table's dtype."""
        values = self._backend.pull_typed_tables((self,))[0]
        if out is None:
            return values
        np.copyto(out, values)
        return out


class SparseTable(Table):
    """A row of `dim` values for every int64 id. Only pushed and assigned rows are stored."""

    spec: SparseSpec

    def __init__(
        self,
        backend: TableBackend,
        row_backend: RowBackend,
        spec: SparseSpec,
        optimizer: Optimizer,
        shard_count: int,
        initial_rows: InitialRows | None,
    ) -> None:
        if not (initial_rows is None or callable(initial_rows)):
            raise TypeError(
                f"table {spec.name!r}: initial_rows must be a function that yields (ids, values) "
                f"pairs, such as `lambda: [(ids, values)]`, not {type(initial_rows).__name__}"
            )
        super().__init__(backend, spec.name, optimizer)
        self.spec, self.dim, self.initial_rows = spec, spec.dim, initial_rows
        self._row_backend, self._shard_count = row_backend, shard_count
        self._recent_results: list[tuple[bytes, UniqueIds]] = []

    def __len__(self) -> int:
        return self.usage().rows

    def pull(self, ids: ArrayLike, out: np.ndarray | None = None) -> np.ndarray:
        """Return the rows of `ids`, with shape `ids.shape + (dim,)`. Stores no row."""
        return self._backend.pull_tables({self: ids}, None if out is None else {self: out})[self]

    @staticmethod
    def pull_unique_rows(
        ids_per_table: Mapping["SparseTable", ArrayLike],
    ) -> dict["SparseTable", UniqueRows]:
        """Pull one row per distinct id from tables of one job, in one round trip."""
        first_table = next(iter(ids_per_table), None)
        return first_table._backend.pull_unique_rows(ids_per_table) if first_table else {}

    def assign_rows(
        self,
        ids: ArrayLike,
        values: ArrayLike,
        *,
        keep_optimizer_state: bool = False,
        durable: bool = True,
        skip_on_replay: bool = True,
    ) -> None:
        """Store `values`, of shape `ids.shape + (dim,)`, and reset those rows' optimizer state.

        The write is atomic and follows this worker's earlier pushes. Of a repeated id, the last
        row is stored. A `durable` write survives a rollback, for which it waits for a checkpoint
        if it is inside a `batches` loop. With `skip_on_replay`, a resumed script or a replacement
        worker does not repeat a write that it made outside a loop.
        """
        kind = RowWriteKind.OVERWRITE if keep_optimizer_state else RowWriteKind.ASSIGN
        self._row_backend.write_rows(self, kind, ids, values, durable, skip_on_replay)

    def delete_rows(
        self, ids: ArrayLike, *, durable: bool = True, skip_on_replay: bool = True
    ) -> None:
        """Remove the rows and admission counts of `ids`, with the guarantees of `assign_rows`."""
        self._row_backend.write_rows(self, RowWriteKind.DELETE, ids, None, durable, skip_on_replay)

    def replace_rows(
        self,
        ids: ArrayLike,
        values: ArrayLike,
        *,
        durable: bool = True,
        skip_on_replay: bool = True,
    ) -> None:
        """Delete every row and assign these, in one write with the guarantees of `assign_rows`."""
        self._row_backend.write_rows(
            self, RowWriteKind.REPLACE, ids, values, durable, skip_on_replay
        )

    def iter_rows(self, chunk_size: int = 65_536) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(ids, values)` of 1 to `chunk_size` stored rows at a time, in no defined order.

        Training may continue. No id is yielded twice, and a row that is stored throughout is
        yielded once, with its values at some time during the iteration.
        """
        chunk_size = validate_integer(f"table {self.name!r}: chunk_size", chunk_size, 1)
        return self._row_backend.iter_rows(self, chunk_size)

    def validate_ids(self, ids: ArrayLike) -> np.ndarray:
        try:
            return validate_id_count(as_ids(ids))
        except (TypeError, ValueError) as error:
            raise type(error)(f"table {self.name!r}: {error}") from None

    def deduplicate_ids(self, ids: np.ndarray) -> UniqueIds:
        """A step pulls and pushes the same ids, so the last two results are cached."""
        id_bytes = ids.tobytes()  # An immutable copy that is fast to compare.
        for cached_bytes, unique_ids in self._recent_results:
            if cached_bytes == id_bytes:
                return unique_ids
        unique_ids = deduplicate_ids(np.frombuffer(id_bytes, np.int64), self._shard_count)
        unique_ids.inverse.flags.writeable = False  # Callers share it with the next push.
        self._recent_results = [(id_bytes, unique_ids), *self._recent_results[:1]]
        return unique_ids
