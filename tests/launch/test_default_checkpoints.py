import os
import signal
from pathlib import Path

import numpy as np
import pytest

from psstrategy.checkpoint import export_checkpoint, load_export
from psstrategy.launch import read_status
from psstrategy.runs import Run
from tests.launch.launched_job import COUNTING_SCRIPT

RAISING_SCRIPT = """
import numpy as np
import psstrategy as ps

with ps.connect() as job:
    weight = job.dense("weight", np.zeros(1, "float32"), ps.optim.SGD(lr=1))
    for _ in job.batches(10**6, 1):
        if job.rank == 0 and job.step == 40:
            raise ZeroDivisionError("injected")
        job.push({weight: np.ones(1, "float32")})
"""
SHORT_LOOPS_SCRIPT = """
import os, pathlib
import psutil
import psstrategy as ps

with ps.connect() as job:
    weight = job.dense("weight", [0.0], ps.optim.SGD(lr=1))
    for loop_index in range(200):
        for _ in job.batches(2, 1):
            job.push({weight: [1.0]})
        if (job.rank, loop_index) == (0, 3) and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            siblings = psutil.Process().parent().children()
            next(process for process in siblings if "serve" in process.cmdline()).kill()
    print(weight.pull()[0])
"""
OWN_LOADER_SCRIPT = """
import pathlib, sys
import psutil
import psstrategy as ps
from tests.cluster import Counter

with ps.connect() as job:
    weight, position = job.dense("weight", [0.0], ps.optim.SGD(lr=1)), Counter()
    if sys.argv[1] == "tracked":
        job.track("position", position, is_position=True)
    while position.value < 20:
        position.value += 1
        job.push({weight: [1.0]})
        if position.value == 5:
            job.save()
        if position.value == 10 and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            siblings = psutil.Process().parent().children()
            next(process for process in siblings if "serve" in process.cmdline()).kill()
    print(weight.pull()[0])
"""
SHORT_SCRIPT = COUNTING_SCRIPT.replace("4000", "400")


def read_saved_table(checkpoint_directory, name):
    export_path = checkpoint_directory.parent / "export.safetensors"
    export_checkpoint(checkpoint_directory, export_path)
    return load_export(export_path).dense[name]


def test_job_recovers_a_server_and_keeps_its_model_but_is_not_resumed(launch_job):
    job = launch_job(script=SHORT_SCRIPT)
    os.kill(job.wait_for_training()["servers"][0]["pid"], signal.SIGKILL)
    assert job.run_to_completion() == [0]
    first_directory = job.run_dir / "checkpoints"
    assert f"step 100 in {first_directory}\n" in job.stderr
    first_paths = set(first_directory.rglob("*"))

    job = launch_job(script=SHORT_SCRIPT)
    assert job.run_to_completion() == [0]
    status = read_status(job.run_dir)
    assert (status["first_step"], status["checkpoint_dir"]) == (0, f"{first_directory}-2")
    assert set(first_directory.rglob("*")) == first_paths
    np.testing.assert_array_equal(read_saved_table(first_directory, "counts"), np.ones(400))


def test_no_checkpoint_overrides_the_environment(launch_job, tmp_path):
    env = {"PSSTRATEGY_CHECKPOINT_DIR": "saved", "PSSTRATEGY_CHECKPOINT_EVERY": "1"}
    assert launch_job("--no-checkpoint", script=SHORT_SCRIPT, env=env).run_to_completion() == [0]
    assert not [path for path in tmp_path.rglob("*") if path.name.startswith(("saved", "check"))]


def test_script_error_saves_the_trained_steps(launch_job):
    job = launch_job("--workers=2", script=RAISING_SCRIPT)
    assert job.wait_for_exit() == 1
    assert "failed: worker 0 exited with status 1: ZeroDivisionError: injected\n" in job.stderr
    step = read_status(job.run_dir)["checkpoint"]["step"]
    assert f"latest checkpoint is step {step:,} in {job.run_dir / 'checkpoints'}" in job.stderr
    assert -read_saved_table(job.run_dir / "checkpoints", "weight")[0] == step >= 40


def test_checkpoint_dir_of_the_script_is_not_replaced_by_the_default(launch_job):
    job = launch_job(script="import psstrategy as ps; ps.connect(checkpoint_dir='saved')")
    assert job.wait_for_exit() == 1
    assert "--checkpoint-dir saved" in job.stderr


def test_short_loops_skip_checkpoints_and_a_lost_server_restarts_the_job(launch_job):
    job = launch_job("--workers=2", script=SHORT_LOOPS_SCRIPT)
    assert job.wait_for_exit() == 0, job.stderr
    assert job.stdout.split() == ["-200.0"] * 2
    events = Run.load(job.run_dir).events
    assert len(events.query("kind == 'checkpoint'")) < 20
    assert -read_saved_table(job.run_dir / "checkpoints", "weight")[0] == 200
    assert "restarting the job from it" in job.stderr


@pytest.mark.parametrize("position_kind", ["tracked", "untracked"])
def test_restart_never_repeats_pushes_outside_loops(launch_job, position_kind):
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    job = launch_job(script=OWN_LOADER_SCRIPT, script_args=[position_kind], env=env)
    if position_kind == "tracked":
        assert (job.wait_for_exit(), job.stdout) == (0, "-20.0\n"), job.stderr
    else:
        assert (job.wait_for_exit(), job.stdout) == (1, ""), job.stderr
        assert "job.allow_repeats()" in job.stderr
