"""The RPCs of serving.proto, and the limits and the token that both ends share."""

import dataclasses

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.generated import serving_pb2
from psstrategy.transport.rpc.methods import StreamMethod, UnaryMethod
from psstrategy.transport.security import ConnectionConfig, TokenSource

SERVICE_NAME = serving_pb2.DESCRIPTOR.services_by_name["Reader"].full_name

READ: UnaryMethod[serving_pb2.ReadRequest, serving_pb2.ReadResponse] = UnaryMethod(
    f"/{SERVICE_NAME}/Read", serving_pb2.ReadRequest, serving_pb2.ReadResponse
)
OPEN_DATA_SOCKET: StreamMethod[pb.DataSocketRequest, pb.DataSocketOffer] = StreamMethod(
    f"/{SERVICE_NAME}/OpenDataSocket", pb.DataSocketRequest, pb.DataSocketOffer
)

MAX_REQUEST_ID_COUNT = 1 << 20
MAX_RESPONSE_ARRAY_BYTES = 2_000_000_000
"""A protobuf message holds less than 2 GiB."""

_TOKEN_SOURCE = TokenSource("PSSTRATEGY_SERVING_TOKEN", "serving-token")


def read_serving_config(token: str | None = None) -> ConnectionConfig:
    """A job's token allows writes, so scorers get another one. A reader belongs to no job."""
    return dataclasses.replace(ConnectionConfig.from_env(_TOKEN_SOURCE, token), job_id="")
