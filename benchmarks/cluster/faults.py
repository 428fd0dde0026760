"""Run jobs on three hosts over TLS: with no fault, with a 10 s partition and with a lost host.

    sudo python -m benchmarks.cluster.faults ssh|ray [--modes sync,geo] [--faults lose-server]

Each job must count every sample once. The exit status is 1 if one does not.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from psstrategy.launch import read_status
from tests.support import ledger_job
from tests.support.namespace_hosts import (
    NamespaceCluster,
    find_unmet_requirement,
    start_namespace_cluster,
)
from tests.support.polling import wait_until
from tests.support.ray_cluster import RayCluster

MODES = ("sync", "async", "half-async", "geo:5")
FAULTS = ("none", "partition", "lose-worker", "lose-server")
SAMPLE_COUNT = 3000
PARTITION_SECONDS = 10


def find_violation(
    mode: str, fault: str, results: list[dict[str, Any]], sample_count: int
) -> str | None:
    if sample_count != SAMPLE_COUNT:
        return f"{sample_count} samples were counted, expected {SAMPLE_COUNT}"
    if (ranks := sorted({result["rank"] for result in results})) != [0, 1, 2]:
        return f"only ranks {ranks} finished"
    if not all(result["tls"] for result in results):
        return "TLS was off"
    counters = {counter for result in results for counter, _ in result["ledger"]}
    if mode in ("async", "half-async"):
        is_valid = counters == {1}
    else:
        # Sync and geo divide an update by the worker count, and geo loses the delta that a
        # killed worker had not sent.
        may_lose_updates = mode.startswith("geo") and fault.startswith("lose")
        is_valid = max(counters) < 1.001 and (may_lose_updates or min(counters) > 0)
    return None if is_valid else f"the ledger contains the values {counters}"


def select_target_host(fault: str, status: dict[str, Any]) -> str | None:
    """Return the host to inject `fault` on, or None if no host is suitable."""
    server_hosts = [server["host"] for server in status["servers"]]
    if fault == "lose-worker":
        worker_hosts = (worker["host"] for worker in status["workers"])
        return next((host for host in worker_hosts if host not in server_hosts), None)
    return server_hosts[1 if fault == "partition" else 0]


def inject_fault(fault: str, cluster: NamespaceCluster | RayCluster, host: str) -> None:
    if fault == "partition":
        cluster.disconnect_host(host)
        time.sleep(PARTITION_SECONDS)
        cluster.connect_host(host)
    else:
        cluster.kill_host(host)


def run_scenario(backend: str, mode: str, fault: str, directory: Path) -> str:
    """Run one job with `fault`, and return a summary that starts with FAILED on a violation."""
    working_directory = directory / "work"
    working_directory.mkdir()
    run_directory = working_directory / "run"
    shutil.copy(ledger_job.__file__, working_directory / "ledger.py")
    with start_namespace_cluster(directory, host_count=3 if backend == "ssh" else 0) as namespaces:
        if backend == "ssh":
            cluster, options = namespaces, namespaces.start_sshd()
        else:
            cluster = RayCluster(namespaces.launcher_host, node_count=3)
            options = list(cluster.launcher_options)
        options += ["--workers=3", "--servers=2", f"--strategy={mode}", "--run-dir=run"]
        options += ["--checkpoint-dir=checkpoints", "--checkpoint-every=1"]
        options += ["ledger.py", f"--samples={SAMPLE_COUNT}", "--compute-seconds=0.1"]
        launcher = namespaces.start_launcher(*options, cwd=working_directory)

        def is_quarter_complete() -> bool:
            has_status = (run_directory / "status.json").exists()
            return has_status and read_status(run_directory)["samples"] > SAMPLE_COUNT / 4

        wait_until(lambda: launcher.poll() is not None or is_quarter_complete(), 180)
        if fault != "none" and launcher.poll() is None:
            host = select_target_host(fault, read_status(run_directory))
            if host is None:
                return "skipped: every worker shares a host with a server"
            inject_fault(fault, cluster, host)
        stdout, stderr = launcher.communicate(timeout=300)
    if launcher.returncode:
        return f"FAILED: the launcher exited with {launcher.returncode}\n{stderr}"
    status = read_status(run_directory)
    results = [json.loads(line) for line in stdout.splitlines()]
    if violation := find_violation(mode, fault, results, status["samples"]):
        return f"FAILED: {violation}\n{stderr}"
    restart_count = sum(process["restarts"] for process in status["servers"] + status["workers"])
    loss_messages = [line for line in stderr.splitlines() if line.startswith("psstrategy: lost")]
    summary = f"exact, {restart_count} restarts, {status['seconds']:.0f} s"
    return "; ".join([summary, *loss_messages[:1]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["ssh", "ray"])
    parser.add_argument("--modes", default=",".join(MODES), help="default: %(default)s")
    parser.add_argument("--faults", default=",".join(FAULTS), help="default: %(default)s")
    args = parser.parse_args()
    if reason := find_unmet_requirement(*(["sshd"] if args.backend == "ssh" else ["ray", "nft"])):
        parser.error(reason)
    failed = False
    for fault in args.faults.split(","):
        for mode in args.modes.split(","):
            with tempfile.TemporaryDirectory() as directory:
                summary = run_scenario(args.backend, mode, fault, Path(directory))
            print(f"{args.backend:4} {mode:11} {fault:12} {summary}", flush=True)
            failed |= summary.startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
