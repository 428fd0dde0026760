import subprocess
import sys


def test_import_on_windows_names_supported_systems():
    source = "import sys; sys.platform = 'win32'; import psstrategy.torch"
    stderr = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    assert stderr.splitlines()[-1].startswith("ImportError: psstrategy runs on Linux and macOS")
