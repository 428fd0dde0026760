"""A worker's rank and servers, and its settings from the environment."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from psstrategy.job_environment import WORKER_VARIABLES, get_torchrun_rank
from psstrategy.transport.addresses import parse_addresses
from psstrategy.transport.security import ConnectionConfig

# With any of these, more identifies the job than the token that all jobs of a user share.
_IDENTITY_VARIABLES = ("PSSTRATEGY_JOB_ID", "PSSTRATEGY_TOKEN", "PSSTRATEGY_TOKEN_FILE")


@dataclass(frozen=True)
class WorkerConfig:
    """Ranks below `worker_count` start the job together. Any other rank is a late joiner.

    The last three fields are those of the .proto's `JoinRequest`.
    """

    server_addresses: Sequence[str]
    rank: int
    worker_count: int
    connection_config: ConnectionConfig
    init_from: str = field(default="", repr=False)  # It may hold a password.
    init_exclude: Sequence[str] = ()
    origin: str = ""
    instance_id: int = 0
    has_checkpoint: bool = False

    def __post_init__(self) -> None:
        if self.rank < 0 or self.worker_count < 1:
            raise ValueError(
                "the rank must be at least 0 and the worker count at least 1, "
                f"but this is rank {self.rank} of {self.worker_count}"
            )
        for address in self.server_addresses:
            self.connection_config.validate_address(address)

    @classmethod
    def from_env(cls) -> "WorkerConfig | None":
        """None if no required variable is set. Raises ValueError if only some are."""
        if not any(name in os.environ for name in WORKER_VARIABLES):
            return None
        server_list, origin = os.environ.get("PSSTRATEGY_SERVERS"), describe_origin()
        if server_list and "PSSTRATEGY_RANK" not in os.environ and (role := get_torchrun_rank()):
            return cls(
                parse_addresses(server_list), *role, ConnectionConfig.from_env(), origin=origin
            )
        if missing_names := [name for name in WORKER_VARIABLES if not os.environ.get(name)]:
            raise ValueError(
                f"{' and '.join(missing_names)} must be set too: a worker needs all of "
                f"{', '.join(WORKER_VARIABLES)}, or none of them to use an embedded server"
            )
        return cls(
            parse_addresses(os.environ["PSSTRATEGY_SERVERS"]),
            _read_integer_variable("PSSTRATEGY_RANK"),
            _read_integer_variable("PSSTRATEGY_WORKERS"),
            ConnectionConfig.from_env(),
            origin=origin,
            instance_id=int(os.environ.get("PSSTRATEGY_INSTANCE_ID", 0)),
            has_checkpoint=os.environ.get("PSSTRATEGY_HAS_SAVED") == "1",
        )


def describe_origin() -> str:
    """The script and the working directory, or "" if the environment identifies the job."""
    if any(map(os.environ.get, _IDENTITY_VARIABLES)):
        return ""
    script_path = getattr(sys.modules["__main__"], "__file__", None)
    script = repr(str(Path(script_path).resolve())) if script_path else "no script"
    return f"{script} in {str(Path.cwd())!r}"


def read_batch_size_override() -> int | None:
    """The batch size with which the launcher or the tuner replaces the script's, if any."""
    if not os.environ.get("PSSTRATEGY_BATCH_SIZE"):
        return None
    if (batch_size := _read_integer_variable("PSSTRATEGY_BATCH_SIZE")) < 1:
        raise ValueError(f"PSSTRATEGY_BATCH_SIZE must be at least 1, not {batch_size}")
    return batch_size


def _read_integer_variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {os.environ[name]!r}") from None
