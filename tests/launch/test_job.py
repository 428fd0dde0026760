import json
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from psstrategy.launch import JobSpec, read_status, run_job
from psstrategy.launch.supervision.poller import CoordinatorPoller
from tests.launch.launched_job import COUNTING_SCRIPT

FIVE_STEP_SCRIPT = """
import os, sys, time
import numpy as np
import psstrategy as ps

with ps.connect() as job:
    weight = job.dense("weight", np.zeros(1, "float32"), ps.optim.SGD(lr=1))
    for _ in range(5):
        job.push({weight: np.ones(1, "float32")})
    for launcher_pid, signal_number in zip(sys.argv[1::2], sys.argv[2::2]):
        os.kill(int(launcher_pid), int(signal_number))
        time.sleep(100)
"""


@pytest.fixture
def write_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_script(source):
        (tmp_path / "train.py").write_text(source)
        return "train.py"

    initial_children = psutil.Process().children()
    yield write_script
    assert psutil.Process().children() == initial_children


def test_on_poll_stops_quiet_job(write_script, capfd):
    spec = JobSpec(write_script(COUNTING_SCRIPT))
    outcome = run_job(spec, quiet=True, on_poll=lambda result: bool(result["steps"]))
    assert (outcome.state, outcome.exit_code) == ("stopped", 0)
    assert 0 < outcome.status["step"] < 1000
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_steps_are_saved_if_job_ends_before_first_answered_poll(
    write_script, monkeypatch, is_interrupted
):
    submitted_calls = []
    submit_call, poll = CoordinatorPoller.submit_call, CoordinatorPoller._poll

    def record_call(poller, function):
        submitted_calls.append(submit_call(poller, function))
        return submitted_calls[-1]

    def drop_early_polls(poller, control):
        # The first submitted call is the launcher's poll at the end of the job.
        if submitted_calls and submitted_calls[0].done():
            poll(poller, control)

    monkeypatch.setattr(CoordinatorPoller, "submit_call", record_call)
    monkeypatch.setattr(CoordinatorPoller, "_poll", drop_early_polls)
    script_args = [str(os.getpid()), str(signal.SIGINT.value)] if is_interrupted else []
    spec = JobSpec(write_script(FIVE_STEP_SCRIPT), script_args, checkpoint_dir="saved")
    outcome = run_job(spec, quiet=True)
    assert outcome.exit_code == (130 if is_interrupted else 0)
    (manifest_path,) = Path("saved").rglob("manifest.json")
    assert json.loads(manifest_path.read_text())["body"]["job"]["step"] == 5


def test_time_limit_ends_blocked_job(write_script):
    spec = JobSpec(write_script("import time; time.sleep(999)"))
    outcome = run_job(spec, quiet=True, time_limit=0.5)
    assert (outcome.state, outcome.exit_code) == ("timed out", 1)


def test_failed_job_returns_its_error_and_each_run_has_own_directory(write_script):
    spec = JobSpec(write_script("import no_such_module"), workers=np.int64(2))
    first, second = run_job(spec, quiet=True), run_job(spec, quiet=True)
    assert first.state == read_status(first.run_dir)["state"] == "failed"
    assert first.error.endswith("status 1: ModuleNotFoundError: No module named 'no_such_module'")
    assert first.run_dir != second.run_dir
    assert first.run_dir.parent.name == "psstrategy-runs"


def test_workers_get_their_slot_and_thread_count(write_script, monkeypatch, capfd):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    script = write_script("import json, os; print(json.dumps(dict(os.environ)))")
    spec = JobSpec(script, workers=2, hosts={"localhost": [0, 2, 3]}, env={"CUSTOM": "a b"})
    outcome = run_job(spec, quiet=True, echo=True)
    worker_envs = map(json.loads, capfd.readouterr().out.splitlines())
    first_env, second_env = sorted(worker_envs, key=lambda env: env["PSSTRATEGY_RANK"])
    assert (first_env["CUDA_VISIBLE_DEVICES"], second_env["CUDA_VISIBLE_DEVICES"]) == ("4", "6")
    assert outcome.status["slots"] == 2
    assert 1 <= int(first_env["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 3)
    assert first_env["CUSTOM"] == "a b"
    paths = [path for path in outcome.run_dir.rglob("*") if path.is_file()]
    assert not any(first_env["PSSTRATEGY_TOKEN"] in path.read_text() for path in paths)


def test_slot_without_visible_gpu_starts_nothing(write_script, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    with pytest.raises(ValueError, match=r"slot 1 has no GPU.*CUDA_VISIBLE_DEVICES=4"):
        run_job(JobSpec(write_script(""), workers=2, hosts={"localhost": [0, 1]}))
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_missing_script_starts_nothing(write_script, tmp_path):
    with pytest.raises(ValueError, match="there is no script"):
        run_job(JobSpec("none.py"))
    assert not list(tmp_path.iterdir())
