"""A pull's part of each shard's request, and the arrays that receive its values."""

from collections.abc import Mapping, Sequence

import numpy as np

from psstrategy.tables import UniqueIds
from psstrategy.transport import wire_dtype
from psstrategy.transport.arena import Arena
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.flat_layout import FlatLayout
from psstrategy.worker.client.shard_request import ShardRequest, pack_table_ids
from psstrategy.worker.table_handles import DenseTable, SparseTable

SparseLookups = Mapping[SparseTable, UniqueIds]

_NO_VALUES = np.empty(0, np.float32)


class PullResult:
    """The values of the dense tables in `layout`, and one row per unique id of `lookups`."""

    __slots__ = ("_pending_upcasts", "dense_values", "layout", "lookups", "rows_per_table")

    def __init__(self, layout: FlatLayout | None, lookups: SparseLookups) -> None:
        self.layout, self.lookups = layout, lookups
        self.dense_values = _NO_VALUES
        self.rows_per_table: dict[SparseTable, np.ndarray] = {}
        self._pending_upcasts: list[tuple[np.ndarray, pb.WireDtype, np.ndarray]] = []

    @property
    def dense_tables(self) -> tuple[DenseTable, ...]:
        return self.layout.tables if self.layout else ()

    def extract_table(
        self, table: DenseTable, out: np.ndarray | None, allow_view: bool
    ) -> np.ndarray:
        assert self.layout is not None
        return self.layout.extract_table(self.dense_values, table, out, allow_view)

    def create_views(self, flat_values: np.ndarray) -> dict[DenseTable, np.ndarray]:
        """Return the unsliced dense tables as views of `dense_values`, or of a copy of it."""
        assert self.layout is not None
        return self.layout.create_views(flat_values)

    def add_to_requests(
        self, requests: Sequence[ShardRequest], dtype: pb.WireDtype, arena: Arena
    ) -> None:
        """Allocate the arrays, and add each shard's part to its entry in `requests`."""
        if layout := self.layout:
            self.dense_values, wire_values = self._allocate_output(layout.size, dtype, arena)
            for request, section in zip(requests, layout.sections, strict=True):
                if section.table_ids:
                    request.message.pull.dense_table_ids = pack_table_ids(section.table_ids)
                    request.outputs.append(wire_values[section.flat_range])
        for table, unique_ids in self.lookups.items():
            ids, offsets, dim = unique_ids.unique, unique_ids.shard_offsets.tolist(), table.dim
            rows, wire_values = self._allocate_output(len(ids) * dim, dtype, arena)
            self.rows_per_table[table] = rows.reshape(len(ids), dim)
            for request, start, stop in zip(requests, offsets, offsets[1:], strict=False):
                if start < stop:
                    request.message.pull.lookups.add(
                        table_id=table.table_id, row_count=stop - start
                    )
                    request.inputs.append(ids[start:stop])
                    request.outputs.append(wire_values[start * dim : stop * dim])
        if dtype != pb.FLOAT32:
            for request in requests:
                request.message.pull.dtype = dtype

    def upcast_values(self) -> None:
        """Convert the received 16-bit values, if any, to float32."""
        while self._pending_upcasts:
            wire_dtype.upcast(*self._pending_upcasts.pop())

    def _allocate_output(
        self, size: int, dtype: pb.WireDtype, arena: Arena
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a float32 array, and the array in which its values arrive."""
        values = arena.allocate_array(size)
        if dtype == pb.FLOAT32:
            return values, values
        wire_values = arena.allocate_array(size, np.uint16)
        self._pending_upcasts.append((wire_values, dtype, values))
        return values, wire_values
