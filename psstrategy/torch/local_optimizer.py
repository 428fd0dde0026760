"""A torch optimizer that the servers cannot run, and the tables that store its state."""

import contextlib
import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from psstrategy.tables.typed_values import count_words, decode_words, encode_words
from psstrategy.torch.embedding import TableWeight
from psstrategy.torch.optimizer_state import OptimizerStateAccessor
from psstrategy.worker import DenseTable, Job
from psstrategy.worker.table_handles import TypedTable

_HEADER_SHAPE = (2,)
# The JSON part of the state grows as its numbers get more digits.
_MIN_SPARE_SIZE = 1024


class LocalOptimizer:
    """Steps on the worker. Its state travels with pushes, so checkpoints match the parameters.

    The table `name` has the state's version and the size of the table that holds it, which is
    `name.SIZE`. A state that outgrows its table gets a larger one. Version 0 is the initial state.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        optimizer: torch.optim.Optimizer,
        name_per_parameter: Mapping[torch.Tensor, str],
        new_parameters: Container[torch.Tensor],
    ) -> None:
        self.optimizer, self._name, self._client = optimizer, name, job.step_client
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.requires_closure = closure is not None and closure.default is closure.empty
        self.is_running = False
        """Whether the current call of the optimizer's `step` or `load_state_dict` is from here."""
        self._accessor = OptimizerStateAccessor(optimizer, name_per_parameter)
        self._header_table = self._client.declare_opaque_table(
            name, count_words("int64", _HEADER_SHAPE)
        )
        self._table_per_size: dict[int, TypedTable] = {}
        self._version, self._table_size, self._is_stale = 0, 0, False
        self._has_stepped = False
        self._buffer = np.empty(0, np.float32)
        self.record_initial_state()
        self._new_parameters, self._first_version = new_parameters, self._read_header()[0]
        self.load_newer_state()

    def record_initial_state(self) -> None:
        """Keep the present state for a rollback to before the first step."""
        if not self._version:
            with self._hide_table_weights():
                self._initial_state = np.concatenate(self._accessor.encode_state(), axis=None)

    def record_new_groups(self) -> None:
        """A resumed script may add a group whose state is stored, if it has not stepped yet."""
        self._is_stale |= self._version > 0 and not self._has_stepped

    def invalidate_state(self) -> None:
        """The local state may differ from the servers' one of the same version."""
        self._is_stale = True

    def reload_if_stale(self) -> None:
        if self._is_stale:
            self.load_newer_state()

    def load_newer_state(self) -> bool:
        """Load the servers' state unless this worker has it. Returns whether it did."""
        version, table_size = self._read_header()
        if version == self._version and not self._is_stale:
            return False
        values = self._get_table(table_size).pull() if version else None
        with self._hide_table_weights():
            self._accessor.load_state(self._initial_state)
            if values is not None:
                # A warm start's state does not belong to the parameters that it excluded.
                is_first = version == self._first_version
                self._accessor.load_state(values, self._new_parameters if is_first else ())
        self._version, self._table_size, self._is_stale = version, table_size, False
        return True

    def run_step(self, closure: Callable[[], Any] | None) -> None:
        self._has_stepped = True
        with self._hide_table_weights(), self._accessor.watch_step():
            if closure:
                self.optimizer.step(closure)
            else:
                self.optimizer.step()

    def encode_state(self, reuses_buffer: bool) -> dict[DenseTable, np.ndarray]:
        """Return the assignments that store the state as the next version."""
        with self._hide_table_weights():
            parts = self._accessor.encode_state()
        size = sum(part.size for part in parts)
        if (
            size > self._table_size
        ):  # Another worker may have declared a table that is large enough.
            self._table_size = max(self._table_size, self._read_header()[1])
        if size > self._table_size:
            # Outgrown tables are not freed, so geometric growth bounds their total.
            self._table_size = max(size + size // 64 + _MIN_SPARE_SIZE, self._table_size * 3 // 2)
        if not reuses_buffer or len(self._buffer) != self._table_size:
            self._buffer = np.zeros(self._table_size, np.float32)
        np.concatenate(parts, axis=None, out=self._buffer[:size])
        header = encode_words(np.array([self._version + 1, self._table_size], np.int64))
        return {self._header_table: header, self._get_table(self._table_size): self._buffer}

    def record_stored_state(self) -> None:
        """A push has stored the state after this worker's latest step."""
        self._version += 1

    def _read_header(self) -> list[int]:
        return decode_words(self._header_table.pull(), "int64", _HEADER_SHAPE).tolist()

    def _get_table(self, size: int) -> TypedTable:
        if size not in self._table_per_size:
            name = f"{self._name}.{size}"
            self._table_per_size[size] = self._client.declare_opaque_table(
                name, size, is_optional=True
            )
        return self._table_per_size[size]

    @contextlib.contextmanager
    def _hide_table_weights(self) -> Iterator[None]:
        """Embeddings are in the groups only for `GradScaler`: the servers update their rows."""
        originals = [
            (group["params"], group["params"][:])
            for group in self.optimizer.param_groups[:]
            if any(isinstance(tensor, TableWeight) for tensor in group["params"])
        ]
        for tensors, original in originals:
            # In place, because LBFGS keeps a reference to the list.
            tensors[:] = [tensor for tensor in original if not isinstance(tensor, TableWeight)]
            for tensor in set(original).difference(tensors):
                self.optimizer.state.pop(tensor, None)
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False
            for tensors, original in originals:
                tensors[:] = original
