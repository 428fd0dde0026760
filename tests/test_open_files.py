import contextlib
import subprocess
import sys

import psutil
import pytest

from tests.cluster import reserve_address
from tests.support.polling import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reading limits requires Linux")

CLI = [sys.executable, "-m", "psstrategy"]
PRINT_LIMITS_SCRIPT = "import resource; print(*resource.getrlimit(resource.RLIMIT_NOFILE))"


def with_limits(soft_limit, hard_limit, *command):
    script = f'ulimit -Sn {soft_limit}; ulimit -Hn {hard_limit}; exec "$@"'
    return ["bash", "-ec", script, "bash", *command]


def run_in_directory(directory, command):
    (directory / "train.py").write_text(PRINT_LIMITS_SCRIPT)
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_run_job_raises_soft_limit_for_its_processes(tmp_path):
    source = "from psstrategy.launch import *; run_job(JobSpec('train.py', workers=16))"
    result = run_in_directory(tmp_path, with_limits(32, 500, sys.executable, "-c", source))
    assert result.stdout.splitlines() == ["500 500"] * 16, result.stderr


@pytest.mark.parametrize("command", ["serve", "agent"])
def test_separately_started_process_raises_its_soft_limit(monkeypatch, command):
    monkeypatch.setenv("PSSTRATEGY_TOKEN", "token")
    with contextlib.ExitStack() as stack:
        commands = {
            "serve": [*CLI, "serve", "--workers=1", "--servers", reserve_address(stack)],
            "agent": [sys.executable, "-m", "psstrategy.launch.agent", "inf"],
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(
            psutil.Popen(with_limits(32, 500, *commands[command]), **pipes)
        )
        stack.callback(process.kill)
        assert wait_until(lambda: process.rlimit(psutil.RLIMIT_NOFILE) == (500, 500))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--workers=16"], "a server needs 81 file descriptors for 16 workers"),
        (["--workers=24", "--transport=grpc"], "the agent has too many open files"),
    ],
)
def test_insufficient_hard_limit_is_named(tmp_path, options, expected_message):
    (tmp_path / "idle.py").write_text("import time; time.sleep(100)")
    result = run_in_directory(tmp_path, with_limits(57, 57, *CLI, "run", *options, "idle.py"))
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert "ulimit -n" in result.stderr
