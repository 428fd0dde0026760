"""Every RPC of the .proto, with its Python types.

A client passes one of these constants to a channel, and a service binds its handler to it. mypy
checks the request and response types at both ends.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc.large_messages import join_chunks_async, split_message
from psstrategy.transport.serialization import parse_header

Request = TypeVar("Request")
Response = TypeVar("Response")
Received_co = TypeVar("Received_co", covariant=True)
Sent_contra = TypeVar("Sent_contra", contravariant=True)


class ServerStream(Protocol[Received_co, Sent_contra]):
    """The server's side of a bidirectional stream."""

    async def read(self) -> Received_co:
        """Raises ConnectionClosedError when the client has closed the stream."""

    async def write(self, response: Sent_contra, /) -> None: ...


@dataclass(frozen=True)
class Method(Generic[Request, Response]):
    """Without message types, the method carries messages that are already serialized."""

    path: str
    request_type: type[Message] | None
    response_type: type[Message] | None

    def get_client_serializers(self) -> tuple[Any, Any]:
        """gRPC's `request_serializer` and `response_deserializer`."""
        if self.request_type is None or self.response_type is None:
            return None, None
        return self.request_type.SerializeToString, self.response_type.FromString

    def get_server_serializers(self) -> tuple[Any, Any]:
        """gRPC's `request_deserializer` and `response_serializer`."""
        if self.request_type is None or self.response_type is None:
            return None, None
        return self.request_type.FromString, self.response_type.SerializeToString


@dataclass(frozen=True)
class BoundMethod:
    method: Method[Any, Any]
    handler: Callable[[Any], Awaitable[Any]]


class UnaryMethod(Method[Request, Response]):
    def bind(self, handler: Callable[[Request], Awaitable[Response]]) -> BoundMethod:
        return BoundMethod(self, handler)


class StreamMethod(Method[Request, Response]):
    def bind(
        self, handler: Callable[[ServerStream[Request, Response]], Awaitable[None]]
    ) -> BoundMethod:
        return BoundMethod(self, handler)


RequestMessage = TypeVar("RequestMessage", bound=Message)
ResponseMessage = TypeVar("ResponseMessage", bound=Message)


@dataclass(frozen=True)
class ChunkedMethod(Generic[RequestMessage, ResponseMessage]):
    """A unary call whose messages travel in chunks, so that they may have any size."""

    stream_method: StreamMethod[BytesValue, BytesValue]
    request_type: type[RequestMessage]
    response_type: type[ResponseMessage]

    def bind(self, handler: Callable[[RequestMessage], Awaitable[ResponseMessage]]) -> BoundMethod:
        async def serve_stream(stream: ServerStream[BytesValue, BytesValue]) -> None:
            request = parse_header(await join_chunks_async(stream.read), self.request_type)
            for chunk in split_message(await handler(request)):
                await stream.write(chunk)

        return self.stream_method.bind(serve_stream)


