"""The call metadata and gRPC options that clients and servers share."""

import os
import urllib.parse

from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.serialization import MAX_MESSAGE_BYTES

PROTOCOL_VERSION = "2"
AUTHORIZATION_KEY = "authorization"
VERSION_KEY = "psstrategy-protocol"
JOB_ID_KEY = "psstrategy-job-id"


def build_metadata(config: ConnectionConfig) -> dict[str, str]:
    return {
        AUTHORIZATION_KEY: f"Bearer {config.token}",
        VERSION_KEY: PROTOCOL_VERSION,
        JOB_ID_KEY: urllib.parse.quote(os.fsencode(config.job_id)),  # Metadata must be ASCII.
    }


def build_common_options(
    heartbeat_timeout: float, max_received_bytes: int = MAX_MESSAGE_BYTES
) -> list[tuple[str, int]]:
    """gRPC's own threads answer keepalive pings, so a peer that holds the GIL for minutes counts
    as alive, and a stopped process does not.
    """
    interval_ms = int(heartbeat_timeout * 1000 / 8)
    timeout_ms = int(heartbeat_timeout * 1000 * 7 / 8)
    return [
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.max_receive_message_length", max_received_bytes),
    ]
