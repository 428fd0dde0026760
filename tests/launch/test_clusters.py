import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from psstrategy.checkpoint import export_checkpoint, load_export
from psstrategy.launch import read_status
from tests.support import ledger_job
from tests.support.namespace_hosts import find_unmet_requirement, start_namespace_cluster
from tests.support.polling import wait_until
from tests.support.ray_cluster import RayCluster

NOTE = """it's "two  words" $HOME \\ é"""
JOB_PROCESS_PATTERN = re.compile(r"psstrategy.(serve|launch)|(ledger|idle).py")

STORAGE_ENV = {"AWS_SECRET_ACCESS_KEY": "dummy-aws-secret", "FSSPEC_S3_SECRET": "dummy-s3-secret"}
# While the job runs, it inspects the processes of its host, which include a server.
INSPECTION_SCRIPT = """
import json, pathlib, psutil
import psstrategy as ps

with ps.connect() as job:
    processes = [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"]]
    server = next(process for process in processes if "--supervised" in process.info["cmdline"])
    pathlib.Path("results").mkdir()
    pathlib.Path("results/model.bin").write_bytes(bytes(range(256)) * 40_000)
    report = {
        "working_dir": str(pathlib.Path.cwd()),
        "server_env": server.environ(),
        "command_lines": [" ".join(process.info["cmdline"]) for process in processes],
    }
    pathlib.Path("results/report.json").write_text(json.dumps(report))
"""


@pytest.fixture
def working_dir(tmp_path):
    (tmp_path / "work").mkdir()
    shutil.copy(ledger_job.__file__, tmp_path / "work" / "ledger.py")
    return tmp_path / "work"


def start_cluster(required_feature, directory, host_count):
    if reason := find_unmet_requirement(required_feature):
        pytest.skip(reason)
    return start_namespace_cluster(directory, host_count)


def run_ledger_job(cluster, options, working_dir):
    """Assert that each sample was trained once over TLS and saved. Returns the results."""
    launcher = cluster.start_launcher(*options, "ledger.py", "--note", NOTE, cwd=working_dir)
    stdout, stderr = launcher.communicate(timeout=150)
    assert launcher.returncode == 0, stderr
    results = sorted(map(json.loads, stdout.splitlines()), key=lambda result: result["rank"])
    for result in results:
        assert (result["ledger"], result["tls"], result["note"]) == ([[1, 600]], True, NOTE)
    checkpoint_directory = re.search(r"checkpoint +step 60 in (.*)", stderr)[1]
    export_checkpoint(checkpoint_directory, working_dir.parent / "export.safetensors")
    assert set(load_export(working_dir.parent / "export.safetensors").dense["ledger"]) == {1}
    return results


def check_outputs_and_storage_settings(cluster, options, working_dir, monkeypatch):
    """Returns the worker's working directory."""
    (working_dir / "inspect_host.py").write_text(INSPECTION_SCRIPT)
    for name, value in STORAGE_ENV.items():
        monkeypatch.setenv(name, value)  # After the cluster's daemons have started without them.
    launcher = cluster.start_launcher(*options, "--workers=1", "inspect_host.py", cwd=working_dir)
    stderr = launcher.communicate(timeout=150)[1]
    assert launcher.returncode == 0, stderr
    assert (working_dir / "results/model.bin").read_bytes() == bytes(range(256)) * 40_000
    report = json.loads((working_dir / "results/report.json").read_text())
    assert report["server_env"].items() >= STORAGE_ENV.items()
    assert not [line for line in report["command_lines"] if "dummy-" in line]
    return Path(report["working_dir"])


def list_job_processes(cluster):
    return [
        command_line
        for host in [cluster.launcher_host, *cluster.hosts]
        for command_line in host.list_command_lines()
        if JOB_PROCESS_PATTERN.search(command_line)
    ]


