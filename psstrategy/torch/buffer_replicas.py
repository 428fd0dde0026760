"""A model's buffers as local replicas of dense tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.errors import MismatchError
from psstrategy.optim import SGD
from psstrategy.strategy import Mode
from psstrategy.tables.typed_values import ADDITIVE_DTYPES, encode_words
from psstrategy.torch.arrays import to_exact_array, to_float32_array
from psstrategy.torch.model_tensors import BufferReference
from psstrategy.worker import DenseTable, Job
from psstrategy.worker.table_handles import TypedTable

_FLOAT32_SUBSETS = (torch.float32, torch.float16, torch.bfloat16)


class _BufferReplica:
    table: DenseTable

    def __init__(self, buffer: BufferReference) -> None:
        self.buffer, self._pulled_values = buffer, buffer.tensor.detach().clone()
        self.has_changed = False

    def is_modified(self) -> bool:
        # Values are compared, because BatchNorm's kernel does not increment the version counter.
        tensor = self.buffer.tensor
        self._pulled_values = self._pulled_values.to(tensor)
        return not tensor.equal(self._pulled_values)

    def is_outdated(self, server_values: np.ndarray) -> bool:
        return not np.array_equal(to_exact_array(self._pulled_values), server_values)

    def assign_values(self, values: np.ndarray) -> None:
        self.buffer.assign_values(values)
        self._pulled_values = self.buffer.tensor.detach().clone()


class _Float32Replica(_BufferReplica):
    """A buffer is updated by SGD with lr=1 on its negated change, so sync averages the changes.

    Stale changes at full weight could overshoot, so where it is safe the other modes replace the
    value instead: weight_decay=1 cancels the old one.
    """

    def __init__(self, job: Job, name: str, buffer: BufferReference) -> None:
        super().__init__(buffer)
        settings = job.strategy.resolve()
        can_replace = settings.mode is Mode.GEO or (
            settings.mode in (Mode.ASYNC, Mode.HALF_ASYNC)
            and (settings.merge_count, settings.wire_dtype) == (1, "float32")
            and not settings.enable_dc_asgd
        )
        is_counter = buffer.tensor.dtype in (torch.int32, torch.int64)  # It must accumulate.
        self._replaces_value = can_replace and not is_counter
        optimizer = SGD(lr=1, weight_decay=int(self._replaces_value))
        self.table = job.dense(name, to_float32_array(self._pulled_values), optimizer)

    def compute_gradient(self) -> np.ndarray | None:
        if not self.is_modified():
            return None
        if not (self.buffer.tensor.is_floating_point() or self.buffer.is_exact_in_float32()):
            raise ValueError(
                f"buffer {self.table.name!r} has outgrown float32, in which the checkpoint stores "
                "it: continue in a new checkpoint directory, with --init-from"
            )
        self.has_changed = True
        previous = 0 if self._replaces_value else to_float32_array(self._pulled_values)
        return previous - to_float32_array(self.buffer.tensor)


class _TypedReplica(_BufferReplica):
    """Counters accumulate, sync averages float64 changes, and all other values are replaced."""

    table: TypedTable

    def __init__(self, job: Job, name: str, buffer: BufferReference) -> None:
        super().__init__(buffer)
        self.table = job.step_client.declare_typed_table(name, to_exact_array(buffer.tensor))

    def compute_change(self, averages_floats: bool) -> tuple[np.ndarray, bool] | None:
        """Return the values to push, and whether they are to be added rather than assigned."""
        if not self.is_modified():
            return None
        spec = self.table.spec
        values, previous = (
            to_exact_array(tensor).astype(spec.dtype)
            for tensor in (self.buffer.tensor, self._pulled_values)
        )
        if values.shape != spec.shape:
            raise ValueError(
                f"buffer {spec.name!r} changed its shape from {spec.shape} to {values.shape}, but "
                "its table has a fixed shape: register it with persistent=False"
            )
        if values.tobytes() == previous.tobytes():  # It has a NaN.
            return None
        self.has_changed = True
        if spec.dtype in ADDITIVE_DTYPES and (averages_floats or values.dtype.kind == "i"):
            with np.errstate(all="ignore"):
                change = np.subtract(values, previous)
            if np.isfinite(change).all():
                return change, True
        return encode_words(values), False

    def record_push(self) -> None:
        self._pulled_values = self.buffer.tensor.detach().clone()


class BufferReplicas:
    """A step calls `prepare_push`, pushes the results, and calls `finish_push`."""

    def __init__(self, job: Job, buffers: Mapping[str, BufferReference]) -> None:
        self._job = job
        self._uses_rounds = get_mode_policy(job.strategy.resolve().mode).uses_rounds
        self._float_replicas: list[_Float32Replica] = []
        self._typed_replicas: list[_TypedReplica] = []
        self._pushed_replicas: list[_TypedReplica] = []
        for name, buffer in buffers.items():
            if buffer.is_storable():
                self._declare_table(name, buffer)
        self.gradient_tables = tuple(replica.table for replica in self._float_replicas)
        """The tables whose changes are pushed as gradients."""
        self.tables = (*self.gradient_tables, *(item.table for item in self._typed_replicas))

    def prepare_push(
        self,
        gradients: dict[Any, Any],
        assigned_values: dict[DenseTable, np.ndarray],
        added_values: dict[TypedTable, np.ndarray],
    ) -> None:
        """Add the buffers' changes to the arguments."""
        for replica in self._float_replicas:
            if (gradient := replica.compute_gradient()) is not None:
                gradients[replica.table] = gradient
        self._pushed_replicas = []
        averages_floats = self._uses_rounds and self._job.num_workers > 1
        for typed_replica in self._typed_replicas:
            if change := typed_replica.compute_change(averages_floats):
                values, is_added = change
                (added_values if is_added else assigned_values)[typed_replica.table] = values
                self._pushed_replicas.append(typed_replica)

    def finish_push(self, is_applied: bool, has_completed_step: bool) -> None:
        """Pull the buffers that can differ from the servers' values."""
        self._pull_float_replicas([item for item in self._float_replicas if item.has_changed])
        for replica in self._pushed_replicas:
            replica.record_push()
        if not is_applied:
            self._pull_typed_replicas(self._pushed_replicas)
        elif self._uses_rounds and has_completed_step and self._job.num_workers > 1:
            # This costs a round trip, which BatchNorm's count does not need: all workers add 1.
            self._pull_typed_replicas(
                [
                    replica
                    for replica in self._typed_replicas
                    if replica.has_changed and replica.buffer.attribute != "num_batches_tracked"
                ]
            )

    def refresh_values(self, keeps_writes: bool) -> None:
        """With `keeps_writes`, a buffer that only this worker has changed is not overwritten."""
        self._pull_float_replicas(self._float_replicas, keeps_writes)
        self._pull_typed_replicas(self._typed_replicas, keeps_writes)

    def _declare_table(self, name: str, buffer: BufferReference) -> None:
        if buffer.tensor.dtype in _FLOAT32_SUBSETS and buffer.is_exact_in_float32():
            self._float_replicas.append(_Float32Replica(self._job, name, buffer))
            return
        try:
            self._typed_replicas.append(_TypedReplica(self._job, name, buffer))
        except MismatchError:
            # A format 1 checkpoint has the buffer as float32 if that was exact, or else omits it.
            if buffer.is_exact_in_float32():
                self._float_replicas.append(_Float32Replica(self._job, name, buffer))

    def _pull_float_replicas(
        self, replicas: list[_Float32Replica], keeps_writes: bool = False
    ) -> None:
        if replicas:
            all_values = self._job.pull([replica.table for replica in replicas]).values()
            _assign_values(replicas, all_values, keeps_writes)

    def _pull_typed_replicas(
        self, replicas: list[_TypedReplica], keeps_writes: bool = False
    ) -> None:
        if replicas:
            tables = tuple(replica.table for replica in replicas)
            _assign_values(replicas, self._job.step_client.pull_typed_tables(tables), keeps_writes)


def _assign_values(
    replicas: Iterable[_BufferReplica], all_values: Iterable[np.ndarray], keeps_writes: bool
) -> None:
    for replica, values in zip(replicas, all_values, strict=True):
        if not (keeps_writes and replica.is_modified()) or replica.is_outdated(values):
            replica.assign_values(values)
