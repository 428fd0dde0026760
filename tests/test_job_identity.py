"""A process joins only the job, and takes only the rank, that it was started for."""

import dataclasses
import json
import os
import sys

import pytest

import psstrategy as ps
from psstrategy import job_environment
from psstrategy.worker import WorkerConfig
from tests.cluster import Cluster, reserve_address
from tests.launch.launched_job import LaunchedJob

# With an argument it trains and prints. Without, it also runs itself in three kinds of child.
NESTING_SCRIPT = """
import json, os, subprocess, sys
import psstrategy as ps
from psstrategy import fleet

def train(name, run_children=lambda: None):
    fleet.init()
    job = fleet.init_worker()
    weight, step_count = job.dense("weight", 0.0, ps.optim.SGD(lr=1)), 0
    for step_count, _ in enumerate(job.batches(12, 1), 1):
        job.push({weight: 1.0})
        if step_count == 1:
            run_children()
    print(json.dumps([name, job.strategy.mode, step_count, job.has_checkpoints]))
    fleet.stop_worker()

def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True)

if sys.argv[1:]:
    train(sys.argv[1])
else:
    run_python("-m", "psstrategy", "run", "--quiet", "train.py", "nested")
    train("worker", lambda: run_python("train.py", "child"))
"""
WORKER_ENVIRONMENT = {
    "PSSTRATEGY_SERVERS": "127.0.0.1:1",
    "PSSTRATEGY_RANK": "0",
    "PSSTRATEGY_WORKERS": "1",
    "PSSTRATEGY_INSTANCE_ID": "3",
    "PSSTRATEGY_STRATEGY": "async",
    "PSSTRATEGY_SILENCE": "5",
}
TORCHRUN_ENVIRONMENT = {"TORCHELASTIC_RUN_ID": "none", "MASTER_PORT": "1"}
PADDLE_ENVIRONMENT = {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "0"}


def connect_worker(cluster, rank=0, **fields):
    config = WorkerConfig(cluster.addresses, rank, cluster.workers, cluster.connection_config)
    return ps.connect(worker_config=dataclasses.replace(config, **fields))


def test_children_and_nested_launches_of_a_worker_run_their_own_jobs(tmp_path):
    stale_env = WORKER_ENVIRONMENT | TORCHRUN_ENVIRONMENT | PADDLE_ENVIRONMENT
    env = stale_env | {"PSSTRATEGY_STRATEGY": "", "PSSTRATEGY_CHECKPOINT_DIR": "saved"}
    options = ("--strategy=async", "--batch-size=4")
    job = LaunchedJob(tmp_path, *options, script=NESTING_SCRIPT, env=env)
    assert job.wait_for_exit() == 0, job.stderr
    assert list(map(json.loads, job.stdout.splitlines())) == [
        ["nested", "sync", 12, True],
        ["child", "sync", 12, False],
        ["worker", "async", 3, True],
    ]


@pytest.mark.parametrize(
    ("parent_env", "changes", "expected_names"),
    [
        (WORKER_ENVIRONMENT, {}, {"SILENCE"}),
        (WORKER_ENVIRONMENT, {"PSSTRATEGY_STRATEGY": "geo"}, {"SILENCE", "STRATEGY"}),
        (
            WORKER_ENVIRONMENT,
            {"PSSTRATEGY_RANK": "1"},
            {"SILENCE", "STRATEGY", "SERVERS", "RANK", "WORKERS"},
        ),
        (TORCHRUN_ENVIRONMENT, {}, {"MASTER_PORT"}),
        (TORCHRUN_ENVIRONMENT, {"MASTER_PORT": "2"}, set(TORCHRUN_ENVIRONMENT)),
        (PADDLE_ENVIRONMENT, {}, set()),
        (PADDLE_ENVIRONMENT, {"PADDLE_TRAINER_ID": "1"}, set(PADDLE_ENVIRONMENT)),
    ],
)
def test_child_keeps_only_the_variables_that_were_set_for_it(
    parent_env, changes, expected_names, monkeypatch
):
    record = job_environment.record_job_variables(parent_env, os.getppid())
    monkeypatch.setattr(os, "environ", parent_env | record | changes)
    job_environment.discard_ancestor_job()
    assert {name.removeprefix("PSSTRATEGY_") for name in os.environ} == expected_names


@pytest.mark.parametrize("owner_pid", [None, os.getpid()], ids=["wrapper", "owner"])
def test_rank_is_kept_under_a_wrapper_and_by_its_owner(owner_pid, monkeypatch):
    environment = WORKER_ENVIRONMENT | job_environment.record_job_variables(
        WORKER_ENVIRONMENT, owner_pid
    )
    monkeypatch.setattr(os, "environ", dict(environment))
    job_environment.discard_ancestor_job()
    assert os.environ == environment


@pytest.mark.parametrize("instance_id", [4, 5])
def test_second_or_outdated_process_of_a_rank_is_refused(instance_id, monkeypatch):
    with Cluster() as cluster, connect_worker(cluster, instance_id=5) as job:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", os.getppid)
            with pytest.raises(ps.RefusedError, match="has taken that rank"):
                connect_worker(cluster, instance_id=instance_id)
        job.push({})
        assert [event["kind"] for event in cluster.poll()["events"]] == ["joined"]


def test_worker_of_another_script_is_refused_unless_the_job_has_an_identity(tmp_path, monkeypatch):
    def read_origin(script_name, directory):
        monkeypatch.setattr(sys.modules["__main__"], "__file__", script_name, raising=False)
        monkeypatch.chdir(directory)
        return WorkerConfig.from_env().origin

    for name, value in (WORKER_ENVIRONMENT | {"XDG_CONFIG_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    origin = read_origin("/first.py", tmp_path)
    with Cluster() as cluster, connect_worker(cluster, origin=origin):
        for other_origin in (read_origin("/second.py", tmp_path), read_origin("/first.py", "/")):
            with pytest.raises(ps.RefusedError, match="set the same PSSTRATEGY_JOB_ID"):
                connect_worker(cluster, rank=1, origin=other_origin)
        connect_worker(cluster, rank=1, origin=origin).close()
    monkeypatch.setenv("PSSTRATEGY_JOB_ID", "sweep-1")
    assert read_origin("/second.py", tmp_path) == ""


def test_worker_with_another_job_id_is_refused():
    with Cluster() as cluster:
        connection_config = dataclasses.replace(cluster.connection_config, job_id="sweep-2 é")
        with pytest.raises(ps.RefusedError, match="PSSTRATEGY_JOB_ID"):
            connect_worker(cluster, connection_config=connection_config)


def test_server_of_a_running_job_is_not_reset_by_another_coordinator():
    with Cluster(servers=2) as cluster, cluster.connect() as job, Cluster() as other_cluster:
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        job.push({rows: ps.Rows(range(50), [[-1.0]] * 50)})
        other_cluster.stop(0)
        other_cluster.addresses = [reserve_address(other_cluster), cluster.addresses[1]]
        other_cluster.connection_config = cluster.connection_config
        other_cluster.start(0)
        with pytest.raises(ps.RefusedError, match="belongs to the job whose server 0 is at"):
            other_cluster.connect()
        assert set(rows.pull(range(50)).ravel()) == {1}
