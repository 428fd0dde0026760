"""A session's calls of the coordinator."""

from collections.abc import Callable, Sequence

from psstrategy.consistency.collectives.call import CollectiveResult
from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.push_metadata import TrackedSnapshot
from psstrategy.consistency.sync_point import SyncPointWait
from psstrategy.consistency.worker_state import LoopRestartPoint, SyncPointResult
from psstrategy.errors import JobTimeoutError
from psstrategy.retry import RetryPolicy, call_with_retries
from psstrategy.tables import DenseSpec, SparseSpec
from psstrategy.transport.errors import SupersededError, UnreachableError, is_unreachable
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.collectives import (
    decode_collective_result,
    encode_collective_result,
)
from psstrategy.transport.messages.consistency import decode_epoch, encode_loop_id, encode_wait
from psstrategy.transport.messages.push_metadata import encode_tracked_snapshot
from psstrategy.transport.messages.tables import encode_table_spec
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.channel import Channel
from psstrategy.transport.rpc.methods import (
    ChunkedMethod,
    Request,
    RequestMessage,
    Response,
    ResponseMessage,
    UnaryMethod,
)
from psstrategy.worker.protocol_hooks import ProtocolHook, RequestPhase, run_hooks

_JOIN_RETRY_DELAY_SECONDS = 0.02


def join_job(channel: Channel, request: pb.JoinRequest, timeout_seconds: float) -> pb.JoinResponse:
    """Raises `JobTimeoutError` if the coordinator is unreachable for `timeout_seconds`."""
    delay_seconds = _JOIN_RETRY_DELAY_SECONDS
    # A rollback during the join is retried without a timeout, because the server is alive.
    rollback_policy = RetryPolicy(lambda error: isinstance(error, SupersededError), delay_seconds)
    unreachable_policy = RetryPolicy(is_unreachable, delay_seconds, timeout_seconds=timeout_seconds)

    def call_join() -> pb.JoinResponse:
        return call_with_retries(lambda: channel.call(methods.JOIN, request), rollback_policy)

    try:
        return call_with_retries(call_join, unreachable_policy, before_retry=channel.reconnect)
    except UnreachableError as error:
        raise JobTimeoutError(f"after {timeout_seconds:g} s, {error}") from None


