import itertools
import secrets
import traceback

import fsspec
import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import (
    CheckpointDirectory,
    CorruptCheckpointError,
    OwnershipError,
    export_checkpoint,
    load_export,
    ownership,
)
from psstrategy.checkpoint.inspection import inspect_checkpoints
from psstrategy.errors import CheckpointError
from tests.checkpoint.sharded_model import ShardedModel
from tests.support import s3_server
from tests.support.s3_server import ACCESS_DENIED, BUCKET, UNAVAILABLE, ErrorResponse


@pytest.fixture(scope="module")
def shared_proxy():
    with s3_server.serve_s3() as proxy:
        yield proxy


@pytest.fixture
def proxy(shared_proxy):
    yield shared_proxy
    shared_proxy.reset()


@pytest.fixture
def url(proxy):
    return f"s3://{BUCKET}/{secrets.token_hex(8)}"


@pytest.fixture
def model():
    return ShardedModel().train_step(range(20))


def fail_first_requests(fault, request_count, is_selected=lambda request: True):
    indices = itertools.count()
    return lambda request: fault if is_selected(request) and next(indices) < request_count else None


@pytest.mark.parametrize("name", ["job", "layers=[64,32]/lr=*"])
def test_credentials_limited_to_prefix_suffice_for_every_operation(proxy, url, model, name):
    url = f"{url}/{name}"
    prefix = url.removeprefix(f"s3://{BUCKET}/") + "/"
    proxy.select_fault = lambda request: (
        None if (request.key or request.list_prefix or "").startswith(prefix) else ACCESS_DENIED
    )
    directory = CheckpointDirectory(url)
    probe_name = directory.write_probe()
    assert CheckpointDirectory(url).has_probe(probe_name)
    directory.remove_probe(probe_name)
    directory.acquire_ownership("job")
    manifests = [model.train_step([1]).save_checkpoint(directory) for _ in range(3)]
    directory.release_ownership()
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()
    assert inspect_checkpoints(url)["newest_sound"] == manifests[-1].name
    for export_url in (export_checkpoint(url).path, url):
        assert np.array_equal(load_export(export_url).dense["w"].ravel(), model.read_dense("w")[0])
    assert all(request.key or request.list_prefix for request in proxy.requests)
    paths = fsspec.filesystem("s3").ls(url, refresh=True)
    expected_names = {manifests[1].name, manifests[2].name, "export.safetensors"}
    assert {path.rpartition("/")[2] for path in paths} == expected_names


def test_missing_bucket_is_reported_and_not_created(proxy):
    with pytest.raises(CheckpointError, match=r"s3://typo/job.*bucket does not exist"):
        CheckpointDirectory("s3://typo/job").write_probe()
    assert proxy.forward_request("HEAD", "/typo")[0] == 404


@pytest.mark.parametrize(
    "fault",
    [
        UNAVAILABLE,
        ErrorResponse(503, "SlowDown"),
        ErrorResponse(500, "InternalError"),
        ErrorResponse(502, "BadGateway"),
        ErrorResponse(429, "TooManyRequests"),
        ErrorResponse(400, "RequestTimeout"),
        s3_server.LOSE_RESPONSE,
        s3_server.TRUNCATE_RESPONSE,
    ],
    ids=lambda fault: getattr(fault, "code", fault),
)
def test_transient_fault_is_retried_for_every_request_type(proxy, url, model, fault):
    failed_types = set()

    def fail_each_type_once(request):
        request_type = request.method, request.key.rpartition(".")[2] if "." in request.key else ""
        if request_type in failed_types:
            return None
        failed_types.add(request_type)
        return fault

    proxy.select_fault = fail_each_type_once
    directory = CheckpointDirectory(url)
    model.save_checkpoint(directory)
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()
    expected_types = itertools.product(["PUT", "GET"], ["", "json", "safetensors"])
    assert failed_types == {*expected_types, ("DELETE", "")}


@pytest.mark.parametrize("fault", [UNAVAILABLE, s3_server.HANG], ids=["unavailable", "hang"])
def test_outage_raises_after_timeout_and_is_not_corruption(proxy, url, model, fault):
    directory = CheckpointDirectory(url)
    manifest = model.save_checkpoint(directory)
    directory.set_timeout(0.2)
    proxy.select_fault = lambda request: fault
    with pytest.raises(CheckpointError, match=r"cannot read s3://.* within 0\.2 s") as error_info:
        ShardedModel.from_checkpoint(directory, manifest)
    assert not isinstance(error_info.value, CorruptCheckpointError)


def test_permanent_error_is_not_retried(proxy, url):
    proxy.select_fault = lambda request: ACCESS_DENIED
    with pytest.raises(CheckpointError, match=r"cannot list s3://.*AccessDenied"):
        CheckpointDirectory(url).write_probe()
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("cache_layer", ["", "simplecache::"])
def test_changes_by_another_process_are_visible(proxy, url, model, cache_layer):
    directory = CheckpointDirectory(cache_layer + url)
    name = model.save_checkpoint(directory).name
    assert next(directory.list_candidates()).name == name
    other_client = fsspec.filesystem("s3", skip_instance_cache=True)
    other_client.pipe_file(f"{url}/.probe-0123456789abcdef", b"probe")
    assert directory.has_probe(".probe-0123456789abcdef")
    other_client.pipe_file(f"{url}/{name}/manifest.json", b"[]")
    assert "is not a manifest" in next(directory.list_candidates()).reason


def test_directory_placeholder_objects_are_ignored(proxy, url):
    assert proxy.forward_request("PUT", url.removeprefix("s3:/") + "/")[0] == 200
    assert CheckpointDirectory(url).validate_contents() is None


def test_export_loads_without_permission_to_list(proxy, url, model):
    model.save_checkpoint(CheckpointDirectory(url))
    export_url = export_checkpoint(url, f"{url}-exports/model.safetensors").path
    proxy.select_fault = lambda request: None if request.key else ACCESS_DENIED
    rows = load_export(export_url).lookup("items", [3])
    assert np.array_equal(rows, model.read_rows("items", [3]))
    proxy.reset()
    with pytest.raises(CheckpointError, match=r"model\.safetensors is a file"):
        CheckpointDirectory(export_url).write_probe()


def test_credentials_in_url_are_not_in_traceback(proxy):
    password = "first-half/second-half"
    with pytest.raises(CheckpointError) as error_info:
        CheckpointDirectory(f"s3://key-id:{password}@{BUCKET}/job").write_probe()
    assert "-half" not in "".join(traceback.format_exception(error_info.value))


def test_second_job_is_refused_despite_failed_renewals(proxy, url, monkeypatch):
    monkeypatch.setattr(ownership, "RENEWAL_INTERVAL_SECONDS", 0.05)
    owner = CheckpointDirectory(url)
    owner.acquire_ownership("first")
    proxy.select_fault = fail_first_requests(
        ACCESS_DENIED, 3, lambda request: request.method == "PUT"
    )
    with pytest.raises(OwnershipError, match="in use by another job"):
        CheckpointDirectory(url).acquire_ownership("second")
    owner.release_ownership()


def test_job_saves_through_outage_at_last_checkpoint_and_resumes(proxy, url):
    for expected_weight in (-1, -2):
        with ps.connect(checkpoint_dir=url) as job:
            weight = job.dense("weight", 0.0, ps.optim.SGD(lr=1))
            job.push({weight: 1.0})
            assert weight.pull() == expected_weight
            proxy.select_fault = fail_first_requests(UNAVAILABLE, 3)
    assert load_export(export_checkpoint(url).path).dense["weight"] == -2
