"""Validates a worker's request against the table specs, and resolves its arrays."""

import math
from collections.abc import Iterator

import numpy as np
import psutil
from numpy.typing import DTypeLike

from psstrategy.optim.update_rules import HYPERPARAMETER_BYTES, parse_update_rule
from psstrategy.server.shard.optimizer_state import StateArrays
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables import DenseSpec
from psstrategy.tables.gradient import Gradient, RowGradient
from psstrategy.tables.typed_values import ADDITIVE_DTYPES
from psstrategy.transport import wire_dtype
from psstrategy.transport.arena import INLINE, MappedArena
from psstrategy.transport.generated import psstrategy_pb2 as pb

_MAX_REQUEST_BYTES = psutil.virtual_memory().total // 2

_Conversion = tuple[np.ndarray, pb.WireDtype, np.ndarray]
"""The source, the wire dtype and the destination."""


class DecodedRequest:
    """Raises ValueError if a table id, size or array location of the request is invalid.

    Receive into `inline_inputs`, call `upcast_inputs`, execute the request, call
    `downcast_outputs`, and send `inline_outputs`.
    """

    def __init__(
        self, request: pb.PushPullRequest, store: TableStore, worker_arena: MappedArena
    ) -> None:
        self.inline_inputs: list[np.ndarray] = []
        self.inline_outputs: list[np.ndarray] = []
        self.input_bytes = self.output_bytes = 0
        self.gradient: Gradient | None = None
        self.assigned_table_ids: tuple[int, ...] = ()
        self.assigned_values: np.ndarray | None = None
        self.added_words: dict[int, np.ndarray] = {}
        self.initial_values: np.ndarray | None = None
        self.dense_output: np.ndarray | None = None
        self.lookups: list[tuple[int, np.ndarray, np.ndarray]] = []
        """The table id, the ids and the output of each lookup."""
        self.row_arrays: tuple[np.ndarray, ...] = ()
        """The ids and values of a `RowRequest`."""
        self.state_arrays: list[StateArrays] = []
        self._store, self._worker_arena = store, worker_arena
        self._locations: Iterator[int] = iter(request.array_locations)
        self._upcasts: list[_Conversion] = []
        self._downcasts: list[_Conversion] = []
        try:
            if request.HasField("row_request"):
                self.row_arrays = self._decode_row_request(request.row_request)
            if request.HasField("optimizer_state"):
                self.state_arrays = self._decode_state_request(request.optimizer_state)
            if request.HasField("staged_push"):
                self.gradient = self._decode_gradient(request.staged_push)
                self._decode_dense_writes(request.staged_push)
            if request.HasField("initialize_table_id"):
                selection = store.dense.select((request.initialize_table_id,))
                self.initial_values = self._resolve_input(selection.size, np.float32)
            pull = request.pull
            lookup_ids = [
                (lookup.table_id, self._resolve_input(lookup.row_count, np.int64))
                for lookup in pull.lookups
            ]
            self.pulled_table_ids = _unpack_table_ids(pull.dense_table_ids)
            if self.pulled_table_ids:
                selection = store.dense.select(self.pulled_table_ids)
                self.dense_output = self._resolve_float_output(selection.size, pull.dtype)
            for table_id, ids in lookup_ids:
                length = len(ids) * store.sparse_specs[table_id].dim
                self.lookups.append((table_id, ids, self._resolve_float_output(length, pull.dtype)))
        except KeyError as error:
            raise ValueError(f"malformed message: this server has no table {error}") from None
        if next(self._locations, None) is not None:
            raise ValueError("malformed message: more array_locations than arrays")

    def upcast_inputs(self) -> None:
        for conversion in self._upcasts:
            wire_dtype.upcast(*conversion)

    def downcast_outputs(self) -> bool:
        """Return whether all values are within the range of the wire dtype."""
        return all(wire_dtype.downcast(*conversion) for conversion in self._downcasts)

    def _decode_gradient(self, push: pb.Push) -> Gradient:
        if not 0 <= push.weight < math.inf:
            raise ValueError(f"malformed message: a push has weight {push.weight}")
        if table_ids := _unpack_table_ids(push.dense_table_ids):
            selection = self._store.dense.select(table_ids)
            values = self._resolve_float_input(selection.size, push.dtype)
            hyperparameters = _validate_hyperparameters(push.dense_hyperparameters, len(table_ids))
            gradient = Gradient(table_ids, selection.sizes, values, hyperparameters)
            if replaced_ids := push.replaced_table_ids:
                gradient.replaced_table_ids = tuple(set(replaced_ids).intersection(table_ids))
        else:
            gradient = Gradient()
        for message in push.sparse_gradients:
            gradient.sparse[message.table_id] = self._decode_row_gradient(message, push.dtype)
        return gradient

    def _decode_dense_writes(self, push: pb.Push) -> None:
        store = self._store
        if push.assigned_table_ids:
            self.assigned_table_ids = _unpack_table_ids(push.assigned_table_ids)
            size = store.dense.select(self.assigned_table_ids).size
            self.assigned_values = self._resolve_input(size, np.float32)
        for table_id in push.added_table_ids:
            size, spec = store.dense.select((table_id,)).size, store.specs[table_id]
            if not (isinstance(spec, DenseSpec) and spec.dtype in ADDITIVE_DTYPES):
                raise ValueError(f"malformed message: table {spec.name!r} cannot be added to")
            self.added_words[table_id] = self._resolve_input(size, np.float32)

    def _decode_row_gradient(self, message: pb.SparseGradient, dtype: pb.WireDtype) -> RowGradient:
        spec, row_count = self._store.sparse_specs[message.table_id], message.row_count
        if not 0 <= message.decay_exponent < math.inf:
            raise ValueError(f"malformed message: decay_exponent is {message.decay_exponent}")
        return RowGradient(
            self._resolve_input(row_count, np.int64),
            self._resolve_float_input(row_count * spec.dim, dtype).reshape(row_count, spec.dim),
            self._resolve_input(row_count, np.int32) if spec.admit_after > 1 else None,
            _validate_hyperparameters(message.hyperparameters, 1),
            message.decay_exponent,
        )

    def _decode_row_request(self, request: pb.RowRequest) -> tuple[np.ndarray, ...]:
        if request.HasField("chunk"):
            row_count = request.chunk.row_count
            dim = self._store.sparse_specs[request.chunk.table_id].dim
            dim = 0 if request.chunk.kind == pb.DELETE else dim
            ids = self._resolve_input(row_count, np.int64)
            return ids, self._resolve_input(row_count * dim, np.float32).reshape(row_count, dim)
        if request.HasField("scan"):
            row_count, dim = (
                request.scan.capacity,
                self._store.sparse_specs[request.scan.table_id].dim,
            )
            ids = self._resolve_array(row_count, np.int64, self.inline_outputs)
            self.output_bytes += ids.nbytes
            values = self._resolve_float_output(row_count * dim, pb.FLOAT32)
            return ids, values.reshape(row_count, dim)
        return ()

    def _decode_state_request(self, request: pb.OptimizerStateRequest) -> list[StateArrays]:
        if request.operation == pb.OptimizerStateRequest.COUNT:
            return []
        store, arrays = self._store, []
        is_write = request.operation == pb.OptimizerStateRequest.WRITE
        resolve_state = self._resolve_float_input if is_write else self._resolve_float_output
        for block in request.blocks:
            if spec := store.sparse_specs.get(block.table_id):
                ids = self._resolve_input(block.row_count, np.int64)
                length = len(ids) * parse_update_rule(spec.optimizer).get_state_width(spec.dim)
            else:
                ids, length = None, store.dense.get_optimizer_state(block.table_id).size
            arrays.append(StateArrays(ids, resolve_state(length, pb.FLOAT32)))
        return arrays

    def _resolve_float_input(self, length: int, dtype: pb.WireDtype) -> np.ndarray:
        wire_array = self._resolve_input(length, wire_dtype.get_storage_dtype(dtype))
        if dtype == pb.FLOAT32:
            return wire_array
        values = self._store.scratch_arena.allocate_array(length)
        self._upcasts.append((wire_array, dtype, values))
        return values

    def _resolve_float_output(self, length: int, dtype: pb.WireDtype) -> np.ndarray:
        storage_dtype = wire_dtype.get_storage_dtype(dtype)
        wire_array = self._resolve_array(length, storage_dtype, self.inline_outputs)
        self.output_bytes += wire_array.nbytes
        if dtype == pb.FLOAT32:
            return wire_array
        values = self._store.scratch_arena.allocate_array(length)
        self._downcasts.append((values, dtype, wire_array))
        return values

    def _resolve_input(self, length: int, dtype: DTypeLike) -> np.ndarray:
        array = self._resolve_array(length, dtype, self.inline_inputs)
        self.input_bytes += array.nbytes
        return array

    def _resolve_array(
        self, length: int, dtype: DTypeLike, inline_arrays: list[np.ndarray]
    ) -> np.ndarray:
        """Consume the next location: return a view of shared memory, or a new inline array."""
        location = next(self._locations, None)
        if location is None:
            raise ValueError("malformed message: fewer array_locations than arrays")
        if self.input_bytes + self.output_bytes + 4 * length > _MAX_REQUEST_BYTES:
            raise ValueError(
                "one push or pull may not take more than half of a server's memory "
                f"({_MAX_REQUEST_BYTES} bytes)"
            )
        if location != INLINE:
            return self._worker_arena.get_array(location, length, dtype)
        inline_arrays.append(array := self._store.scratch_arena.allocate_array(length, dtype))
        return array


def _unpack_table_ids(packed_ids: bytes) -> tuple[int, ...]:
    return tuple(np.frombuffer(packed_ids, np.uint32).tolist()) if packed_ids else ()


def _validate_hyperparameters(hyperparameters: bytes, table_count: int) -> bytes:
    if len(hyperparameters) != table_count * HYPERPARAMETER_BYTES:
        raise ValueError(
            f"malformed message: {len(hyperparameters)} bytes of hyperparameters, expected "
            f"{table_count * HYPERPARAMETER_BYTES}"
        )
    return hyperparameters
