"""Separates the variables that were set for this process from those of an enclosing job.

A worker's child processes inherit its rank and its job's settings. So the launcher, and then the
process that takes the rank, store a checksum of each such variable in one more variable. In a
descendant, a variable with the same checksum is inherited, and any other was set on purpose.
"""

import json
import os
import zlib
from collections.abc import Mapping

WORKER_VARIABLES = ("PSSTRATEGY_SERVERS", "PSSTRATEGY_RANK", "PSSTRATEGY_WORKERS")
PADDLE_VARIABLES = (
    "TRAINING_ROLE",
    "PADDLE_PSERVERS_IP_PORT_LIST",
    "PADDLE_TRAINERS_NUM",
    "PADDLE_TRAINER_ID",
)
TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"

_RECORD_VARIABLE = "PSSTRATEGY_ENCLOSING_JOB"
_ROLE_VARIABLES = (*WORKER_VARIABLES, *PADDLE_VARIABLES, TORCHRUN_VARIABLE)
# Two torchrun jobs may have one run id, and these tell them apart. A child may need them itself.
_TORCHRUN_ADDRESS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
_LAUNCHER_VARIABLES = (
    "PSSTRATEGY_LAUNCHED",
    "PSSTRATEGY_INSTANCE_ID",
    "PSSTRATEGY_HAS_SAVED",
    "PSSTRATEGY_DEFAULT_CHECKPOINTS",
)
# These describe the network. They do not change what a job trains or where it saves.
_NETWORK_PREFIXES = tuple(
    f"PSSTRATEGY_{name}" for name in ("TOKEN", "TLS_", "ALLOW_PLAINTEXT", "SILENCE", "TRANSPORT")
)


def get_torchrun_rank() -> tuple[int, int] | None:
    """The rank and the worker count, if torchrun has started this process."""
    if TORCHRUN_VARIABLE not in os.environ:
        return None
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        raise ValueError(
            f"{TORCHRUN_VARIABLE} is set, but RANK and WORLD_SIZE are not both integers: unset it "
            "if torchrun did not start this process"
        ) from None


def record_job_variables(environment: Mapping[str, str], owner_pid: int | None) -> dict[str, str]:
    """Return the variable to add to `environment`. Without an owner, the rank is still free."""
    names = [*filter(_is_job_setting, environment), *_ROLE_VARIABLES, *_TORCHRUN_ADDRESS_VARIABLES]
    checksums = {name: _compute_checksum(environment.get(name)) for name in names}
    return {_RECORD_VARIABLE: json.dumps({"owner_pid": owner_pid, "checksums": checksums})}


def claim_rank() -> None:
    """Keep the rank that the environment names from this process's descendants."""
    if any(name in os.environ for name in _ROLE_VARIABLES):
        os.environ.update(record_job_variables(os.environ, os.getpid()))


def discard_ancestor_job() -> None:
    """If an ancestor has taken the rank that the environment names, unset its job's variables."""
    record = json.loads(os.environ.get(_RECORD_VARIABLE) or "{}")
    if record.get("owner_pid") not in (None, os.getpid()):
        for name in list_inherited_variables():
            del os.environ[name]


def get_own_environment() -> dict[str, str]:
    """The environment without the variables of an enclosing job."""
    inherited_names = list_inherited_variables()
    return {name: value for name, value in os.environ.items() if name not in inherited_names}


def list_inherited_variables() -> set[str]:
    """The variables that are set and that belong to an enclosing job."""
    if not (record := os.environ.get(_RECORD_VARIABLE)):
        return set()
    checksums: dict[str, int | None] = json.loads(record)["checksums"]

    def is_unchanged(*names: str) -> bool:
        return all(checksums.get(name) == _compute_checksum(os.environ.get(name)) for name in names)

    inherited_names = {_RECORD_VARIABLE, *filter(is_unchanged, _LAUNCHER_VARIABLES)}
    if is_unchanged(*WORKER_VARIABLES):  # Otherwise the parent has started a worker of some job.
        inherited_names.update(filter(is_unchanged, filter(_is_job_setting, checksums)))
    if is_unchanged(*PADDLE_VARIABLES):
        inherited_names.update(PADDLE_VARIABLES)
    if is_unchanged(TORCHRUN_VARIABLE, *_TORCHRUN_ADDRESS_VARIABLES):
        inherited_names.add(TORCHRUN_VARIABLE)
    return inherited_names.intersection(os.environ)


def _is_job_setting(name: str) -> bool:
    other_prefixes = (*_NETWORK_PREFIXES, _RECORD_VARIABLE)
    return name.startswith("PSSTRATEGY_") and not name.startswith(other_prefixes)


def _compute_checksum(value: str | None) -> int | None:
    """A copy of the value would spread the password in a checkpoint URL."""
    return None if value is None else zlib.crc32(os.fsencode(value))
