"""A server behind nftables rules, on hosts made of network namespaces."""

import json
import subprocess
import sys

import pytest

from psstrategy.transport.certificates import generate_certificate
from psstrategy.transport.security import ConnectionConfig
from tests.support.namespace_hosts import find_unmet_requirement, start_namespace_cluster

GRADIENT_BYTES = 4_000_000
WORKER_SCRIPT = """
import numpy as np, psstrategy as ps
with ps.connect() as job:
    table = job.dense("w", np.zeros(1_000_000), ps.optim.SGD(lr=1))
    job.push({table: np.ones(1_000_000)})
    print(*np.unique(table.pull()))
"""


@pytest.fixture
def cluster(tmp_path):
    if reason := find_unmet_requirement("nft"):
        pytest.skip(reason)
    with start_namespace_cluster(tmp_path, 2) as namespace_cluster:
        yield namespace_cluster


def load_ruleset(host, ruleset):
    host.run_shell(f"echo '{ruleset}' | nft -f -")


def install_firewall(host, open_ports):
    """Drop all inbound packets, except those to `open_ports`, which are counted."""
    rules = "".join(f"tcp dport {port} counter accept; " for port in open_ports)
    chain = f"chain input {{ type filter hook input priority 0; policy drop; {rules}}}"
    load_ruleset(host, f"table inet firewall {{ {chain}; }}")


def get_received_bytes_per_port(host):
    entries = json.loads(host.run_shell("nft --json list table inet firewall"))["nftables"]
    rules = [entry["rule"]["expr"] for entry in entries if "rule" in entry]
    return {match["match"]["right"]: counter["counter"]["bytes"] for match, counter, _ in rules}


def run_job(cluster, advertised_host, *server_arguments):
    """Run a server on the first host and a worker on the second, with TLS."""
    config = ConnectionConfig("token", generate_certificate([advertised_host]))
    variables = config.to_env() | {
        "PSSTRATEGY_SERVERS": f"{advertised_host}:7000",
        "PSSTRATEGY_WORKERS": "1",
        "PSSTRATEGY_RANK": "0",
    }
    python = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
    server_host, worker_host = cluster.hosts
    server = server_host.start_process(*python, "-m", "psstrategy", "serve", *server_arguments)
    worker = worker_host.start_process(*python, "-c", WORKER_SCRIPT, stdout=subprocess.PIPE)
    assert worker.communicate(timeout=120)[0] == b"-1.0\n"
    assert server.wait(30) == 0


@pytest.mark.parametrize(
    ("open_ports", "expected_tensor_port"), [([7000, 17050], 17050), ([7000], 7000)]
)
def test_tensors_use_default_data_port_if_firewall_opens_it(
    cluster, open_ports, expected_tensor_port
):
    server_host = cluster.hosts[0]
    install_firewall(server_host, open_ports)
    run_job(cluster, server_host.name, "--bind=0.0.0.0:7000")
    received_bytes = get_received_bytes_per_port(server_host)
    assert received_bytes.pop(expected_tensor_port) > GRADIENT_BYTES
    assert sum(received_bytes.values()) < GRADIENT_BYTES / 10


def test_tensors_use_configured_data_port_of_a_service_address(cluster):
    service_host, server_host = cluster.launcher_host, cluster.hosts[0]
    service, server = service_host.ipv4_address, server_host.ipv4_address
    load_ruleset(
        service_host,
        "table ip service { chain prerouting { type nat hook prerouting priority -100; "
        f"ip daddr {service} tcp dport 7000 dnat to {server}:8000; "
        f"ip daddr {service} tcp dport 7001 dnat to {server}:7001; }}; "
        "chain postrouting { type nat hook postrouting priority 100; masquerade; }; }",
    )
    service_host.run_shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
    install_firewall(server_host, [8000, 7001])
    cluster.hosts[1].run_shell(f"ip route add unreachable {server}")
    run_job(cluster, service_host.name, "--bind=0.0.0.0:8000", "--data-port=7001")
    received_bytes = get_received_bytes_per_port(server_host)
    assert received_bytes[7001] > GRADIENT_BYTES > 10 * received_bytes[8000]