class CoordinatorClient:
    """Its public attributes are the job's state as the coordinator last reported it."""

    def __init__(
        self, channel: Channel, join_response: pb.JoinResponse, hooks: Sequence[ProtocolHook]
    ) -> None:
        self.session_id, self.worker_count = join_response.session, join_response.worker_count
        self.should_drain = self.has_checkpoint = False
        self.required_global_step = 0
        self._channel, self._hooks = channel, hooks
        self._abort_reason: Exception | None = None

    def call(self, method: UnaryMethod[Request, Response], request: Request) -> Response:
        return self._send_request(request, lambda: self._channel.call(method, request))

    def _call_chunked(
        self, method: ChunkedMethod[RequestMessage, ResponseMessage], request: RequestMessage
    ) -> ResponseMessage:
        return self._send_request(request, lambda: self._channel.call_chunked(method, request))

    def _send_request(self, request: object, call_method: Callable[[], Response]) -> Response:
        run_hooks(self._hooks, RequestPhase.BEFORE_SEND, None, request)
        if self._abort_reason:
            raise self._abort_reason
        try:
            response = call_method()
        except UnreachableError as error:
            raise self._abort_reason or error from None
        run_hooks(self._hooks, RequestPhase.AFTER_RECEIVE, None, request)
        return response

    def declare_table(
        self,
        spec: DenseSpec | SparseSpec,
        is_before_training: bool,
        has_initialized: bool = False,
        has_initial_rows: bool = False,
    ) -> pb.DeclareTableResponse:
        request = pb.DeclareTableRequest(
            session=self.session_id,
            spec=encode_table_spec(spec),
            is_before_training=is_before_training,
            has_initialized=has_initialized,
            has_initial_rows=has_initial_rows,
        )
        return self.call(methods.DECLARE_TABLE, request)

    def wait_at_sync_point(
        self,
        wait: SyncPointWait,
        snapshot: TrackedSnapshot | None,
        has_pushed_outside_loop: bool,
        restart_point: LoopRestartPoint | None,
        loader_state: str,
        allows_repeats: bool,
    ) -> SyncPointResult:
        request = pb.WaitAtSyncPointRequest(
            session=self.session_id,
            wait=encode_wait(wait),
            tracked_state=encode_tracked_snapshot(snapshot),
            has_pushed_outside_loop=has_pushed_outside_loop,
            loop_start_state=_encode_restart_point(restart_point) if restart_point else None,
            loader_state=loader_state,
            allows_repeats=allows_repeats,
        )
        if wait.collective_call:
            response = self._call_chunked(methods.WAIT_AT_COLLECTIVE, request)
        else:
            response = self.call(methods.WAIT_AT_SYNC_POINT, request)
        self.required_global_step = response.required_global_step
        self.worker_count, start_state = response.worker_count, response.loop_start_state
        return SyncPointResult(
            response.has_batches,
            response.has_caught_up,
            response.is_active,
            response.global_step,
            response.worker_step,
            response.tracked_state,
            LoopRestartPoint(start_state.tracked_state, start_state.worker_step)
            if response.HasField("loop_start_state")
            else None,
            collective_result=decode_collective_result(response.collective_result)
            if wait.collective_call
            else None,
            is_behind_job=response.is_behind_job,
            epoch=decode_epoch(response.epoch),
            must_complete_batches=response.must_complete_batches,
        )

    def restore_collective_results(self, results: Sequence[CollectiveResult]) -> None:
        request = pb.RestoreCollectiveResultsRequest(
            session=self.session_id, results=map(encode_collective_result, results)
        )
        self._call_chunked(methods.RESTORE_COLLECTIVE_RESULTS, request)

    def lease_batches(self, batch_count: int) -> pb.LeaseBatchesResponse:
        request = pb.LeaseBatchesRequest(session=self.session_id, batch_count=batch_count)
        return self.call(methods.LEASE_BATCHES, request)

    def save_checkpoint(
        self,
        snapshot: TrackedSnapshot | None,
        tag: str = "",
        next_loop_id: LoopId = (0, 0),
        is_replay: bool = False,
    ) -> str:
        """Return the path. The last two arguments are for a tag."""
        request = pb.SaveCheckpointRequest(
            session=self.session_id,
            tracked_state=encode_tracked_snapshot(snapshot),
            tag=tag,
            next_loop_id=encode_loop_id(next_loop_id),
            is_replay=is_replay,
        )
        return self.call(methods.SAVE_CHECKPOINT, request).path

    def leave_job(self, is_finished: bool, final_heartbeat: pb.HeartbeatRequest) -> None:
        request = pb.LeaveRequest(
            session=self.session_id, is_finished=is_finished, final_heartbeat=final_heartbeat
        )
        self.call(methods.LEAVE, request)

    def record_heartbeat(self, response: pb.HeartbeatResponse) -> None:
        self.worker_count, self.should_drain = response.worker_count, response.should_drain
        self.has_checkpoint |= response.has_checkpoint

    def abort(self, reason: Exception) -> Exception:
        """Make later calls raise the first reason, which is returned. Thread-safe."""
        self._abort_reason = self._abort_reason or reason
        return self._abort_reason

    def close(self) -> None:
        # A raised exception references its frames and their arrays, so it is replaced.
        self._abort_reason = SupersededError("the session is closed")


def _encode_restart_point(restart_point: LoopRestartPoint) -> pb.LoopStartState:
    tracked_state, worker_step = restart_point
    return pb.LoopStartState(tracked_state=tracked_state, worker_step=worker_step)
