"""A lease that gives a checkpoint directory one owner at a time.

It needs only consistent writes and listings, which local disks, NFS and object stores all have. A
job writes a record with a unique name, then lists the directory. Of two jobs that do so at once,
at least one sees the other's record, removes its own and starts again.

The owner rewrites its record periodically. A job that finds a record takes over at once if it is
the same job, or if the kernel shows that the owner has exited. Otherwise it watches the record:
a change means that the owner is alive, whatever the hosts' clocks say. An owner that was only
suspended finds its record superseded, and publishes nothing more.
"""

import dataclasses
import hashlib
import random
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from psstrategy.checkpoint.layout import OWNER_NAME_PATTERN
from psstrategy.checkpoint.owner_record import OwnerRecord, RecordLock
from psstrategy.checkpoint.storage import (
    CLEANUP_TIMEOUT_SECONDS,
    MissingFileError,
    Storage,
    StorageError,
)
from psstrategy.errors import CheckpointError

RENEWAL_INTERVAL_SECONDS = 3.0
LEASE_SECONDS = 20.0
# A record whose timestamp has expired is still watched, because the owner's clock may be wrong.
_MIN_WATCHED_INTERVAL_COUNT = 2.5
_POLLS_PER_INTERVAL = 10


class OwnershipError(CheckpointError):
    """Another job owns the checkpoint directory. The message names it."""


class DirectoryInUseError(OwnershipError):
    def __init__(self, path: str, owner: str) -> None:
        super().__init__(
            f"checkpoint directory {path} is in use by another job ({owner}): stop that job, or "
            "use a separate --checkpoint-dir"
        )
        self.owner = owner


