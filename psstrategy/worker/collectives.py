"""`job.all_reduce` and `job.all_gather`."""

import secrets
import sys
from typing import Any

import numpy as np

from psstrategy.consistency.collectives.call import (
    GATHER,
    CollectiveCall,
    CollectiveId,
    CollectiveResult,
)
from psstrategy.consistency.collectives.history import CollectiveHistory
from psstrategy.consistency.collectives.matcher import describe_operation
from psstrategy.consistency.collectives.reduction import (
    REDUCE_OPERATIONS,
    ArrayPayload,
    decode_array,
    encode_array,
)
from psstrategy.consistency.mode_policy import CommunicatorKind, ModePolicy
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.errors import MismatchError
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.snapshots import SnapshotRecorder

MAX_ARRAY_BYTES = 256 << 20


class CollectiveClient:
    """For one thread at a time."""

    def __init__(
        self,
        manager: SessionManager,
        state: WorkerState,
        snapshots: SnapshotRecorder,
        policy: ModePolicy,
    ) -> None:
        self._manager, self._state, self._snapshots = manager, state, snapshots
        self._queues_pushes = policy.communicator_kind is CommunicatorKind.ASYNC
        self._history = CollectiveHistory()
        self._last_id = CollectiveId(state.next_loop_id, True, -1)
        self._has_taken_part = self._is_last_result_outdated = False
        manager.add_rejoin_callback(self._restore_results)

    @property
    def has_outdated_result(self) -> bool:
        """Whether the script is acting on a result after which the job has trained further."""
        return self._is_last_result_outdated and self._last_id.position == self._state.next_loop_id

    def reduce_array(self, value: Any, operation: str) -> Any:
        if operation not in REDUCE_OPERATIONS:
            raise ValueError(
                f"job.all_reduce: op must be one of {REDUCE_OPERATIONS}, not {operation!r}"
            )
        (payload,) = self._run_collective("job.all_reduce", operation, value, "biuf")
        return _decode_value(payload, value)

    def gather_arrays(self, value: Any) -> list[Any]:
        payloads = self._run_collective("job.all_gather", GATHER, value, "biufcSUmM")
        return [_decode_value(payload, value) for payload in payloads]

    def _run_collective(
        self, caller: str, operation: str, value: Any, dtype_kinds: str
    ) -> tuple[bytes, ...]:
        state, payload = self._state, _encode_value(caller, value, dtype_kinds)
        collective_id = CollectiveId(state.next_loop_id, state.loop is None, 0)
        if collective_id[:-1] == self._last_id[:-1]:
            collective_id = collective_id._replace(call_index=self._last_id.call_index + 1)
        may_be_replay = not (self._has_taken_part or state.push_count)
        call = CollectiveCall(
            collective_id, secrets.randbits(63), operation, payload, may_be_replay
        )
        result = self._manager.run_with_rejoin(lambda session: self._wait_for_result(session, call))
        self._last_id = result.collective_id
        self._has_taken_part |= result.has_call(call)
        if result.call_id_per_rank:
            self._history.add_result(result)
        self._validate_result(caller, call, result)
        return result.payloads

    def _wait_for_result(self, session: WorkerSession, call: CollectiveCall) -> CollectiveResult:
        state, collective_id = self._state, call.collective_id
        # The coordinator reassigns the samples of a worker that has left its loop by `break`.
        # Otherwise accumulated pushes and geo's deltas stay unsent, so that no step changes.
        may_have_left_loop = state.loop is None and collective_id[:-1] != self._last_id[:-1]
        if self._queues_pushes or may_have_left_loop:
            session.communicator.flush()
        snapshot = session.communicator.accumulated_snapshot
        release = self._manager.wait_at_sync_point(
            SyncPoint.COLLECTIVE,
            snapshot or self._snapshots.capture_if_reportable(),
            SyncPointWait(SyncPoint.COLLECTIVE, state.next_loop_id, collective_call=call),
        )
        assert release.collective_result is not None
        self._is_last_result_outdated = release.is_behind_job
        return release.collective_result

    def _validate_result(self, caller: str, call: CollectiveCall, result: CollectiveResult) -> None:
        if result.error:
            raise MismatchError(f"{caller}: {result.error}")
        if result.operation != call.operation:
            raise MismatchError(
                f"{caller}: this worker called {describe_operation(call.operation)} where the "
                f"job has completed {describe_operation(result.operation)}"
            )
        # With batches of their own, workers may have different numbers of steps.
        may_skip_calls = self._state.loop or self._state.has_pushed_outside_loop
        if result.absent_ranks and result.has_call(call) and not may_skip_calls:
            raise MismatchError(
                f"{caller}: worker {result.absent_ranks[0]} reached a barrier or a loop without "
                "this call; every worker must call the same collectives in the same order"
            )

    def _restore_results(self, session: WorkerSession) -> None:
        if results := self._history.list_results():
            session.coordinator.restore_collective_results(results)


def _encode_value(caller: str, value: Any, dtype_kinds: str) -> bytes:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return _encode_array(caller, ArrayPayload(array, is_tensor=True), dtype_kinds)
    if np.ma.is_masked(value):
        raise TypeError(f"{caller}: the array has masked elements; pass array.filled(value)")
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise TypeError(f"{caller}: the value is not an array: {error}") from None
    return _encode_array(caller, ArrayPayload(array, is_tensor=False), dtype_kinds)


def _encode_array(caller: str, payload: ArrayPayload, dtype_kinds: str) -> bytes:
    array = payload.array
    if array.dtype.kind not in dtype_kinds:
        raise TypeError(
            f"{caller}: expected a number, an array or a tensor, but the value has dtype "
            f"{array.dtype}"
        )
    if array.nbytes > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{caller}: the array takes {array.nbytes:,} bytes, over the limit of "
            f"{MAX_ARRAY_BYTES:,}: pass it in parts"
        )
    return encode_array(payload)


def _decode_value(payload: bytes, own_value: Any) -> Any:
    array, is_tensor = decode_array(payload)
    if not is_tensor:
        return array if array.ndim else array[()]
    import torch

    tensor = torch.from_numpy(array)
    if not isinstance(own_value, torch.Tensor):
        return tensor
    is_bfloat16 = own_value.dtype == torch.bfloat16 and tensor.dtype == torch.float32
    return tensor.to(own_value.device, torch.bfloat16 if is_bfloat16 else None)
