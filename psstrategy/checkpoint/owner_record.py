"""The file that identifies a checkpoint directory's owner, and local checks that it is alive."""

import dataclasses
import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

_START_TIME_TOLERANCE_SECONDS = 1.0


@dataclass(frozen=True)
class OwnerRecord:
    """A scope is equal in two processes only if they see the same pids, or the same locks."""

    host: str
    pid: int
    pid_scope: str
    process_start_seconds: float
    """Since boot, so that it does not change with the clock."""
    acquire_time: float
    renewal_time: float
    superseded_names: list[str]
    """The records of earlier owners that this one replaces."""
    lock_scope: str | None = None
    """Set if the owner holds a lock on the record's file."""

    @classmethod
    def create(cls, superseded_names: list[str]) -> "OwnerRecord":
        """Return a record for the current process."""
        start_seconds, now = _get_start_seconds(psutil.Process()), time.time()
        host, pid_scope = socket.gethostname(), _get_pid_scope()
        return cls(host, os.getpid(), pid_scope, start_seconds, now, now, superseded_names)

    @classmethod
    def decode(cls, content: bytes) -> "OwnerRecord | None":
        """Return None for a partly written record."""
        try:
            values = json.loads(content)
            return cls(*(values[field.name] for field in dataclasses.fields(cls)))
        except (ValueError, KeyError, TypeError):
            return None

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"

    def __str__(self) -> str:
        acquired = datetime.fromtimestamp(self.acquire_time, UTC)
        return f"process {self.pid} on host {self.host}, since {acquired:%Y-%m-%d %H:%M:%S} UTC"

    def check_liveness(self, local_path: Path | None) -> bool | None:
        """Return whether the owner is alive, or None if that cannot be determined on this host."""
        # The pid is checked first, because forked children inherit the lock.
        if self.pid_scope == _get_pid_scope() and self._has_process_exited():
            return False
        # The lock also shows an owner in another container, and is not part of a copied record.
        with suppress(OSError):
            if local_path and self.lock_scope == _get_lock_scope(local_path):
                return _is_locked(local_path)
        return None

    def _has_process_exited(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            start_difference = abs(_get_start_seconds(process) - self.process_start_seconds)
            is_pid_reused = start_difference > _START_TIME_TOLERANCE_SECONDS
            return is_pid_reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


class RecordLock:
    """An exclusive lock that the kernel releases when the process exits. Creates the file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.scope = _get_lock_scope(path)
        except OSError:
            self._file.close()
            raise

    def release(self) -> None:
        self._file.close()


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _get_start_seconds(process: psutil.Process) -> float:
    boot_time = psutil.boot_time()
    return process.create_time() - boot_time


def _get_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # Not Linux.
        return f"{socket.gethostname()}@{psutil.boot_time()}"


def _get_pid_scope() -> str:
    try:
        namespace_id = Path("/proc/self/ns/pid").stat().st_ino
    except OSError:  # Not Linux.
        namespace_id = 0
    # The uid is included because /proc may hide other users' processes.
    return f"{_get_boot_id()}/{socket.gethostname()}/{namespace_id}/{os.getuid()}"


def _get_lock_scope(path: Path) -> str:
    """Locks on a network file system may be local to one mount on one host."""
    return f"{_get_boot_id()}/{path.stat().st_dev}"