def test_job_trains_over_ssh_and_exits_with_its_launcher(tmp_path, working_dir, monkeypatch):
    with start_cluster("sshd", tmp_path, host_count=3) as cluster:
        (working_dir / "psstrategy-runs").mkdir()
        for host in cluster.hosts:  # The hosts do not share the run directory.
            host.run_shell(f"mount -t tmpfs tmpfs {working_dir}/psstrategy-runs")
        ssh_options = cluster.start_sshd()
        options = [*ssh_options, "--servers=3", "--strategy=async"]
        results = run_ledger_job(cluster, options, working_dir)
        assert [(result["host"], result["gpu"]) for result in results] == [
            (host.name, "0") for host in cluster.hosts
        ]

        (checkpoint_directory,) = working_dir.glob("psstrategy-runs/*/checkpoints")
        (working_dir / "resume.py").write_text("import psstrategy as ps; ps.connect().save()")
        resume_options = [*ssh_options, "--workers=1", f"--checkpoint-dir={checkpoint_directory}"]
        launcher = cluster.start_launcher(*resume_options, "resume.py", cwd=working_dir)
        assert "resumed at step 60" in launcher.communicate(timeout=150)[1]

        check_outputs_and_storage_settings(cluster, ssh_options, working_dir, monkeypatch)

        (working_dir / "idle.py").write_text("import time; open('idle', 'w'); time.sleep(100)")
        idle_options = [*ssh_options, "--workers=1", "--run-dir=run"]
        cluster.start_launcher(*idle_options, "idle.py", cwd=working_dir)
        wait_until((working_dir / "idle").exists)
        assert list_job_processes(cluster)
        launcher_pid = read_status(working_dir / "run")["launcher_pid"]
        cluster.launcher_host.run_shell(f"kill -KILL {launcher_pid}")
        wait_until(lambda: not list_job_processes(cluster), 10)

        (working_dir / "mistyped").write_text("node-1 slots=1\nnode-9 slots=1\n")
        launcher = cluster.start_launcher(*options, "-H", "mistyped", "ledger.py", cwd=working_dir)
        assert "cannot start on node-9" in launcher.communicate()[1]


def test_job_trains_on_ray_with_servers_on_different_nodes(tmp_path, working_dir, monkeypatch):
    with start_cluster("ray", tmp_path, host_count=0) as cluster:
        ray = RayCluster(cluster.launcher_host, node_count=2)
        options = [*ray.launcher_options, "--servers=2", "--strategy=async", "--run-dir=run"]
        assert len(run_ledger_job(cluster, options, working_dir)) == 1
        servers = read_status(working_dir / "run")["servers"]
        assert {server["host"] for server in servers} == set(ray.advertised_address_per_node)
        remote_dir = check_outputs_and_storage_settings(cluster, options, working_dir, monkeypatch)
        assert remote_dir != working_dir
        wait_until(lambda: not list_job_processes(cluster), 10)
        launcher = cluster.start_launcher("--ray=127.0.0.1:1", "ledger.py", cwd=working_dir)
        assert "cannot use the Ray cluster at 127.0.0.1:1" in launcher.communicate()[1]


def test_documented_commands_run_job_without_launcher(tmp_path, working_dir):
    page = (Path(__file__).parents[2] / "servers" / "README.md").read_text()
    section = page.split("## Across hosts")[1].split("\n## ")[0].replace("/shared/", "")
    code_blocks = re.findall(r"(?:^    .*\n)+", section, re.MULTILINE)
    secrets_script, common_script, server_script, worker_script = code_blocks
    common_script += f"PATH={Path(sys.executable).parent}:$PATH; export PSSTRATEGY_STRATEGY=async\n"
    popen_options = {"cwd": working_dir, "stdout": subprocess.PIPE, "text": True}
    with start_cluster("openssl", tmp_path, host_count=2) as cluster:
        (working_dir / "ledger.py").rename(working_dir / "train.py")
        subprocess.run(
            ["bash", "-ec", secrets_script], cwd=working_dir, check=True, capture_output=True
        )
        processes = [
            host.start_process(
                "bash", "-ec", f"i={index} r={index}\n{common_script}{script}", **popen_options
            )
            for script in (worker_script, server_script)
            for index, host in enumerate(cluster.hosts)
        ]
        outputs = [process.communicate(timeout=120)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * 4
        assert [json.loads(output)["ledger"] for output in outputs[:2]] == [[[1, 600]]] * 2
