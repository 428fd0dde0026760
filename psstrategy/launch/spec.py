"""The description of a job, and its result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from psstrategy.launch.hostfile import validate_host_name
from psstrategy.transport.security import TRANSPORTS, get_heartbeat_timeout
from psstrategy.validation import (
    make_absolute_url,
    resolve_url,
    validate_integer,
    validate_number,
    validate_patterns,
)

if TYPE_CHECKING:
    from psstrategy.strategy import Strategy

StrPath = str | os.PathLike[str]
JobStatus = dict[str, Any]
PollResult = dict[str, Any]
FinalJobState = Literal["finished", "failed", "interrupted", "stopped", "timed out"]

MAX_PROCESS_COUNT = 4096
DEFAULT_MAX_RESTARTS = 100
_MAX_PORT = 65535


@dataclass(frozen=True)
class JobSpec:
    """A job. Each field is the option of `psstrategy run` with the same name."""

    script: StrPath
    script_args: Sequence[str] = ()
    workers: int = 1
    servers: int = 1
    strategy: "Strategy | None" = None
    transport: str = "auto"
    run_dir: StrPath | None = None
    checkpoint_dir: StrPath | None = field(default=None, repr=False)  # It may hold a password.
    checkpoint_every: float | None = None
    no_checkpoint: bool = False
    init_from: StrPath | None = field(default=None, repr=False)
    init_exclude: Sequence[str] = ()
    max_restarts: int = DEFAULT_MAX_RESTARTS
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    hosts: Mapping[str, Sequence[int]] | None = None  # As returned by `read_hostfile`.
    ssh_port: int | None = None
    ssh_config: StrPath | None = None
    python: str | None = None
    ray: str | None = None
    ray_cpus: float | None = None
    ray_gpus: float = 0

    bind: str | None = None
    advertise: Mapping[str, str] = field(default_factory=dict)
    port: int | None = None
    tls_certificate: StrPath | None = None
    tls_key: StrPath | None = None
    tls_authority: StrPath | None = None
    allow_plaintext: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.script_args, str):
            raise TypeError("script_args must be a list of strings, not one string")
        if self.strategy is not None and not hasattr(self.strategy, "to_dict"):
            raise TypeError("strategy must come from StrategyFactory or parse_strategy")
        server_count = validate_integer("--servers", self.servers, 1, MAX_PROCESS_COUNT)
        self._set_field("servers", server_count)
        validate_integer("--max-restarts", self.max_restarts, 0, 10**9)
        self._set_field("workers", validate_worker_count(self.workers, self.slot_count))
        if self.transport not in TRANSPORTS:
            raise ValueError(f"--transport must be auto, tcp or grpc, not {self.transport!r}")
        if self.no_checkpoint and (self.checkpoint_dir, self.checkpoint_every) != (None, None):
            raise ValueError("--no-checkpoint excludes --checkpoint-dir and --checkpoint-every")
        if self.checkpoint_every is not None:
            _validate_positive("--checkpoint-every", self.checkpoint_every)
        self._set_field("init_exclude", validate_patterns("--init-exclude", self.init_exclude))
        resolve_url("--init-from", self.init_from)
        self.get_heartbeat_timeout()
        self._validate_placement()
        self._validate_network()

    @property
    def slot_count(self) -> int | None:
        """The maximum number of workers on `hosts`, or None if there is no limit."""
        return None if self.hosts is None else sum(map(len, self.hosts.values()))

    @property
    def checkpoint_url(self) -> str | None:
        """`checkpoint_dir` as a URL or an absolute path, valid in any working directory."""
        if self.checkpoint_dir is None:
            return None
        return make_absolute_url(self.checkpoint_dir)

    @property
    def init_url(self) -> str:
        """The source of the warm start as a URL or an absolute path, or an empty string."""
        path = self.init_from or self.get_variable("PSSTRATEGY_INIT_FROM") or None
        return resolve_url("--init-from", path)

    @property
    def has_default_checkpoints(self) -> bool:
        """Whether the job saves into its run directory."""
        return self.checkpoint_dir is None and not self.no_checkpoint

    def get_variable(self, name: str) -> str | None:
        """An environment variable as the job's local processes see it: `env` takes precedence."""
        return self.env.get(name, os.environ.get(name))

    def get_heartbeat_timeout(self) -> float:
        if not (text := self.env.get("PSSTRATEGY_SILENCE")):
            return get_heartbeat_timeout()
        try:
            return float(text)
        except ValueError:
            raise ValueError(f"--env PSSTRATEGY_SILENCE must be a number, not {text!r}") from None

    def _set_field(self, name: str, value: Any) -> None:
        """Store a validated value: a NumPy integer, for example, cannot be sent as JSON."""
        object.__setattr__(self, name, value)

    def _validate_placement(self) -> None:
        if self.hosts is not None and self.ray is not None:
            raise ValueError("pass --hostfile or --ray, not both")
        for host_name in self.hosts or ():
            validate_host_name(host_name)
        if self.hosts is None and (self.ssh_port is not None or self.ssh_config or self.python):
            raise ValueError("--ssh_port, --ssh-config and --python require --hostfile")
        if self.ssh_port is not None:
            validate_integer("--ssh_port", self.ssh_port, 1, _MAX_PORT)
        if self.ray is None and (self.ray_cpus is not None or self.ray_gpus):
            raise ValueError("--ray-cpus and --ray-gpus require --ray")
        if validate_number("--ray-gpus", self.ray_gpus) and "CUDA_VISIBLE_DEVICES" in self.env:
            raise ValueError("--ray-gpus sets CUDA_VISIBLE_DEVICES: remove it from --env")
        if self.ray_cpus is not None:
            _validate_positive("--ray-cpus", self.ray_cpus)

    def _validate_network(self) -> None:
        if self.port is not None:
            max_port = _MAX_PORT + 1 - self.servers
            self._set_field("port", validate_integer("--port", self.port, 1, max_port))
        for host_name, address in self.advertise.items():
            validate_host_name(address)
            if self.ray is None and host_name not in (self.hosts or ["localhost"]):
                raise ValueError(f"--advertise: {host_name!r} is not a host of this job")
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("pass --tls-certificate and --tls-key together")
        if self.tls_authority is not None and self.tls_certificate is None:
            raise ValueError("--tls-authority requires --tls-certificate and --tls-key")
        if self.allow_plaintext and self.tls_certificate is not None:
            raise ValueError("pass --allow-plaintext or --tls-certificate, not both")


@dataclass(frozen=True)
class Outcome:
    """How a job ended. The state `stopped` means that the `on_poll` callback returned true."""

    state: FinalJobState
    error: str
    exit_code: int  # 0, a failed script's exit code, 128 + a signal's number, or 1.
    run_dir: Path
    status: JobStatus  # The final status, as `read_status` returns it.


def validate_worker_count(worker_count: int, slot_count: int | None) -> int:
    worker_count = validate_integer("--workers", worker_count, 1, MAX_PROCESS_COUNT)
    if slot_count is not None and worker_count > slot_count:
        raise ValueError(f"--workers is {worker_count}, but the hosts have {slot_count} slots")
    return worker_count


def _validate_positive(option: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{option} must be above 0, not {value}")
    validate_number(option, value)