class DirectoryLease:
    """Call `acquire` once, and `release` even if that raises. Thread-safe."""

    def __init__(self, storage: Storage, job_id: str) -> None:
        self.is_inherited = False
        """Whether an earlier process of the same job owned the directory."""
        self.record_name: str | None = None
        """The name of this owner's record, once it has been written."""
        self._storage = storage
        # The hash is in the name because a full disk may leave the record empty.
        self._name_prefix = f".owner-{hashlib.sha256(job_id.encode()).hexdigest()[:16]}-"
        self._name = ""
        self._record = OwnerRecord.create([])
        self._record_lock: RecordLock | None = None
        self._mutex = threading.Lock()
        self._is_released = threading.Event()

    def acquire(self) -> None:
        """Become the owner, or raise `OwnershipError`."""
        with self._mutex:
            self._raise_if_released()
            self._storage.create_directory()
            while not self._try_acquire():
                self._remove_record()
                time.sleep(random.uniform(0, RENEWAL_INTERVAL_SECONDS / _POLLS_PER_INTERVAL))
        threading.Thread(target=self._renew_forever, name="checkpoint-lease", daemon=True).start()

    def verify(self) -> None:
        """Raise `OwnershipError` if another process has taken over."""
        self._verify_records(self._storage, _list_record_names(self._storage))

    def release(self) -> None:
        self._is_released.set()
        with self._mutex:
            self._remove_record()

    def _raise_if_released(self) -> None:
        if self._is_released.is_set():
            raise CheckpointError(f"the job ended before it owned {self._storage.format_path()}")

    def _try_acquire(self) -> bool:
        predecessor_names = _list_record_names(self._storage)
        same_job_names = {name for name in predecessor_names if name.startswith(self._name_prefix)}
        for name in predecessor_names - same_job_names:
            self._wait_for_expiry(name)
        self.is_inherited = bool(same_job_names)
        self._name = self._name_prefix + secrets.token_hex(8)
        self._record = OwnerRecord.create(sorted(predecessor_names))
        try:
            self._write_record(self._storage, is_new=True)
        except StorageError:
            if not self.is_inherited:  # A job that recovers on a full disk continues to train.
                raise
        if _list_record_names(self._storage) - predecessor_names - {self._name}:
            return False
        self._remove_predecessors(self._storage, predecessor_names)
        return True

    def _wait_for_expiry(self, name: str) -> None:
        """Return when the owner in record `name` is gone. Raise if it is alive."""
        if (content := _read_record(self._storage, name)) is None:
            return
        record = OwnerRecord.decode(content)
        is_alive = record and record.check_liveness(self._get_local_path(name))
        if is_alive is None:
            age_seconds = max(0.0, time.time() - record.renewal_time) if record else 0.0
            deadline = time.monotonic() + max(
                LEASE_SECONDS - age_seconds, _MIN_WATCHED_INTERVAL_COUNT * RENEWAL_INTERVAL_SECONDS
            )
            current_content: bytes | None = content
            while current_content == content and time.monotonic() < deadline:
                time.sleep(RENEWAL_INTERVAL_SECONDS / _POLLS_PER_INTERVAL)
                self._raise_if_released()
                current_content = _read_record(self._storage, name)
            is_alive = current_content not in (content, None)
            record = record or OwnerRecord.decode(current_content or b"")
        if is_alive:
            raise DirectoryInUseError(self._storage.format_path(), str(record or name))

    def _verify_records(self, storage: Storage, names: set[str]) -> None:
        was_removed = self.record_name is not None and self.record_name not in names
        for name in names - {self._name, *self._record.superseded_names}:
            record = OwnerRecord.decode(_read_record(storage, name) or b"")
            # Any other record is that of a job that is about to see this one and withdraw.
            if was_removed or (record and self._name in record.superseded_names):
                raise OwnershipError(
                    f"checkpoint directory {storage.format_path()} was taken over by "
                    f"{record or name}, so this process can no longer save or roll back"
                )

    def _renew_forever(self) -> None:
        while not self._is_released.wait(RENEWAL_INTERVAL_SECONDS):
            storage = self._storage.with_timeout(CLEANUP_TIMEOUT_SECONDS)
            # An outage only delays the renewal, and `verify` reports a takeover.
            with self._mutex, suppress(CheckpointError):
                if self._is_released.is_set():
                    return
                names = _list_record_names(storage)
                self._verify_records(storage, names)
                self._write_record(storage, is_new=self._name not in names)
                self._remove_predecessors(storage, names)

    def _write_record(self, storage: Storage, is_new: bool) -> None:
        if is_new and (local_path := self._get_local_path(self._name)):
            self._release_record_lock()
            with suppress(OSError):  # Some network file systems have no locks.
                self._record_lock = RecordLock(local_path)
        self._record = dataclasses.replace(
            self._record,
            renewal_time=time.time(),
            lock_scope=self._record_lock.scope if self._record_lock else None,
        )
        storage.write_in_place(self._name, self._record.encode())
        self.record_name = self._name

    def _remove_predecessors(self, storage: Storage, existing_names: set[str]) -> None:
        if self.record_name:
            for name in existing_names.intersection(self._record.superseded_names):
                with suppress(StorageError):
                    storage.remove_file(name)

    def _remove_record(self) -> None:
        self._release_record_lock()  # NFS renames an open file instead of removing it.
        if self._name:
            with suppress(StorageError):  # The record then expires.
                self._storage.with_timeout(CLEANUP_TIMEOUT_SECONDS).remove_file(self._name)
        self.record_name = None

    def _release_record_lock(self) -> None:
        if self._record_lock:
            self._record_lock.release()
            self._record_lock = None

    def _get_local_path(self, name: str) -> Path | None:
        return Path(self._storage.get_full_path(name)) if self._storage.is_local else None


def _list_record_names(storage: Storage) -> set[str]:
    return set(filter(OWNER_NAME_PATTERN.fullmatch, storage.list_directory()))


def _read_record(storage: Storage, name: str) -> bytes | None:
    try:
        return storage.read_bytes(name)
    except MissingFileError:
        return None
