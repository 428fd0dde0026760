"""Role makers, which determine this process's role and index in a job."""

import os
from collections.abc import Sequence
from enum import IntEnum

from psstrategy.job_environment import PADDLE_VARIABLES, discard_ancestor_job, get_torchrun_rank
from psstrategy.strategy.validators import allow_text, integer_validator
from psstrategy.transport.addresses import parse_address, parse_addresses
from psstrategy.transport.security import ConnectionConfig
from psstrategy.validation import validate_integer
from psstrategy.worker import WorkerConfig
from psstrategy.worker.config import describe_origin

_ROLE_VARIABLE, _ENDPOINTS_VARIABLE, _WORKER_COUNT_VARIABLE, _RANK_VARIABLE = PADDLE_VARIABLES


class Role(IntEnum):
    WORKER = 1
    SERVER = 2


class RoleMaker:
    """`endpoints` is empty for a standalone worker, which uses an embedded server."""

    def __init__(self, role: Role, index: int, worker_count: int, endpoints: Sequence[str]) -> None:
        self.role, self.index, self.worker_count = role, index, worker_count
        self.endpoints = list(endpoints)

    def make_worker_config(self) -> WorkerConfig | None:
        if not self.endpoints:
            return None
        return WorkerConfig(
            self.endpoints,
            self.index,
            self.worker_count,
            ConnectionConfig.from_env(),
            origin=describe_origin(),
        )


class UserDefinedRoleMaker(RoleMaker):
    """`current_id` counts from 0 among the workers, or among the servers."""

    def __init__(
        self,
        current_id: int = 0,
        role: Role = Role.WORKER,
        worker_num: int = 1,
        server_endpoints: Sequence[str] | str = (),
    ) -> None:
        if role not in list(Role):
            raise TypeError(f"role must be Role.WORKER or Role.SERVER, not {role!r}")
        if not server_endpoints:
            raise ValueError("server_endpoints must list the servers, as ['HOST:PORT', ...]")
        if not isinstance(server_endpoints, str):
            server_endpoints = ",".join(server_endpoints)
        endpoints = parse_addresses(server_endpoints)
        worker_count = validate_integer("worker_num", worker_num, 1)
        peer_count = len(endpoints) if role == Role.SERVER else worker_count
        index = validate_integer("current_id", current_id, 0, peer_count - 1)
        super().__init__(Role(role), index, worker_count, endpoints)


class PaddleCloudRoleMaker(RoleMaker):
    """Reads Paddle's environment variables.

    With none of them set, the process is a worker of `psstrategy run` or torchrun, or standalone.
    """

    def __init__(self, is_collective: bool = False) -> None:
        reject_collective(is_collective)
        discard_ancestor_job()
        self._launcher_config: WorkerConfig | None = None
        if any(name in os.environ for name in PADDLE_VARIABLES):
            super().__init__(*_read_paddle_role())
        elif config := WorkerConfig.from_env():
            self._launcher_config = config
            super().__init__(Role.WORKER, config.rank, config.worker_count, config.server_addresses)
        else:
            super().__init__(Role.WORKER, *(get_torchrun_rank() or (0, 1)), [])

    def make_worker_config(self) -> WorkerConfig | None:
        return self._launcher_config or super().make_worker_config()


def reject_collective(is_collective: bool) -> None:
    if is_collective:
        raise ValueError("is_collective=True has no parameter server: use torch.distributed")


def _read_paddle_role() -> tuple[Role, int, int, list[str]]:
    role = _read_variable(_ROLE_VARIABLE).upper()
    if role not in ("TRAINER", "PSERVER"):
        raise ValueError(f"{_ROLE_VARIABLE} must be TRAINER or PSERVER, not {role!r}")
    endpoints = parse_addresses(_read_variable(_ENDPOINTS_VARIABLE))
    worker_count = _read_integer_variable(_WORKER_COUNT_VARIABLE, 1, 2**31)
    if role == "TRAINER":
        return (
            Role.WORKER,
            _read_integer_variable(_RANK_VARIABLE, 0, worker_count - 1),
            worker_count,
            endpoints,
        )
    host, port = (
        _read_variable("POD_IP").strip("[]").lower(),
        _read_integer_variable("PADDLE_PORT", 1, 65535),
    )
    addresses = [parse_address(endpoint.lower()) for endpoint in endpoints]
    if (host, port) not in addresses:
        raise ValueError(
            f"POD_IP and PADDLE_PORT specify {host}:{port}, which is not in "
            f"{_ENDPOINTS_VARIABLE} ({','.join(endpoints)})"
        )
    return Role.SERVER, addresses.index((host, port)), worker_count, endpoints


def _read_variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise ValueError(f"{name} must be set, because other Paddle variables are set")
    return value


def _read_integer_variable(name: str, minimum: int, maximum: int) -> int:
    return allow_text(integer_validator(minimum, maximum))(name, _read_variable(name))
