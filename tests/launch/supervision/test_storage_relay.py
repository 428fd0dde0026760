import contextlib
import errno
import os

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint, load_export
from psstrategy.launch.supervision.storage_relay import StorageRelayClient, execute_request
from psstrategy.server.shard import relay_file_system
from psstrategy.transport.generated import psstrategy_pb2 as pb
from tests.cluster import Cluster, strategy


@contextlib.contextmanager
def start_relayed_cluster(directory):
    cluster = Cluster(servers=2, checkpoint_dir=f"launcher://{directory}")
    with contextlib.ExitStack() as relays, cluster:
        for index, address in enumerate(cluster.addresses):
            relays.callback(
                StorageRelayClient(directory, index, address, cluster.connection_config).close
            )
        yield cluster


@pytest.mark.parametrize("lost_index", [0, 1])
def test_job_saves_prunes_and_rolls_back_through_the_launcher(lost_index, tmp_path, monkeypatch):
    monkeypatch.setattr(relay_file_system, "_CHUNK_BYTES", 4096)
    directory, ids = tmp_path / "saved [1] é", np.arange(3000)
    with start_relayed_cluster(directory) as cluster, cluster.connect() as job:
        rows = job.sparse("rows", 2, ps.optim.SGD(lr=1), init_std=0)
        for batch_index, _ in enumerate(job.batches(8, 1)):
            job.push({rows: ps.Rows(ids, -np.ones((3000, 2)))})
            if batch_index == 6:
                cluster.restart(lost_index)
            else:
                job.save()
        assert set(rows.pull(ids).ravel()) == {8}
    assert len(list(directory.iterdir())) < 7
    export_checkpoint(directory, tmp_path / "export.safetensors")
    assert set(load_export(tmp_path / "export.safetensors").lookup("rows", ids).ravel()) == {8}


def test_error_of_the_launchers_disk_reaches_the_script(tmp_path):
    (tmp_path / "file").touch()
    expected_error = pytest.raises(ps.CheckpointError, match="Not a directory on the launcher's")
    with start_relayed_cluster(tmp_path / "file" / "saved") as cluster, expected_error:
        cluster.connect()


def test_unreachable_launcher_is_reported(tmp_path):
    expected_error = pytest.raises(ps.CheckpointError, match=r"the launcher.* is unreachable")
    with Cluster(checkpoint_dir=f"launcher://{tmp_path}") as cluster, expected_error:
        cluster.connect(strategy(rpc_timeout_seconds=2))


@pytest.mark.parametrize("relative_path", ["../other", "../saved-2/other"])
def test_paths_outside_the_checkpoint_directory_are_refused(relative_path, tmp_path):
    (directory := tmp_path / "saved").mkdir()
    (directory / "file").touch()
    path, operations = os.fsencode(directory / relative_path), pb.StorageRequest.Operation
    requests = [pb.StorageRequest(operation=name, path=path) for name in operations.values()]
    source_path = os.fsencode(directory / "file")
    requests.append(pb.StorageRequest(operation="RENAME", path=source_path, target_path=path))
    responses = [execute_request(directory, request) for request in requests]
    assert {response.error_number for response in responses} == {errno.EACCES}
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "file"]
