import os
import signal
import subprocess
import sys

import psutil

from psstrategy.launch import read_status, request_workers
from psstrategy.runs import Run
from tests.launch.launched_job import COUNTING_SCRIPT, LaunchedJob, assert_all_exit

CHECKPOINT_OPTIONS = ("--strategy", "async", "--checkpoint-dir", "saved")


def wait_for_replacement(job, role, index):
    job.wait_for_status(
        lambda status: status[role][index]["restarts"] and status[role][index]["alive"]
    )


def test_killed_and_frozen_processes_are_replaced_and_each_sample_is_trained_once(launch_job):
    job = launch_job("--workers=2", "--servers=2", *CHECKPOINT_OPTIONS, "--checkpoint-every=0.5")
    os.kill(job.wait_for_training(2)["workers"][1]["pid"], signal.SIGKILL)
    wait_for_replacement(job, "workers", 1)
    os.kill(job.wait_for_training(2)["servers"][0]["pid"], signal.SIGSTOP)
    wait_for_replacement(job, "servers", 0)
    assert job.run_to_completion() == [0, 1]
    assert "worker 1 was killed by SIGKILL: replacing it" in job.stderr
    assert "server 0 was stopped for 5 s: replacing it" in job.stderr


def test_job_scales_and_continues_without_worker_at_restart_limit(launch_job):
    job = launch_job("--strategy", "async", "--max-restarts", "0")
    job.wait_for_training()
    request_workers(job.run_dir, 3)
    job.wait_for_training(3)
    request_workers(job.run_dir, 2)
    status = job.wait_for_status(lambda status: len(status["workers"]) == 2)
    os.kill(status["workers"][1]["pid"], signal.SIGKILL)
    job.wait_for_status(lambda status: status["workers"][1]["state"] == "given up")
    assert job.run_to_completion() == [0]
    assert "the job continues without it" in job.stderr


def test_killed_server_is_root_cause_of_failure_without_checkpoints(launch_job):
    job = launch_job("--servers", "2", "--no-checkpoint")
    status, processes = job.wait_for_training(), job.list_descendants()
    os.kill(status["servers"][1]["pid"], signal.SIGKILL)
    assert job.wait_for_exit() == 1
    assert read_status(job.run_dir)["error"].startswith("server 1 was killed by SIGKILL")
    assert_all_exit(processes)


def test_signal_saves_checkpoint_and_same_command_resumes_job_and_record(launch_job):
    job = launch_job(*CHECKPOINT_OPTIONS)
    step, processes = job.wait_for_training()["step"], job.list_descendants()
    job.process.send_signal(signal.SIGTERM)
    assert job.wait_for_exit() == 128 + signal.SIGTERM
    status = read_status(job.run_dir)
    assert status["state"] == "interrupted"
    assert status["checkpoint"]["step"] >= step
    assert_all_exit(processes)

    assert launch_job(*CHECKPOINT_OPTIONS).run_to_completion() == [0]
    assert read_status(job.run_dir)["first_step"] == status["checkpoint"]["step"]
    assert len(Run.load(job.run_dir).steps) == 1000


def test_replacement_started_after_training_exits_normally(launch_job):
    crash_after_training = """
if job.rank == 1 and not pathlib.Path("crashed").exists():
    pathlib.Path("crashed").touch()
    os.kill(os.getpid(), 9)
"""
    script = COUNTING_SCRIPT + crash_after_training
    job = launch_job("--workers", "2", "--strategy", "async", script=script)
    assert job.run_to_completion() == [0, 1, 1]


def test_worker_in_crash_loop_fails_job(launch_job):
    job = launch_job(script="import os; os.kill(os.getpid(), 9)")
    assert job.wait_for_exit() == 1
    assert "crashed 10 times in a row" in job.stderr


def test_killed_launcher_leaves_no_process_and_status_crashed(launch_job):
    script = "import os, time\nif os.fork():\n    open('forked', 'w')\ntime.sleep(100)"
    job = launch_job(script=script)
    status = job.wait_for_status(
        lambda status: status["workers"] and (job.directory / "forked").exists()
    )
    processes = job.list_descendants()
    os.kill(status["workers"][0]["pid"], signal.SIGSTOP)
    command = [sys.executable, "-m", "psstrategy", "run", "--run-dir", "run", "train.py"]
    second_launch = subprocess.run(command, cwd=job.directory, capture_output=True, text=True)
    assert "a running job uses" in second_launch.stderr
    job.process.kill()
    job.wait_for_exit()
    assert len(processes) == 4
    assert_all_exit(processes)
    assert read_status(job.run_dir)["state"] == "crashed"


def test_sigint_does_not_affect_another_job_of_same_script(launch_job, tmp_path):
    (tmp_path / "other").mkdir()
    interrupted_job = launch_job("--strategy", "async")
    other_job = LaunchedJob(tmp_path / "other", "--strategy", "async")
    other_job.wait_for_training()
    interrupted_job.wait_for_training()
    processes = interrupted_job.list_descendants()
    interrupted_job.process.send_signal(signal.SIGINT)
    assert interrupted_job.wait_for_exit() == 128 + signal.SIGINT
    assert other_job.run_to_completion() == [0]
    assert_all_exit(processes)


def test_job_without_checkpoints_fails_if_rank_0_is_abandoned(launch_job):
    job = launch_job("--workers=2", "--strategy=async", "--max-restarts=0", "--no-checkpoint")
    os.kill(job.wait_for_training(2)["workers"][0]["pid"], signal.SIGKILL)
    job.unthrottle()
    assert job.wait_for_exit() == 1
    assert "counts 1 1.0" in job.stdout
    assert "--no-checkpoint saves none" in job.stderr


def test_server_with_grpc_transport_listens_on_one_port(launch_job):
    server = launch_job("--transport", "grpc").wait_for_training()["servers"][0]
    connections = psutil.Process(server["pid"]).net_connections("tcp")
    ports = {connection.laddr.port for connection in connections if connection.status == "LISTEN"}
    assert ports == {int(server["address"].rpartition(":")[2])}


def test_launcher_reads_same_environment_variables_as_its_processes(launch_job):
    env = {"PSSTRATEGY_CHECKPOINT_DIR": "saved", "PSSTRATEGY_TRANSPORT": "tcp"}
    job = launch_job(script="import os; print(os.environ['PSSTRATEGY_TRANSPORT'])", env=env)
    assert (job.wait_for_exit(), job.stdout) == (0, "tcp\n")
    assert read_status(job.run_dir)["checkpoint_dir"] == str(job.directory / "saved")
