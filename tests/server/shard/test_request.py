import random

import grpc
import numpy as np
import pytest

import psstrategy as ps
from psstrategy.transport.errors import ConnectionClosedError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import methods
from tests.cluster import Cluster

HYPERPARAMETERS = ps.optim.SGD().pack_hyperparameters(0)
DENSE_PUSH = {
    "sequence_number": 9,
    "weight": 1,
    "dense_table_ids": bytes(4),
    "dense_hyperparameters": HYPERPARAMETERS,
}


@pytest.fixture(scope="module")
def job_and_table():
    with Cluster() as cluster, cluster.connect("half-async") as job:
        weight = job.dense("w", np.zeros(4), ps.optim.SGD())
        job.sparse("rows", 2, ps.optim.SGD())
        yield job, weight


def send_frames(job, *frames):
    """Send `frames` on a new stream, and return its final status code and details."""
    handshake = pb.PushPullRequest(
        handshake=pb.Handshake(session=job.probe.session_id, stream_index=7)
    )
    requests = iter([handshake.SerializeToString(), *frames])
    stream = job.probe.channels[0].open_stream(methods.PUSH_PULL, requests)
    try:
        while True:
            stream.read()
    except ConnectionClosedError:
        return "OK", ""
    except grpc.RpcError as error:
        return error.code().name, error.details()


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"staged_push": DENSE_PUSH, "array_locations": [-1], "chunk": bytes(20)}, "more bytes"),
        ({"staged_push": DENSE_PUSH, "chunk": bytes(16)}, "fewer array_locations"),
        (
            {"staged_push": DENSE_PUSH, "array_locations": [-1, -1], "chunk": bytes(16)},
            "more array_locations",
        ),
        ({"staged_push": DENSE_PUSH, "array_locations": [4096]}, "outside shared memory"),
        (
            {"staged_push": DENSE_PUSH | {"dense_hyperparameters": b"x"}, "array_locations": [-1]},
            "hyperparameters",
        ),
        ({"staged_push": DENSE_PUSH | {"weight": np.nan}, "array_locations": [-1]}, "weight"),
        (
            {
                "staged_push": DENSE_PUSH | {"dense_table_ids": b"\x07\0\0\0"},
                "array_locations": [-1],
            },
            "no table 7",
        ),
        (
            {
                "pull": {"lookups": [{"table_id": 1, "row_count": 2**60}]},
                "array_locations": [-1, -1],
            },
            "half of",
        ),
        (
            {"pull": {"lookups": [{"table_id": 0, "row_count": 1}]}, "array_locations": [-1, -1]},
            "no table 0",
        ),
        ({"commit_sequence_number": 5}, "not staged"),
        ({"new_segments": [{"pid": 2**31, "file_descriptor": 0}]}, "cannot map"),
    ],
)
def test_malformed_request_is_rejected_without_stopping_server(
    job_and_table, fields, expected_message
):
    job, weight = job_and_table
    code, details = send_frames(job, pb.PushPullRequest(**fields).SerializeToString())
    assert code == "INVALID_ARGUMENT" and expected_message in details
    assert not weight.pull().any()


def test_corrupt_frames_are_executed_or_rejected_without_a_crash(job_and_table):
    job, weight = job_and_table
    sparse_gradient = {"table_id": 1, "row_count": 2, "hyperparameters": HYPERPARAMETERS}
    pull = {
        "dense_table_ids": bytes(4),
        "lookups": [{"table_id": 1, "row_count": 1}],
        "usage_table_ids": [1],
    }
    request = pb.PushPullRequest(
        staged_push=DENSE_PUSH | {"sparse_gradients": [sparse_gradient]},
        pull=pull,
        array_locations=[-1] * 6,
    )
    request.chunk = bytes(56)
    valid_frame, rng = request.SerializeToString(), random.Random(0)
    assert send_frames(job, valid_frame)[0] == "OK"
    for _ in range(400):
        frame = bytearray(valid_frame)
        for _ in range(rng.randint(1, 3)):
            frame[rng.randrange(len(frame))] = rng.choice([0, 1, 2, 0x7F, 0xFF, rng.randrange(256)])
        code, details = send_frames(job, bytes(frame))
        assert code in ("OK", "INVALID_ARGUMENT"), details
    assert weight.pull().shape == (4,)
