import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.launch import JobSpec
from psstrategy.launch.reporting.plan import describe_plan
from tests.cluster import reserve_address
from tests.launch.launched_job import COUNTING_SCRIPT

# The source's counts are 5, and `run_to_completion` expects that the script prints 1.
SCRIPT = (
    COUNTING_SCRIPT.replace("4000", "400")
    .replace("counts.pull()", "counts.pull() - 5")
    .replace("    for batch", '    job.dense("head", np.zeros(3), ps.optim.SGD())\n    for batch')
)


@pytest.fixture(autouse=True)
def save_source(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path / "monday") as job:
        job.dense("counts", np.full(400, 5), ps.optim.SGD())
        job.dense("head", np.zeros(2), ps.optim.SGD())


def test_launched_job_starts_from_source_again_after_server_kill(launch_job):
    options = "--servers=2", "--init-from=monday", "--init-exclude=h*"
    job = launch_job(*options, script=SCRIPT)
    os.kill(job.wait_for_training()["servers"][0]["pid"], signal.SIGKILL)
    assert job.run_to_completion() == [0]
    assert job.stderr.count("table 'head' starts from initial values (excluded)") == 1


def test_server_without_launcher_starts_from_source(tmp_path):
    (tmp_path / "unthrottled").touch()
    with ExitStack() as stack:
        env = {"PSSTRATEGY_SERVERS": reserve_address(stack), "PSSTRATEGY_WORKERS": "1"}
        env |= {"PSSTRATEGY_TOKEN": 32 * "a", "PSSTRATEGY_INIT_EXCLUDE": "other, head"}
        options = {"cwd": tmp_path, "env": os.environ | env}
        command = [sys.executable, "-m", "psstrategy", "serve", "--init-from=monday"]
        server = stack.enter_context(subprocess.Popen(command, **options))
        stack.callback(server.kill)
        options["env"]["PSSTRATEGY_RANK"] = "0"
        assert (
            subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=60, **options)
            == b"counts 0 1.0\n"
        )
        assert server.wait(60) == 0


def test_plan_shows_source_without_password():
    spec = JobSpec("train.py", init_from="s3://user:secret-key@bucket/a", init_exclude=["head"])
    assert "warm start: s3://user:***@bucket/a, except head\n" in describe_plan(spec)
    assert "secret-key" not in repr(spec)