# Each RPC but the chunked ones has a request type of its own, which therefore identifies it.
_PATH_PER_SIGNATURE = {
    (method.input_type.full_name, method.output_type.full_name): (
        f"/{service.full_name}/{method.name}"
    )
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def _get_path(request_type: type[Message], response_type: type[Message]) -> str:
    signature = request_type.DESCRIPTOR.full_name, response_type.DESCRIPTOR.full_name
    return _PATH_PER_SIGNATURE[signature]


def _declare_unary(
    request_type: type[RequestMessage], response_type: type[ResponseMessage]
) -> UnaryMethod[RequestMessage, ResponseMessage]:
    return UnaryMethod(_get_path(request_type, response_type), request_type, response_type)


def _declare_stream(
    request_type: type[RequestMessage], response_type: type[ResponseMessage]
) -> StreamMethod[RequestMessage, ResponseMessage]:
    return StreamMethod(_get_path(request_type, response_type), request_type, response_type)


def _declare_chunked(
    name: str, request_type: type[RequestMessage], response_type: type[ResponseMessage]
) -> ChunkedMethod[RequestMessage, ResponseMessage]:
    path = f"/{pb.DESCRIPTOR.services_by_name['Coordinator'].full_name}/{name}"
    return ChunkedMethod(StreamMethod(path, BytesValue, BytesValue), request_type, response_type)


# The Shard service. `chunks` serializes the messages of PushPull, to avoid copies of their arrays.
PUSH_PULL: StreamMethod[bytes, bytes] = StreamMethod(
    _get_path(pb.PushPullRequest, pb.PushPullResponse), None, None
)
RESET = _declare_unary(pb.ResetRequest, pb.ResetResponse)
ADD_TABLE = _declare_unary(pb.AddTableRequest, Empty)
PAUSE_COMMITS = _declare_unary(pb.PauseCommitsRequest, pb.PauseCommitsResponse)
ROLL_FORWARD = _declare_unary(pb.RollForwardRequest, Empty)
RESUME_COMMITS = _declare_unary(pb.ResumeCommitsRequest, Empty)
READ_PROGRESS = _declare_unary(pb.ReadProgressRequest, pb.ReadProgressResponse)
LIST_PENDING_PUSHES = _declare_unary(pb.ListPendingPushesRequest, pb.ListPendingPushesResponse)
WAIT_FOR_CHECKPOINT_PART = _declare_unary(
    pb.WaitForCheckpointPartRequest, pb.WaitForCheckpointPartResponse
)
GET_STATS = _declare_unary(pb.GetStatsRequest, pb.GetStatsResponse)
SAMPLE_GRADIENT_NOISE = _declare_unary(
    pb.SampleGradientNoiseRequest, pb.SampleGradientNoiseResponse
)
SHUTDOWN = _declare_unary(pb.ShutdownRequest, Empty)

# The StorageRelay service.
RELAY_STORAGE = _declare_stream(pb.StorageResponse, pb.StorageRequest)

# The Coordinator service.
JOIN = _declare_unary(pb.JoinRequest, pb.JoinResponse)
HEARTBEAT = _declare_stream(pb.HeartbeatRequest, pb.HeartbeatResponse)
DECLARE_TABLE = _declare_unary(pb.DeclareTableRequest, pb.DeclareTableResponse)
WAIT_AT_SYNC_POINT = _declare_unary(pb.WaitAtSyncPointRequest, pb.WaitAtSyncPointResponse)
WAIT_AT_COLLECTIVE = _declare_chunked(
    "WaitAtCollective", pb.WaitAtSyncPointRequest, pb.WaitAtSyncPointResponse
)
RESTORE_COLLECTIVE_RESULTS = _declare_chunked(
    "RestoreCollectiveResults", pb.RestoreCollectiveResultsRequest, Empty
)
LEASE_BATCHES = _declare_unary(pb.LeaseBatchesRequest, pb.LeaseBatchesResponse)
COMMIT_ROW_WRITE = _declare_unary(pb.CommitRowWriteRequest, pb.CommitRowWriteResponse)
DECLARE_SOURCE = _declare_unary(pb.DeclareSourceRequest, pb.DeclareSourceResponse)
LEASE_SPLITS = _declare_unary(pb.LeaseSplitsRequest, pb.LeaseSplitsResponse)
DECLARE_EVALUATION = _declare_unary(pb.DeclareEvaluationRequest, Empty)
GET_EVALUATION_PLAN = _declare_unary(pb.GetEvaluationPlanRequest, pb.EvaluationPlan)
LEAVE = _declare_unary(pb.LeaveRequest, Empty)
SAVE_CHECKPOINT = _declare_unary(pb.SaveCheckpointRequest, pb.SaveCheckpointResponse)
POLL = _declare_unary(pb.PollRequest, pb.PollResponse)
STOP_JOB = _declare_unary(pb.StopJobRequest, Empty)
