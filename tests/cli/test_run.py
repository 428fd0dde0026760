import json

import pytest

from psstrategy.cli import main
from tests.launch.launched_job import LaunchedJob

LONG_LINES_SCRIPT = """
import os, sys
rank = os.environ["PSSTRATEGY_RANK"]
for _ in range(50):
    for part in (rank * 3000, rank * 3000, "\\n"):
        sys.stdout.write(part)
print(sys.argv[1:], file=sys.stderr)
"""


def test_job_trains_and_prints_summary_to_stderr(tmp_path, capsys):
    job = LaunchedJob(
        tmp_path, "--strategy", "async", "--servers", "2", "--advertise", "localhost=127.0.0.2"
    )
    assert job.run_to_completion() == [0]
    for expected_text in (
        "finished after",
        "1,000, with 4,000 samples",
        "time split",
        "PerfParams(alpha_c=",
    ):
        assert expected_text in job.stderr
    for name in ("run_loss.tsv", "run_memory.tsv", "run_parameters.json", "logs/worker-0.log"):
        assert (job.run_dir / name).stat().st_size

    assert main(["status", str(job.run_dir), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], len(status["servers"])) == ("finished", 1000, 2)
    processes = status["servers"] + status["workers"]
    assert all(process["pid"] and not process["alive"] for process in processes)
    assert main(["status", str(job.run_dir)]) == 0
    assert "finished (async) after" in capsys.readouterr().out
    assert main(["scale", str(job.run_dir), "--workers", "2"]) == 1
    assert "is not running" in capsys.readouterr().err


def test_gradient_accumulation_is_reported(tmp_path):
    job = LaunchedJob(tmp_path, "--strategy", "sync", env={"CPU_NUM": "4"})
    job.unthrottle()
    assert job.wait_for_exit() == 0
    assert "CPU_NUM accumulates 4 batches into each step" in job.stderr


def test_script_arguments_and_output_lines_pass_through_intact(tmp_path):
    script_args = ["--workers", "a 'b' \"c\"", ""]
    job = LaunchedJob(
        tmp_path, "--workers", "2", "--quiet", script=LONG_LINES_SCRIPT, script_args=script_args
    )
    assert job.wait_for_exit() == 0
    assert sorted(job.stdout.splitlines()) == ["0" * 6000] * 50 + ["1" * 6000] * 50
    assert job.stderr == f"{script_args}\n" * 2


def test_script_error_fails_job_with_its_message_and_exit_code(tmp_path):
    script = """
import os, sys, time
if os.environ["PSSTRATEGY_RANK"] == "1":
    print("bad row 7", file=sys.stderr)
    sys.exit(3)
time.sleep(100)
"""
    job = LaunchedJob(tmp_path, "--workers", "2", script=script)
    assert job.wait_for_exit() == 3
    assert "failed: worker 1 exited with status 3: bad row 7" in job.stderr


def test_dry_run_starts_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--dry-run", "--workers", "2", "train.py"]) == 0
    assert "worker 1: localhost" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --autotuning tune x.py", "there is no script"),
        ("run --hostfile missing x.py", "cannot read the hostfile"),
        ("status missing", "has no status.json"),
        ("scale missing --workers 2", "has no status.json"),
    ],
)
def test_rejected_command_prints_one_line(command, message, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_demo_requires_no_input_files(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--strategy", "geo"]) == 0
    assert "AUC" in capfd.readouterr().out
