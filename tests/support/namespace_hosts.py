"""Hosts made of Linux namespaces on one bridge, with sshd and network fault injection.

Each host has its own network stack, process tree, host name and /dev/shm, and shares all other
files. The bridge is on the launcher's host. There is no external route, and every host exits
with this process.
"""

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.support.polling import wait_until

_SSHD = "/usr/sbin/sshd"
_SSH_PORT = 2222
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PROGRAMS_PER_FEATURE = {"sshd": [_SSHD, "ssh"], "delay": ["vde_switch", "wirefilter"], "ray": []}


def find_unmet_requirement(*features: str) -> str | None:
    """Return why this machine cannot create hosts with `features`, or None if it can.

    A feature is `sshd`, `ray`, `delay` or the name of a program.
    """
    if os.geteuid() != 0:
        return "creating network namespaces requires root"
    programs = [
        program for feature in features for program in _PROGRAMS_PER_FEATURE.get(feature, [feature])
    ]
    for program in ["unshare", "nsenter", "ip", *programs]:
        if not shutil.which(program):
            return f"{program} is not installed"
    if "ray" in features and not importlib.util.find_spec("ray"):
        return "Ray is not installed"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "this machine does not allow new namespaces"
    return None


class NamespaceHost:
    def __init__(self, index: int, directory: Path) -> None:
        self.name = f"node-{index}"
        self.ipv4_address = f"10.77.0.{index + 1}"
        self.ipv6_address = f"fd77::{index + 1}"
        self.home = directory / self.name
        self.home.mkdir()
        # Without this file Ray queries cloud metadata addresses, even with usage statistics off.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        setup_script = (
            f"hostname {self.name}; mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /run; "
            f"mkdir /run/sshd; mount --bind {shlex.quote(str(directory / 'hosts'))} /etc/hosts; "
            "ip link set lo up; echo ready; cat; :"
        )
        self._unshare_process = subprocess.Popen(
            [*_UNSHARE, "bash", "-ec", setup_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if self._unshare_process.stdout is None or not self._unshare_process.stdout.readline():
            raise OSError(f"could not create the namespaces of {self.name}")
        self.init_pid = psutil.Process(self._unshare_process.pid).children()[0].pid
        self._processes: list[subprocess.Popen] = []

    def start_process(
        self, *command: str | Path, cwd: Path | None = None, **popen_options: Any
    ) -> subprocess.Popen:
        env = {
            **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
            "HOME": str(self.home),
            "RAY_TMPDIR": "/run",
            "NO_GCE_CHECK": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        nsenter = ["nsenter", "-t", str(self.init_pid), "-n", "-m", "-u", "-p"]
        popen_options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.Popen(
            [*nsenter, f"--wd={cwd or self.home}", *command], env=env, **popen_options
        )
        self._processes.append(process)
        return process

    def run_shell(self, script: str) -> str:
        process = self.start_process("bash", "-ec", script, stdout=subprocess.PIPE, text=True)
        output = process.communicate()[0]
        if process.returncode:
            raise OSError(f"{script!r} exited with {process.returncode} on {self.name}: {output}")
        return output

    def start_daemon(self, *command: str | Path) -> None:
        with (self.home / "log").open("ab") as log:
            self.start_process(*command, stdout=log, stderr=log)

    def list_command_lines(self) -> list[str]:
        """Return the command line of each process on this host."""
        pid_namespace = Path(f"/proc/{self.init_pid}/ns/pid").readlink()
        command_lines = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == pid_namespace:
                    command_lines.append(" ".join(process.cmdline()))
        return command_lines

    def configure_interface(self, device: str) -> None:
        self.run_shell(
            f"ip addr add {self.ipv4_address}/24 dev {device}; "
            f"ip addr add {self.ipv6_address}/64 nodad dev {device}; ip link set {device} up"
        )

    def shut_down(self) -> None:
        if self._unshare_process.returncode is None:
            # Closing stdin ends the init process, so the kernel kills the whole PID namespace.
            self._unshare_process.communicate()
        for process in self._processes:
            process.wait()


class NamespaceCluster:
    def __init__(
        self, directory: Path, launcher_host: NamespaceHost, hosts: list[NamespaceHost]
    ) -> None:
        self.directory, self.launcher_host, self.hosts = directory, launcher_host, hosts
        # A bridge with no MAC address uses a port's, and changes it when that port is detached.
        launcher_host.run_shell("ip link add name lan address 02:00:00:00:00:01 type bridge")
        launcher_host.configure_interface("lan")
        for host in hosts:
            veth_pair = (
                f"name {host.name} netns {launcher_host.init_pid} "
                f"type veth peer name eth netns {host.init_pid}"
            )
            subprocess.run(["ip", "link", "add", *veth_pair.split()], check=True)
            host.configure_interface("eth")
            self.connect_host(host.name)

    def connect_host(self, name_or_address: str) -> None:
        host = self._find_host(name_or_address)
        self.launcher_host.run_shell(f"ip link set {host.name} master lan up")

    def disconnect_host(self, name_or_address: str) -> None:
        """Drop the host's packets silently: no connection is reset."""
        host = self._find_host(name_or_address)
        self.launcher_host.run_shell(f"ip link set {host.name} nomaster")

    def kill_host(self, name_or_address: str) -> None:
        host = self._find_host(name_or_address)
        self.disconnect_host(host.name)
        host.shut_down()
        self.hosts.remove(host)

    def add_link_delay(self, host: NamespaceHost, milliseconds: float) -> None:
        """Delay each direction of the link between `host` and the bridge."""
        host_tap, lan_tap, bridge = (f"{host.name}-{suffix}" for suffix in ("host", "lan", "br"))
        self.launcher_host.run_shell(
            f"ip tuntap add {host_tap} mode tap; ip tuntap add {lan_tap} mode tap; "
            f"ip link add name {bridge} up type bridge; ip link set {host.name} master {bridge}; "
            f"ip link set {host_tap} master {bridge} up; ip link set {lan_tap} master lan up"
        )
        hub = host.home / "hub"
        self.launcher_host.start_daemon(
            "vde_switch", "--daemon", "--hub", "--tap", host_tap, "--sock", hub
        )
        wait_until((hub / "ctl").exists)
        wirefilter = f"sleep infinity | wirefilter -v {hub}:tap://{lan_tap} -d {milliseconds}"
        self.launcher_host.start_daemon("sh", "-c", wirefilter)

    def start_sshd(self) -> list[str]:
        """Start sshd on every host, and return the `psstrategy run` options that use them."""
        directory, key = self.directory, self.directory / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        public_key = key.with_suffix(".pub").read_text()
        (directory / "known_hosts").write_text(f"*,[*]:{_SSH_PORT} {public_key}")
        (directory / "ssh_config").write_text(
            f"IdentityFile {key}\nUserKnownHostsFile {directory}/known_hosts"
        )
        (directory / "sshd_config").write_text(
            f"Port {_SSH_PORT}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n"
            "PidFile none\nPasswordAuthentication no\n"
        )
        for host in self.hosts:
            host.start_daemon(_SSHD, "-D", "-e", "-f", directory / "sshd_config")
        for host in self.hosts:
            probe = f"until : </dev/tcp/{host.ipv4_address}/{_SSH_PORT}; do sleep .1; done"
            self.launcher_host.run_shell(f"timeout 60 bash -c '{probe}' 2>&1")
        # The hostfile uses each of the three ways to identify a host.
        entries = [
            (host.ipv4_address, host.name, host.ipv6_address)[index % 3]
            for index, host in enumerate(self.hosts)
        ]
        (directory / "hostfile").write_text("".join(f"{entry} slots=1\n" for entry in entries))
        return [
            "-H",
            f"{directory}/hostfile",
            f"--ssh_port={_SSH_PORT}",
            f"--ssh-config={directory}/ssh_config",
        ]

    def start_launcher(self, *options: str | Path, cwd: Path) -> subprocess.Popen:
        """Start `psstrategy run` on the launcher's host."""
        command = [sys.executable, "-m", "psstrategy", "run", *options]
        return self.launcher_host.start_process(
            *command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def _find_host(self, name_or_address: str) -> NamespaceHost:
        return next(
            host
            for host in self.hosts
            if name_or_address in (host.name, host.ipv4_address, host.ipv6_address)
        )


@contextlib.contextmanager
def start_namespace_cluster(directory: Path, host_count: int = 3) -> Iterator[NamespaceCluster]:
    """Create the launcher's host and `host_count` more, and shut them down on exit."""
    entries = "".join(f"10.77.0.{index + 1} node-{index}\n" for index in range(host_count + 1))
    (directory / "hosts").write_text(f"127.0.0.1 localhost\n{entries}")
    with contextlib.ExitStack() as stack:
        hosts = []
        for index in range(host_count + 1):
            hosts.append(NamespaceHost(index, directory))
            stack.callback(hosts[-1].shut_down)
        yield NamespaceCluster(directory, hosts[0], hosts[1:])
