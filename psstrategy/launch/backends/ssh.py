"""The ssh command that starts a host's agent."""

import os
import shlex
import sys
from pathlib import Path

from psstrategy.launch.agent.connection import get_agent_timeout
from psstrategy.launch.spec import JobSpec

_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "LogLevel=ERROR")


def uses_ssh(host_name: str, spec: JobSpec) -> bool:
    return host_name != "localhost" or spec.ssh_port is not None


def build_ssh_command(host_name: str, spec: JobSpec) -> list[str]:
    """The command has no script arguments and no secrets: those are sent to the agent's stdin."""
    command = ["ssh", "-T"]
    for option in _SSH_OPTIONS:
        command += ["-o", option]
    if spec.ssh_port is not None:
        command += ["-p", str(spec.ssh_port)]
    if spec.ssh_config is not None:
        command += ["-F", os.fspath(spec.ssh_config)]
    agent_command = [spec.python or sys.executable, "-P", "-m", "psstrategy.launch.agent"]
    agent_command.append(str(get_agent_timeout(spec)))
    if python_path := spec.get_variable("PYTHONPATH"):
        agent_command = ["env", f"PYTHONPATH={python_path}", *agent_command]
    destination = host_name.replace("[", "").replace("]", "")
    shell_command = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(agent_command)}"
    return [*command, "--", destination, shell_command]
