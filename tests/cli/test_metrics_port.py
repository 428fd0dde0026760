import contextlib
import subprocess
import sys

import pytest

from tests.cluster import reserve_address

SCRAPING_SCRIPT = """
import sys, time, urllib.request, psstrategy as ps
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with ps.connect() as job:
    job.push({}, loss=0.125)
    for _ in range(300):
        if "0.125" in (page := opener.open(f"http://{sys.argv[1]}/metrics").read().decode()):
            break
        time.sleep(0.1)
print(page)
"""


def test_running_job_serves_metrics(tmp_path):
    pytest.importorskip("prometheus_client")
    (script := tmp_path / "script.py").write_text(SCRAPING_SCRIPT)
    with contextlib.ExitStack() as stack:
        address = reserve_address(stack)
        options = ["--run-dir", tmp_path / "run", "--metrics-port", address.split(":")[1]]
        command = [sys.executable, "-m", "psstrategy", "run", *options, script, address]
        page = subprocess.check_output(command, text=True)
    assert "psstrategy_loss 0.125" in page
