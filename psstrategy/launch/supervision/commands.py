"""The interpreter arguments and environment variables of each kind of process."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from psstrategy.job_environment import (
    PADDLE_VARIABLES,
    TORCHRUN_VARIABLE,
    list_inherited_variables,
    record_job_variables,
)
from psstrategy.launch.network import build_connection_env
from psstrategy.launch.spec import JobSpec
from psstrategy.transport.security import ConnectionConfig


class ProcessCommand(NamedTuple):
    arguments: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class ServerEndpoints:
    """How the servers are reached. It changes only when the whole job restarts."""

    addresses: list[str]
    bind_addresses: list[str]
    connection_config: ConnectionConfig


def build_server_command(
    spec: JobSpec,
    endpoints: ServerEndpoints,
    index: int,
    worker_count: int,
    checkpoint_url: str | None,
) -> ProcessCommand:
    arguments = ["-P", "-m", "psstrategy", "serve", "--supervised", "--index", str(index)]
    arguments += ["--servers", ",".join(endpoints.addresses)]
    arguments += ["--bind", endpoints.bind_addresses[index], "--workers", str(worker_count)]
    if spec.checkpoint_every is not None:
        arguments += ["--checkpoint-every", str(spec.checkpoint_every)]
    env = _build_common_env(spec, endpoints, is_server=True)
    inherited_patterns = spec.get_variable("PSSTRATEGY_INIT_EXCLUDE") or ""
    env["PSSTRATEGY_INIT_EXCLUDE"] = ",".join([*spec.init_exclude, inherited_patterns])
    # The URL may hold a password, and command lines are public.
    env["PSSTRATEGY_INIT_FROM"] = spec.init_url
    env["PSSTRATEGY_CHECKPOINT_DIR"] = checkpoint_url or ""
    if checkpoint_url is None:
        env["PSSTRATEGY_CHECKPOINT_EVERY"] = ""
    return ProcessCommand(arguments, env)


def build_worker_command(
    spec: JobSpec,
    endpoints: ServerEndpoints,
    script_path: str,
    rank: int,
    worker_count: int,
    has_checkpoint: bool,
) -> ProcessCommand:
    env = {
        **_build_common_env(spec, endpoints, is_server=False),
        "PSSTRATEGY_SERVERS": ",".join(endpoints.addresses),
        "PSSTRATEGY_RANK": str(rank),
        "PSSTRATEGY_WORKERS": str(worker_count),
        "PSSTRATEGY_LAUNCHED": "1",  # The servers start concurrently, so it must wait for them.
        "PSSTRATEGY_HAS_SAVED": str(int(has_checkpoint)),
    }
    if spec.strategy is not None:
        env["PSSTRATEGY_STRATEGY"] = json.dumps(spec.strategy.to_dict())
    return ProcessCommand(["--", script_path, *spec.script_args], env)


def build_process_env(
    spec: JobSpec, host_env: Mapping[str, str], command: ProcessCommand, instance_id: int
) -> dict[str, str | None]:
    """The changes to the host's environment. They unset every role that another launcher gave."""
    stale_names = {*list_inherited_variables(), *PADDLE_VARIABLES, TORCHRUN_VARIABLE}
    env = {name: value for name, value in host_env.items() if name not in stale_names}
    env |= {**spec.env, **command.env, "PSSTRATEGY_INSTANCE_ID": str(instance_id)}
    own_env = {name: value for name, value in os.environ.items() if name not in stale_names}
    return {**dict.fromkeys(stale_names), **env, **record_job_variables(own_env | env, None)}


def build_compiler_command(host_name: str) -> ProcessCommand:
    return ProcessCommand(["-P", "-m", "psstrategy.launch.compile_kernels", host_name], {})


def _build_common_env(
    spec: JobSpec, endpoints: ServerEndpoints, *, is_server: bool
) -> dict[str, str]:
    env = build_connection_env(endpoints.connection_config, is_server=is_server)
    env["PSSTRATEGY_DEFAULT_CHECKPOINTS"] = str(int(spec.has_default_checkpoints))
    if spec.transport != "auto":  # The default leaves an inherited value in effect.
        env["PSSTRATEGY_TRANSPORT"] = spec.transport
    return env
