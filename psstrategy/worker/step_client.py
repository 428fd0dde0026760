"""The parts of a step that a framework's optimizer needs besides `Job.push`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from psstrategy.consistency.worker_state import PushAction, WorkerState
from psstrategy.optim import SGD
from psstrategy.tables import DenseSpec
from psstrategy.tables.typed_values import OPAQUE_DTYPE, encode_words
from psstrategy.transport.errors import SessionInterruptedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker import validation
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.client.push_options import PushOptions
from psstrategy.worker.client.reduction import Reduction
from psstrategy.worker.session.manager import PushOutcome, SessionManager
from psstrategy.worker.step_timer import StepTimer
from psstrategy.worker.table_handles import DenseTable, TypedTable
from psstrategy.worker.table_reader import TableReader

PushFunction = Callable[[Mapping[Any, Any], Any, Any, PushOptions | None], PushOutcome]


class StepClient:
    """`Job.step_client`. A sync step of an optimizer that runs on the workers is:

    1. `reduce_gradients`, which changes no table
    2. the optimizer's step on the mean, on every worker
    3. `push`, with that reduction and the leader's new values; on `ABORTED`, again from 1
    """

    def __init__(
        self,
        guard: CallGuard,
        manager: SessionManager,
        state: WorkerState,
        reader: TableReader,
        timer: StepTimer,
        push_step: PushFunction,
    ) -> None:
        self._guard, self._manager, self._state = guard, manager, state
        self._reader, self._timer, self._push_step = reader, timer, push_step

    @property
    def global_step(self) -> int:
        return self._manager.global_step

    @property
    def training_worker_count(self) -> int:
        """In sync: the live workers that had begun to train, at the latest push. Else 0."""
        return self._manager.get_session().shard_client.training_worker_count

    def declare_typed_table(self, name: str, initial: np.ndarray) -> TypedTable:
        return self._declare_table(name, initial.shape, initial.dtype.name, encode_words(initial))

    def declare_opaque_table(self, name: str, size: int, is_optional: bool = False) -> TypedTable:
        """Declare `size` float32 zeros that checkpoints have and exports omit."""
        zeros = np.zeros(size, np.float32)
        return self._declare_table(name, (size,), OPAQUE_DTYPE, zeros, is_optional)

    def pull_typed_tables(self, tables: tuple[TypedTable, ...]) -> list[np.ndarray]:
        """In one round trip. The values lack this worker's queued and accumulated pushes."""
        return self._reader.pull_typed_tables(tables)

    def reduce_gradients(
        self,
        gradients: Mapping[Any, Any],
        mean_tables: tuple[DenseTable, ...],
        *,
        loss: float,
        weight: float | None,
        index: int,
        computes_norm: bool,
    ) -> Reduction:
        """Wait for the round's mean of `mean_tables`, and the norm of the mean of all `gradients`.

        `index` counts the reductions of one step. After an invalid result, push it at once.
        """
        message = pb.ReductionRequest(index=index, loss=loss, computes_norm=computes_norm)
        weight = None if weight is None else validation.validate_weight(weight)
        return self._guard.run_call(self._reduce_gradients, gradients, mean_tables, weight, message)

    def push(
        self, gradients: Mapping[Any, Any], loss: Any, weight: Any, options: PushOptions | None
    ) -> PushOutcome:
        """`Job.push` with `options`."""
        return self._guard.run_call(self._push_step, gradients, loss, weight, options)

    def _declare_table(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        words: np.ndarray,
        is_optional: bool = False,
    ) -> TypedTable:
        optimizer = SGD()  # It has no state, and never runs.
        spec = DenseSpec(name, shape, optimizer.get_state_layout(), dtype)
        table = TypedTable(self._reader, spec, optimizer)
        table.is_optional = is_optional
        self._guard.run_call(self._manager.declare_table, table, words)
        return table

    def _reduce_gradients(
        self,
        gradients: Mapping[Any, Any],
        mean_tables: tuple[DenseTable, ...],
        weight: float | None,
        message: pb.ReductionRequest,
    ) -> Reduction:
        manager, state = self._manager, self._state
        self._timer.begin_call(is_push=True)
        weight, _ = state.compute_push_weight(weight)
        if manager.prepare_push() is not PushAction.SEND:
            return Reduction()
        communicator = manager.get_session().communicator
        try:
            reduction = communicator.reduce(
                communicator.pack_gradients(gradients, state.worker_step),
                weight,
                message,
                mean_tables,
            )
        except SessionInterruptedError as cause:
            manager.rejoin(cause)
            return Reduction()
        self._timer.end_call(is_pull=True)
        return reduction
