"""A server's start-up options. It receives the strategy later, from the first worker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from psstrategy.checkpoint.warm_start.variables import (
    read_init_exclude_variable,
    read_init_from_variable,
)
from psstrategy.transport.addresses import MAX_PORT, parse_address
from psstrategy.transport.security import ConnectionConfig
from psstrategy.transport.sockets.ports import resolve_data_port
from psstrategy.validation import validate_integer

_DEFAULT_CHECKPOINT_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class ServerOptions:
    """`servers` are the advertised addresses; `bind` is where to listen, if that differs.

    `data_port` is the TCP port of the data socket, or 0 for any free port. Without it and without
    PSSTRATEGY_DATA_PORT, the port is derived from the one that the server listens on.

    `health_port` serves the health service alone, without TLS, for a scheduler's probes.

    A `supervised` server runs until the launcher stops it; any other exits after the last worker.
    """

    index: int
    servers: Sequence[str]
    workers: int
    access: ConnectionConfig
    bind: str | None = None
    checkpoint_dir: str | None = None
    checkpoint_every: float | None = None
    supervised: bool = False
    data_port: int | None = None
    skips_checkpoints: bool = False
    """Loops may end without a checkpoint, since the launcher restarts workers that need one."""
    health_port: int | None = None
    init_from: str = field(default_factory=read_init_from_variable, repr=False)
    init_exclude: Sequence[str] = field(default_factory=read_init_exclude_variable)

    def __post_init__(self) -> None:
        if not 0 <= self.index < len(self.servers):
            raise ValueError(
                f"server index {self.index} is out of range for {len(self.servers)} servers; the "
                "first is 0"
            )
        if self.workers < 1:
            raise ValueError(f"a job needs at least 1 worker, not {self.workers}")
        for address in (*self.servers, self.listen_address):
            parse_address(address)
        resolve_data_port(self.data_port)
        if self.health_port is not None:
            validate_integer("health_port (--health-port)", self.health_port, 1, MAX_PORT)
        if self.checkpoint_every is not None:
            if not self.checkpoint_dir:
                raise ValueError("checkpoint_every needs a checkpoint directory (checkpoint_dir)")
            if not 0 < self.checkpoint_every < math.inf:
                raise ValueError(
                    f"checkpoint_every must be positive seconds, not {self.checkpoint_every}"
                )

    @property
    def owner_id(self) -> str:
        """Identifies the job as the owner of its checkpoint directory, across restarts."""
        if self.supervised and self.access.job_id:  # A launcher's restart changes token and port.
            return self.access.job_id
        return f"{self.access.token} {self.access.job_id} {self.servers[0]}"

    @property
    def listen_address(self) -> str:
        return self.bind or self.servers[self.index]

    @property
    def checkpoint_interval_seconds(self) -> float:
        return self.checkpoint_every or _DEFAULT_CHECKPOINT_INTERVAL_SECONDS
