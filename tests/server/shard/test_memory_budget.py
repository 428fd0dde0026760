import subprocess
import sys

import pytest


@pytest.mark.parametrize(("limit_name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_server_treats_a_ulimit_as_its_memory_limit(limit_name, field):
    script = (
        "import psutil, resource\n"
        "from psstrategy.server.shard.memory_budget import measure_available_bytes\n"
        f"limit = psutil.Process().memory_info().{field} + 2**28\n"
        f"resource.setrlimit(resource.{limit_name}, (limit, limit))\n"
        "print(measure_available_bytes(None))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 2**28
