"""A Ray cluster of several nodes on loopback addresses, all inside one namespace host.

The settings that stop Ray from querying external addresses also make `ray start` refuse to join
a cluster, so the nodes come from Ray's own test cluster. Each is a real raylet. The job's servers
are advertised at non-loopback addresses, so that the job uses TLS as it would across machines.
"""

import secrets
import subprocess
import sys
from typing import IO, TYPE_CHECKING, cast

if TYPE_CHECKING:
    from tests.support.namespace_hosts import NamespaceHost

_READY = "ready"


class RayCluster:
    """It injects the same faults as `NamespaceCluster`. A node is identified by its address."""

    def __init__(self, host: "NamespaceHost", node_count: int) -> None:
        self.advertised_address_per_node = {
            f"127.0.1.{number}": f"10.77.1.{number}" for number in range(1, node_count + 1)
        }
        self._host = host
        for advertised_address in self.advertised_address_per_node.values():
            host.run_shell(f"ip addr add {advertised_address}/32 dev lo")
        (host.home / ".ray").mkdir(mode=0o700)
        token_path = host.home / ".ray" / "auth_token"
        token_path.touch(mode=0o600)
        token_path.write_text(secrets.token_hex(32))
        command = [sys.executable, __file__, *self.advertised_address_per_node]
        process = host.start_process(
            *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._kill_requests = cast(IO[str], process.stdin)
        lines = (line.split() for line in cast(IO[str], process.stdout))
        head_address = next(fields[1] for fields in lines if fields[:1] == [_READY])
        self.launcher_options = [f"--ray={head_address}"] + [
            f"--advertise={node}={advertised_address}"
            for node, advertised_address in self.advertised_address_per_node.items()
        ]

    def disconnect_host(self, node: str) -> None:
        """Drop the packets of every connection to `node`, both Ray's and the job's."""
        addresses = f"{{ {node}, {self.advertised_address_per_node[node]} }}"
        rules = (
            "type filter hook input priority 0; "
            f"ip daddr {addresses} drop; ip saddr {addresses} drop;"
        )
        table = f"table ip partition {{ chain input {{ {rules} }}; }}"
        self._host.run_shell(f"echo '{table}' | nft -f -")

    def connect_host(self, node: str) -> None:
        self._host.run_shell("nft delete table ip partition")

    def kill_host(self, node: str) -> None:
        print(node, file=self._kill_requests, flush=True)


def run_nodes(addresses: list[str]) -> None:
    """Start a node at each address, and kill each node whose address arrives on stdin."""
    from ray.cluster_utils import Cluster

    options = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100_000_000}
    cluster = Cluster()
    cluster.add_node(node_ip_address="127.0.0.1", num_cpus=0, include_dashboard=False, **options)
    nodes = {
        address: cluster.add_node(node_ip_address=address, num_cpus=2, **options)
        for address in addresses
    }
    print(_READY, cluster.address, flush=True)
    for line in sys.stdin:
        cluster.remove_node(nodes[line.strip()], allow_graceful=False)


if __name__ == "__main__":
    run_nodes(sys.argv[1:])
