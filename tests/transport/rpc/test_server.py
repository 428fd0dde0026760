import contextlib
import dataclasses

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psstrategy as ps
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.options import PROTOCOL_VERSION
from psstrategy.worker import WorkerConfig
from tests.cluster import Cluster, reserve_address

IS_STREAMING_PER_PATH = {
    f"/{service.full_name}/{method.name}": method.client_streaming
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def call_and_get_error(address, path, token, version):
    metadata = [("psstrategy-protocol", version)]
    if token is not None:
        metadata.append(("authorization", f"Bearer {token}"))
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
        next(channel.stream_stream(path)(iter(()), metadata=metadata))
    return raised.value


def test_every_rpc_of_the_proto_is_declared():
    declarations = [
        value.stream_method if isinstance(value, methods.ChunkedMethod) else value
        for value in vars(methods).values()
    ]
    assert {
        method.path: isinstance(method, methods.StreamMethod)
        for method in declarations
        if isinstance(method, methods.Method)
    } == IS_STREAMING_PER_PATH


@pytest.mark.parametrize(
    ("token", "version", "expected_code"),
    [
        (None, PROTOCOL_VERSION, "UNAUTHENTICATED"),
        ("wrong", PROTOCOL_VERSION, "UNAUTHENTICATED"),
        ("valid", "0", "PERMISSION_DENIED"),
    ],
)
def test_every_rpc_checks_token_and_version_before_reading_a_message(token, version, expected_code):
    with Cluster() as cluster:
        token = cluster.connection_config.token if token == "valid" else token
        for path in IS_STREAMING_PER_PATH:
            error = call_and_get_error(cluster.addresses[0], path, token, version)
            assert error.code().name == expected_code, path


@pytest.mark.parametrize("method", ["Coordinator/Join", "Coordinator/Poll", "Shard/Reset"])
def test_first_calls_of_protocol_1_get_the_version_error(method):
    with Cluster() as cluster:
        path = f"/psstrategy.v1.{method}"
        error = call_and_get_error(cluster.addresses[0], path, cluster.connection_config.token, "1")
    assert error.code().name == "PERMISSION_DENIED"
    assert error.details().startswith(f"psstrategy: this server uses protocol {PROTOCOL_VERSION}")


def test_health_service_needs_no_token():
    with Cluster() as cluster, grpc.insecure_channel(cluster.addresses[0]) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_worker_of_another_job_is_refused():
    with Cluster() as cluster, pytest.raises(ps.RefusedError, match="another job"):
        config = dataclasses.replace(cluster.connection_config, token="other")
        ps.connect(worker_config=WorkerConfig(cluster.addresses, 0, 1, config))


def test_second_server_cannot_share_the_port():
    with Cluster() as cluster:
        first_server = cluster._exit_stacks[0]
        with pytest.raises(ps.JobError, match="port is in use"):
            cluster.start(0)
        cluster._exit_stacks[0] = first_server


def test_proxy_environment_variables_are_ignored(monkeypatch):
    with contextlib.ExitStack() as stack:
        refusing_address = reserve_address(stack)
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://{refusing_address}")
        monkeypatch.delenv("no_proxy", raising=False)
        with ps.connect() as job:
            assert job.dense("w", [1.0], ps.optim.SGD()).pull() == 1
