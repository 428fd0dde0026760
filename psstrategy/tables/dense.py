"""One shard's slices of the dense tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psstrategy import kernels
from psstrategy.kernels.optimizer_layout import COEFFICIENT_COUNT, RULE_ADD
from psstrategy.kernels.thread_pool import KernelThreadPool, parallel_for
from psstrategy.optim.update_rules import HYPERPARAMETER_BYTES, parse_dense_update_rule
from psstrategy.tables.allocation import allocate_zeros
from psstrategy.tables.flat_arrays import flatten_input, flatten_output

_MAX_CACHED_SELECTIONS = 256


class DenseState(NamedTuple):
    values: np.ndarray  # [size]
    state: np.ndarray  # [state_array_count, size]
    update_count: int


class _SliceStorage:
    """One slice's values and optimizer state, at a fixed address."""

    def __init__(self, size: int, state_layout: dict[str, Any]) -> None:
        self.rule = parse_dense_update_rule(state_layout)
        # Each array starts on a cache line. Long arrays are also padded, because addresses that
        # are a multiple of 4 KiB apart map to the same cache sets.
        stride = -(-size // 16) * 16 + 272 * (size >= 16_384)
        array_count = 1 + self.rule.state_array_count
        buffer = allocate_zeros(array_count * stride, np.float32)
        self.address, self.stride_bytes = buffer.ctypes.data, 4 * stride
        self.arrays = buffer.reshape(array_count, stride)[:, :size]  # The values, then the state.
        if self.rule.initial_accumulator:
            self.arrays[1] = self.rule.initial_accumulator
        self.update_counter = np.zeros(1, np.int64)


class DenseSelection:
    """A sequence of slices, accessed as one flat array."""

    def __init__(self, slices: Sequence[_SliceStorage]) -> None:
        self.sizes = tuple(storage.arrays.shape[1] for storage in slices)
        self.size = sum(self.sizes)
        self._slices = slices  # Keeps the memory at `_addresses` allocated.
        self._offsets = np.cumsum((0, *self.sizes), dtype=np.int64)
        self._addresses = np.array([storage.address for storage in slices], np.int64)
        self._state_strides = np.array([storage.stride_bytes for storage in slices], np.int64)
        self._rules = np.array([storage.rule.code for storage in slices], np.int64)
        self._add_rules = np.full(len(slices), RULE_ADD, np.int64)
        self._update_count_addresses = np.array(
            [storage.update_counter.ctypes.data for storage in slices], np.int64
        )
        self._coefficients = np.zeros(len(slices) * COEFFICIENT_COUNT, np.float32)
        self._empty_output = np.empty(0, np.float32)

    def read(self, out: np.ndarray, thread_pool: KernelThreadPool | None = None) -> None:
        arguments = (self._addresses, self._offsets, flatten_output("out", out, self.size), False)
        parallel_for(thread_pool, kernels.copy_slices, arguments, self.size)

    def write(self, values: np.ndarray) -> None:
        values = flatten_input("values", values, self.size)
        kernels.copy_slices(self._addresses, self._offsets, values, True, 0, self.size)

    def apply_gradient(
        self,
        gradient: np.ndarray,
        hyperparameters: bytes,
        out: np.ndarray | None = None,
        thread_pool: KernelThreadPool | None = None,
    ) -> None:
        """Run one optimizer step per slice. `out` gets the new values, and may be `gradient`."""
        expected_bytes = HYPERPARAMETER_BYTES * len(self.sizes)
        if len(hyperparameters) != expected_bytes:
            raise ValueError(
                f"{len(self.sizes)} tables need {expected_bytes} bytes of hyperparameters, "
                f"not {len(hyperparameters)}"
            )
        arguments = self._build_step_arguments(self._rules, gradient, out)
        kernels.compute_coefficients(
            self._rules,
            self._update_count_addresses,
            np.frombuffer(hyperparameters),
            self._coefficients,
            False,
        )
        parallel_for(thread_pool, kernels.step_slices, arguments, self.size)

    def add_delta(
        self,
        delta: np.ndarray,
        out: np.ndarray | None = None,
        thread_pool: KernelThreadPool | None = None,
    ) -> None:
        """Add `delta` to the values. Optimizer state and update counts are unchanged."""
        arguments = self._build_step_arguments(self._add_rules, delta, out)
        parallel_for(thread_pool, kernels.step_slices, arguments, self.size)

    def _build_step_arguments(
        self, rules: np.ndarray, update: np.ndarray, out: np.ndarray | None
    ) -> tuple[np.ndarray, ...]:
        return (
            self._addresses,
            self._offsets,
            self._state_strides,
            rules,
            self._coefficients,
            flatten_input("the gradient or delta", update, self.size),
            self._empty_output if out is None else flatten_output("out", out, self.size),
        )


class DenseStore:
    """Slices by table id. A store and its selections are not thread-safe."""

    def __init__(self) -> None:
        self._slices: dict[int, _SliceStorage] = {}
        self._selections: dict[tuple[int, ...], DenseSelection] = {}

    def __contains__(self, table_id: int) -> bool:
        return table_id in self._slices

    def add_table(self, table_id: int, size: int, state_layout: dict[str, Any]) -> None:
        """Add a slice of `size` zeros."""
        if table_id in self._slices:
            raise ValueError(f"dense table {table_id} already has a slice on this shard")
        if size < 0:
            raise ValueError(f"dense table {table_id}: size must be at least 0, not {size}")
        self._slices[table_id] = _SliceStorage(size, state_layout)

    def select(self, table_ids: tuple[int, ...]) -> DenseSelection:
        selection = self._selections.get(table_ids)
        if selection is None:
            if len(set(table_ids)) != len(table_ids):
                raise ValueError(f"duplicate dense table id in {table_ids}")
            selection = DenseSelection([self._slices[table_id] for table_id in table_ids])
            if len(self._selections) == _MAX_CACHED_SELECTIONS:
                del self._selections[next(iter(self._selections))]
            self._selections[table_ids] = selection
        return selection

    def export_state(self, table_id: int) -> DenseState:
        storage = self._slices[table_id]
        update_count = int(storage.update_counter[0])
        return DenseState(storage.arrays[0].copy(), storage.arrays[1:].copy(), update_count)

    def load_state(self, table_id: int, dense_state: DenseState) -> None:
        storage = self._slices[table_id]
        expected_shapes = storage.arrays[0].shape, storage.arrays[1:].shape
        shapes = dense_state.values.shape, dense_state.state.shape
        if shapes != expected_shapes:
            raise ValueError(
                f"dense table {table_id} needs values and state of shapes {expected_shapes}, "
                f"not {shapes}"
            )
        storage.arrays[0], storage.arrays[1:], storage.update_counter[0] = dense_state

    def get_update_count(self, table_id: int) -> int:
        return self._slices[table_id].update_counter.item()

    def get_optimizer_state(self, table_id: int) -> np.ndarray:
        """Return a view of shape [state_array_count, size]."""
        return self._slices[table_id].arrays[1:]

    def set_optimizer_state(self, table_id: int, state: np.ndarray, update_count: int) -> None:
        storage = self._slices[table_id]
        storage.arrays[1:] = state.reshape(storage.arrays[1:].shape)
        storage.update_counter[0] = update_count

    def get_size_bytes(self, table_id: int) -> int:
        return self._slices[table_id].arrays.nbytes
