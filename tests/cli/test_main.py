import subprocess
import sys

import pytest

INTERRUPTED_IMPORT_SCRIPT = """
import runpy, signal, sys

module_name = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, args: event == "import"
    and args[0] == module_name
    and signal.raise_signal(signal.SIGINT)
)
runpy.run_module("psstrategy", run_name="__main__")
"""


@pytest.mark.parametrize(
    "module_name", ["argparse", "psstrategy.launch", "psstrategy.launch.supervision.supervisor"]
)
def test_sigint_during_start_up_prints_one_line(tmp_path, module_name):
    (tmp_path / "train.py").touch()
    command = [sys.executable, "-c", INTERRUPTED_IMPORT_SCRIPT, module_name, "run", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "psstrategy: interrupted\n")
